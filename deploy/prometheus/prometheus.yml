global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  # All replicas and all workers of a fleet go in one job, whose name contains "streamer".
  - job_name: streamer
    static_configs:
      - targets: ["streamer:6066"]
