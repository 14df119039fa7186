# Scrape targets need the label app="streamfit", and a `job` label for each job.
groups:
  - name: streamfit
    rules:
      - alert: StreamfitDown
        expr: up{app="streamfit"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The driver does not answer.
          runbook: docs/operations.md#streamfitdown
      - alert: StreamfitLagGrowing
        expr: |-
          max by (job) (streamfit_feed_lag_seconds) > 900
          and deriv((max by (job) (streamfit_feed_lag_seconds))[15m:1m]) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Lag is over 15 minutes, and growing.
          runbook: docs/operations.md#streamfitlaggrowing
      - alert: StreamfitLagUnknown
        expr: max by (job) (streamfit_source_reachable) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The source cannot be reached, so lag is unknown.
          runbook: docs/operations.md#streamfitlagunknown
      - alert: StreamfitNoCommit
        expr: |-
          max by (job) (streamfit_feed_lag_seconds) > 900
          unless max by (job) (streamfit_seconds_since_last_commit) < 900
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Input has waited for 15 minutes with no commit.
          runbook: docs/operations.md#streamfitnocommit
      - alert: StreamfitFeedTimeoutNear
        expr: max by (job) (streamfit_seconds_since_last_data / streamfit_feed_timeout_seconds) > 0.75
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Three quarters of the feed timeout have passed with no data.
          runbook: docs/operations.md#streamfitfeedtimeoutnear
      - alert: StreamfitRetentionNear
        expr: |-
          min by (job) (streamfit_retention_headroom_seconds) < 3600
          or min by (job) (
            streamfit_retention_headroom_records > 0
            and predict_linear(streamfit_retention_headroom_records[30m], 3600) < 0
            and streamfit_feed_lag_records > streamfit_retention_headroom_records
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Kafka may delete untrained records within an hour.
          runbook: docs/operations.md#streamfitretentionnear
      - alert: StreamfitRejectRate
        expr: |-
          sum by (job) (rate(streamfit_rows_total{outcome="rejected"}[15m]))
          / sum by (job) (rate(streamfit_rows_total[15m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of records are rejected.
          runbook: docs/operations.md#streamfitrejectrate
      - alert: StreamfitRestartLoop
        expr: |-
          sum by (job) (increase(streamfit_retries_total[30m])) > 5
          or changes((max by (job) (process_start_time_seconds{app="streamfit"}))[1h:1m]) > 3
        labels: {severity: warning}
        annotations:
          summary: The nodes or the driver keep restarting.
          runbook: docs/operations.md#streamfitrestartloop
      - alert: StreamfitDrift
        expr: sum by (job) (increase(streamfit_drift_alarms_total[30m])) > 0
        labels: {severity: info}
        annotations:
          summary: The loss has risen.
          runbook: docs/operations.md#streamfitdrift
      - alert: StreamfitPublishedModelStale
        expr: max by (job) (streamfit_published_age_seconds - streamfit_seconds_since_last_commit) > 6 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The published model is six hours behind the committed one.
          runbook: docs/operations.md#streamfitpublishedmodelstale
