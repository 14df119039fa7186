global:
  scrape_interval: 15s
  evaluation_interval: 1m

rule_files: [alerts.yml]

scrape_configs:
  # `streamfit targets JOB... --out targets/streamfit.json --watch` keeps a file here up to date.
  - job_name: streamfit
    file_sd_configs:
      - files: [targets/*.json]
