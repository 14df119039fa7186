# `promtool test rules alerts.test.yml`. In each test one job must alert, and its healthy twin must not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{app="streamfit",job="sick"}', values: 1x10 0x50}
      - {series: 'up{app="streamfit",job="well"}', values: 1x10 0x2 1x50}
    alert_rule_test:
      - eval_time: 60m
        alertname: StreamfitDown
        exp_alerts:
          - exp_labels: {job: sick, severity: critical, app: streamfit}
            exp_annotations:
              summary: The driver does not answer.
              runbook: docs/operations.md#streamfitdown
  - interval: 1m
    input_series:
      - {series: 'streamfit_feed_lag_seconds{job="sick"}', values: 0+40x60}
      - {series: 'streamfit_feed_lag_seconds{job="well"}', values: 9000-40x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: StreamfitLagGrowing
        exp_alerts:
          - exp_labels: {job: sick, severity: warning}
            exp_annotations:
              summary: Lag is over 15 minutes, and growing.
              runbook: docs/operations.md#streamfitlaggrowing
  - interval: 1m
    input_series:
      - {series: 'streamfit_source_reachable{job="sick"}', values: 1x10 0x50}
      - {series: 'streamfit_source_reachable{job="well"}', values: 1x55 0x5}
    alert_rule_test:
      - eval_time: 60m
        alertname: StreamfitLagUnknown
        exp_alerts:
          - exp_labels: {job: sick, severity: warning}
            exp_annotations:
              summary: The source cannot be reached, so lag is unknown.
              runbook: docs/operations.md#streamfitlagunknown
  - interval: 1m
    input_series:
      - {series: 'streamfit_feed_lag_seconds{job="sick"}', values: 0+60x60}
      - {series: 'streamfit_feed_lag_seconds{job="well"}', values: 0x60}
      - {series: 'streamfit_seconds_since_last_commit{job="sick"}', values: 0+60x60}
      - {series: 'streamfit_seconds_since_last_commit{job="well"}', values: 0+60x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: StreamfitNoCommit
        exp_alerts:
          - exp_labels: {job: sick, severity: critical}
            exp_annotations:
              summary: Input has waited for 15 minutes with no commit.
              runbook: docs/operations.md#streamfitnocommit
  - interval: 1m
    input_series:
      - {series: 'streamfit_seconds_since_last_data{job="sick"}', values: 64000+60x60}
      - {series: 'streamfit_seconds_since_last_data{job="well"}', values: 64000+60x60}
      - {series: 'streamfit_feed_timeout_seconds{job="sick"}', values: 86400x60}
      - {series: 'streamfit_feed_timeout_seconds{job="well"}', values: 864000x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: StreamfitFeedTimeoutNear
        exp_alerts:
          - exp_labels: {job: sick, severity: warning}
            exp_annotations:
              summary: Three quarters of the feed timeout have passed with no data.
              runbook: docs/operations.md#streamfitfeedtimeoutnear
  - interval: 1m
    input_series:
      - {series: 'streamfit_retention_headroom_seconds{topic="a",job="sick"}', values: 6000-60x60}
      - {series: 'streamfit_retention_headroom_seconds{topic="a",job="well"}', values: 600000x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: StreamfitRetentionNear
        exp_alerts:
          - exp_labels: {job: sick, severity: critical}
            exp_annotations:
              summary: Kafka may delete untrained records within an hour.
              runbook: docs/operations.md#streamfitretentionnear
  - interval: 1m
    input_series:
      - {series: 'streamfit_rows_total{outcome="rejected",job="sick"}', values: 0+10x60}
      - {series: 'streamfit_rows_total{outcome="rejected",job="well"}', values: 0+1x60}
      - {series: 'streamfit_rows_total{outcome="trained",job="sick"}', values: 0+90x60}
      - {series: 'streamfit_rows_total{outcome="trained",job="well"}', values: 0+99x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: StreamfitRejectRate
        exp_alerts:
          - exp_labels: {job: sick, severity: warning}
            exp_annotations:
              summary: Over 5% of records are rejected.
              runbook: docs/operations.md#streamfitrejectrate
  - interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{app="streamfit",job="sick"}', values: 1x10 2x10 3x10 4x10 5x20}
      - {series: 'process_start_time_seconds{app="streamfit",job="well"}', values: 1x30 2x30}
    alert_rule_test:
      - eval_time: 60m
        alertname: StreamfitRestartLoop
        exp_alerts:
          - exp_labels: {job: sick, severity: warning}
            exp_annotations:
              summary: The nodes or the driver keep restarting.
              runbook: docs/operations.md#streamfitrestartloop
  - interval: 1m
    input_series:
      - {series: 'streamfit_drift_alarms_total{job="sick"}', values: 3x50 4x10}
      - {series: 'streamfit_drift_alarms_total{job="well"}', values: 3x10 4x50}
    alert_rule_test:
      - eval_time: 60m
        alertname: StreamfitDrift
        exp_alerts:
          - exp_labels: {job: sick, severity: info}
            exp_annotations:
              summary: The loss has risen.
              runbook: docs/operations.md#streamfitdrift
  - interval: 1m
    input_series:
      - {series: 'streamfit_published_age_seconds{job="sick"}', values: 30000+60x60}
      - {series: 'streamfit_published_age_seconds{job="well"}', values: 30000+60x60}
      - {series: 'streamfit_seconds_since_last_commit{job="sick"}', values: 1x60}
      - {series: 'streamfit_seconds_since_last_commit{job="well"}', values: 29900+60x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: StreamfitPublishedModelStale
        exp_alerts:
          - exp_labels: {job: sick, severity: warning}
            exp_annotations:
              summary: The published model is six hours behind the committed one.
              runbook: docs/operations.md#streamfitpublishedmodelstale
  - interval: 1m
    input_series:
      - {series: 'streamfit_retries_total{cause="cluster",job="sick"}', values: 0+1x60}
      - {series: 'streamfit_retries_total{cause="cluster",job="well"}', values: 0x50 2x10}
    alert_rule_test:
      - eval_time: 60m
        alertname: StreamfitRestartLoop
        exp_alerts:
          - exp_labels: {job: sick, severity: warning}
            exp_annotations:
              summary: The nodes or the driver keep restarting.
              runbook: docs/operations.md#streamfitrestartloop
  - interval: 1m
    input_series:
      - {series: 'streamfit_retention_headroom_records{topic="a",job="sick"}', values: 9000-100x60}
      - {series: 'streamfit_retention_headroom_records{topic="a",job="well"}', values: 9000x60}
      - {series: 'streamfit_feed_lag_records{topic="a",job="sick"}', values: 50000x60}
      - {series: 'streamfit_feed_lag_records{topic="a",job="well"}', values: 50000x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: StreamfitRetentionNear
        exp_alerts:
          - exp_labels: {job: sick, severity: critical}
            exp_annotations:
              summary: Kafka may delete untrained records within an hour.
              runbook: docs/operations.md#streamfitretentionnear
