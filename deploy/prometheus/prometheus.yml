global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # One address covers the coordinator, all feeders and what all trainers report.
  - job_name: headrace
    authorization: {credentials_file: /run/secrets/status-token}
    static_configs:
      - targets: ["headrace:7071"]
