# A check with no `exp_alerts` asserts that the alert is inactive or still pending.
rule_files: [../rules.yml]
evaluation_interval: 1m
group_eval_order: [streamer-drift, streamer-input, streamer-worker]

tests:
  - name: scrapes of a worker fail
    interval: 1m
    input_series:
      - {series: 'up{job="streamer", instance="a"}', values: 1+0x9 0+0x9}
      - {series: 'up{job="node", instance="c"}', values: 0+0x19}
    alert_rule_test:
      - {eval_time: 9m, alertname: StreamerDown}
      - {eval_time: 14m, alertname: StreamerDown}
      - eval_time: 15m
        alertname: StreamerDown
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, instance: a}
            exp_annotations:
              summary: The worker at a cannot be scraped
              runbook: http://127.0.0.1:6066/runbook#streamerdown

  - name: the last worker leaves service discovery
    interval: 1m
    input_series:
      - {series: 'up{job="streamer", instance="a"}', values: 1+0x9 stale}
    alert_rule_test:
      - {eval_time: 14m, alertname: StreamerDown}
      - eval_time: 15m
        alertname: StreamerDown
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Prometheus has no streamer target
              runbook: http://127.0.0.1:6066/runbook#streamerdown

  - name: Kafka stops responding
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x9 0+0x9}
    alert_rule_test:
      - {eval_time: 9m, alertname: StreamerUnhealthy}
      - {eval_time: 14m, alertname: StreamerUnhealthy}
      - eval_time: 15m
        alertname: StreamerUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, instance: a}
            exp_annotations:
              summary: The worker at a makes no progress
              runbook: http://127.0.0.1:6066/runbook#streamerunhealthy

  - name: the watermark falls behind wall time
    interval: 1m
    input_series:
      - {series: 'streamer_clock_delay_seconds{job="streamer", instance="a"}', values: 30+0x19 900+0x20}
      - {series: 'streamer_stream_patience_seconds{job="streamer", instance="a", stream="interactions"}', values: 60+0x40}
    alert_rule_test:
      - {eval_time: 19m, alertname: StreamerLagging}
      - {eval_time: 34m, alertname: StreamerLagging}
      - eval_time: 35m
        alertname: StreamerLagging
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, instance: a}
            exp_annotations:
              summary: The worker at a is lagging, so its metric values are stale
              runbook: http://127.0.0.1:6066/runbook#streamerlagging

  - name: catching up takes over 15 minutes
    interval: 1m
    input_series:
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x19 1+0x20}
    alert_rule_test:
      - {eval_time: 19m, alertname: StreamerLagging}
      - {eval_time: 34m, alertname: StreamerLagging}
      - eval_time: 35m
        alertname: StreamerLagging
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, instance: a}
            exp_annotations:
              summary: The worker at a is lagging, so its metric values are stale
              runbook: http://127.0.0.1:6066/runbook#streamerlagging

  - name: batches hold the watermark back within the idle timeout
    interval: 1m
    input_series:
      - {series: 'streamer_clock_delay_seconds{job="streamer", instance="a"}', values: 1500+0x30}
      - {series: 'streamer_stream_patience_seconds{job="streamer", instance="a", stream="interactions"}', values: 3600+0x30}
    alert_rule_test:
      - {eval_time: 30m, alertname: StreamerLagging}

  - name: the reorder buffer fills
    interval: 1m
    input_series:
      - {series: 'streamer_forced_total{job="streamer", instance="a"}', values: 0+0x9 500+0x30}
    alert_rule_test:
      - {eval_time: 30m, alertname: StreamerBufferFull}
      - {eval_time: 9m, alertname: StreamerBufferFull}
      - eval_time: 10m
        alertname: StreamerBufferFull
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, instance: a}
            exp_annotations:
              summary: The reorder buffer of the worker at a is full, so events are applied early
              runbook: http://127.0.0.1:6066/runbook#streamerbufferfull

  - name: the disk fills
    interval: 1m
    input_series:
      - {series: 'streamer_snapshot_failing{job="streamer", instance="a"}', values: 0+0x9 1+0x9}
      - {series: 'streamer_snapshot_age_seconds{job="streamer", instance="a"}', values: 0+60x19}
    alert_rule_test:
      - {eval_time: 9m, alertname: StreamerSnapshotFailing}
      - {eval_time: 14m, alertname: StreamerSnapshotFailing}
      - eval_time: 15m
        alertname: StreamerSnapshotFailing
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, instance: a}
            exp_annotations:
              summary: The worker at a is failing to write snapshots
              runbook: http://127.0.0.1:6066/runbook#streamersnapshotfailing

  - name: a snapshot write hangs
    interval: 1m
    input_series:
      - {series: 'streamer_snapshot_failing{job="streamer", instance="a"}', values: 0+0x130}
      - {series: 'streamer_snapshot_age_seconds{job="streamer", instance="a"}', values: 0+60x130}
    alert_rule_test:
      - {eval_time: 60m, alertname: StreamerSnapshotFailing}
      - {eval_time: 125m, alertname: StreamerSnapshotFailing}
      - eval_time: 126m
        alertname: StreamerSnapshotFailing
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, instance: a}
            exp_annotations:
              summary: The worker at a is failing to write snapshots
              runbook: http://127.0.0.1:6066/runbook#streamersnapshotfailing

  - name: memory usage nears the limit
    interval: 1m
    input_series:
      - {series: 'streamer_memory_sampling{job="streamer", instance="a"}', values: 0+0x9 1+0x9}
    alert_rule_test:
      - {eval_time: 9m, alertname: StreamerMemorySampling}
      - {eval_time: 14m, alertname: StreamerMemorySampling}
      - eval_time: 15m
        alertname: StreamerMemorySampling
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, instance: a}
            exp_annotations:
              summary: The worker at a samples item pairs to stay within its memory limit
              runbook: http://127.0.0.1:6066/runbook#streamermemorysampling

  - name: pair sampling would bias a metric
    interval: 1m
    input_series:
      - {series: 'streamer_metric_withheld{job="streamer", instance="a", metric="diversity"}', values: _x10 1+0x9 stale}
    alert_rule_test:
      - {eval_time: 9m, alertname: StreamerMetricWithheld}
      - {eval_time: 14m, alertname: StreamerMetricWithheld}
      - eval_time: 15m
        alertname: StreamerMetricWithheld
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, instance: a, metric: diversity}
            exp_annotations:
              summary: The worker at a has too little memory to measure diversity
              runbook: http://127.0.0.1:6066/runbook#streamermetricwithheld
      - {eval_time: 20m, alertname: StreamerMetricWithheld}

  - name: a custom metric fails temporarily
    interval: 1m
    input_series:
      - {series: 'streamer_metric_errors_total{job="streamer", instance="a", metric="margin"}', values: 0+0x9 1+1x4 5+0x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: StreamerMetricFailing}
      - eval_time: 10m
        alertname: StreamerMetricFailing
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, metric: margin}
            exp_annotations:
              summary: The custom metric margin raises exceptions
              runbook: http://127.0.0.1:6066/runbook#streamermetricfailing
      - {eval_time: 35m, alertname: StreamerMetricFailing}

  - name: memory usage exceeds the limit despite pair sampling
    interval: 1m
    input_series:
      - {series: 'streamer_memory_bytes{job="streamer", instance="a"}', values: 700+0x19 1100+0x20}
      - {series: 'streamer_memory_limit_bytes{job="streamer", instance="a"}', values: 1000+0x40}
    alert_rule_test:
      - {eval_time: 19m, alertname: StreamerMemoryExhausted}
      - {eval_time: 34m, alertname: StreamerMemoryExhausted}
      - eval_time: 35m
        alertname: StreamerMemoryExhausted
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, instance: a}
            exp_annotations:
              summary: The worker at a is over its memory limit
              runbook: http://127.0.0.1:6066/runbook#streamermemoryexhausted

  - name: a fleet with missing shards raises one alert
    interval: 1m
    input_series:
      - {series: 'streamer_fleet_partitions_missing{job="streamer", instance="a"}', values: 0+0x9 2+0x9}
      - {series: 'streamer_fleet_partitions_missing{job="streamer", instance="b"}', values: 0+0x9 2+0x9}
    alert_rule_test:
      - {eval_time: 9m, alertname: StreamerPartitionsMissing}
      - {eval_time: 14m, alertname: StreamerPartitionsMissing}
      - eval_time: 15m
        alertname: StreamerPartitionsMissing
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer}
            exp_annotations:
              summary: The fleet is waiting for 2 of its shards
              runbook: http://127.0.0.1:6066/runbook#streamerpartitionsmissing
