# A check with no `exp_alerts` asserts that the alert is inactive or still pending.
rule_files: [../rules.yml]
evaluation_interval: 1m
group_eval_order: [streamer-drift, streamer-input, streamer-worker]

tests:
  - name: two replicas raise one critical alert, for as long as the incident lasts
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x120}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x120}
      - {series: 'streamer_healthy{job="streamer", instance="b"}', values: 1+0x120}
      - {series: 'streamer_catching_up{job="streamer", instance="b"}', values: 0+0x120}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 0+0x4 -1+0x9 0+0x9}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 0+0x4 1+0x9 0+0x9}
      - {series: 'streamer_drift{job="streamer", instance="b", metric="novelty", model="als", surface="home"}', values: 0+0x5 -1+0x8 0+0x9}
      - {series: 'streamer_drift_paging{job="streamer", instance="b", metric="novelty", model="als", surface="home"}', values: 0+0x5 1+0x8 0+0x9}
    alert_rule_test:
      - {eval_time: 4m, alertname: StreamerNoveltyDrift}
      - eval_time: 5m
        alertname: StreamerNoveltyDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: novelty, model: "als", surface: home}
            exp_annotations:
              summary: novelty is below its expected band for model=als surface=home
              <<: &no_details {value: unknown, expected: unknown, deploy: none known}
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=novelty
              runbook: http://127.0.0.1:6066/runbook#streamernoveltydrift
      - eval_time: 14m
        alertname: StreamerNoveltyDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: novelty, model: "als", surface: home}
            exp_annotations:
              summary: novelty is below its expected band for model=als surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=novelty
              runbook: http://127.0.0.1:6066/runbook#streamernoveltydrift
      - {eval_time: 14m, alertname: StreamerMetricDrift}
      - {eval_time: 15m, alertname: StreamerNoveltyDrift}

  - name: a rise is a warning, and an absent verdict raises no alert
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x120}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x120}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 1+0x9 stale}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 0+0x9 stale}
    alert_rule_test:
      - {eval_time: 4m, alertname: StreamerMetricDrift}
      - eval_time: 5m
        alertname: StreamerMetricDrift
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, metric: novelty, model: als, surface: home}
            exp_annotations:
              summary: novelty is above its expected band for model=als surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=novelty
              runbook: http://127.0.0.1:6066/runbook#streamermetricdrift
      - {eval_time: 5m, alertname: StreamerNoveltyDrift}
      - {eval_time: 10m, alertname: StreamerMetricDrift}

  - name: a warning that escalates is replaced by the critical alert
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x120}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x120}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: -1+0x29}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 0+0x19 1+0x9}
    alert_rule_test:
      - eval_time: 19m
        alertname: StreamerMetricDrift
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, metric: novelty, model: als, surface: home}
            exp_annotations:
              summary: novelty is below its expected band for model=als surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=novelty
              runbook: http://127.0.0.1:6066/runbook#streamermetricdrift
      - {eval_time: 19m, alertname: StreamerNoveltyDrift}
      - eval_time: 20m
        alertname: StreamerNoveltyDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: novelty, model: als, surface: home}
            exp_annotations:
              summary: novelty is below its expected band for model=als surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=novelty
              runbook: http://127.0.0.1:6066/runbook#streamernoveltydrift
      - {eval_time: 20m, alertname: StreamerMetricDrift}

  - name: one collapse that moves several metrics is one alert from its start to its end
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x120}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x120}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="personalization", model="als", surface="home"}', values: 0 -1+0x18 0+0x20}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="personalization", model="als", surface="home"}', values: 0 1+0x18 0+0x20}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: -1+0x24 0+0x15}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 0+0x2 1+0x21 0+0x15}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="serendipity", model="als", surface="home"}', values: 0+0x9 -1+0x30}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="unexpectedness", model="*", surface="home"}', values: 0+0x4 -1+0x30}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="unexpectedness", model="*", surface="home"}', values: 0+0x35}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="serendipity", model="knn", surface="home"}', values: 0+0x9 -1+0x30}
    alert_rule_test:
      - eval_time: 1m
        alertname: StreamerNoveltyDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: personalization, model: als, surface: home}
            exp_annotations:
              summary: personalization is below its expected band for model=als surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=personalization
              runbook: http://127.0.0.1:6066/runbook#streamernoveltydrift
      - eval_time: 5m
        alertname: StreamerNoveltyDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: personalization, model: als, surface: home}
            exp_annotations:
              summary: personalization is below its expected band for model=als surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=personalization
              runbook: http://127.0.0.1:6066/runbook#streamernoveltydrift
      - eval_time: 24m
        alertname: StreamerNoveltyDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: personalization, model: als, surface: home}
            exp_annotations:
              summary: personalization is below its expected band for model=als surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=personalization
              runbook: http://127.0.0.1:6066/runbook#streamernoveltydrift
      - {eval_time: 25m, alertname: StreamerNoveltyDrift}
      - {eval_time: 12m, alertname: StreamerMetricDrift}
      - eval_time: 20m
        alertname: StreamerMetricDrift
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, metric: serendipity, model: knn, surface: home}
            exp_annotations:
              summary: serendipity is below its expected band for model=knn surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=knn&surface=home&view.metric=serendipity
              runbook: http://127.0.0.1:6066/runbook#streamermetricdrift
      - eval_time: 35m
        alertname: StreamerMetricDrift
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, metric: serendipity, model: knn, surface: home}
            exp_annotations:
              summary: serendipity is below its expected band for model=knn surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=knn&surface=home&view.metric=serendipity
              runbook: http://127.0.0.1:6066/runbook#streamermetricdrift

  - name: drift in other metrics is not critical
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x120}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x120}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="serendipity", model="als", surface="home"}', values: 0+0x4 -1+0x9 0+0x4}
    alert_rule_test:
      - {eval_time: 9m, alertname: StreamerMetricDrift}
      - eval_time: 10m
        alertname: StreamerMetricDrift
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, metric: serendipity, model: als, surface: home}
            exp_annotations:
              summary: serendipity is below its expected band for model=als surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=serendipity
              runbook: http://127.0.0.1:6066/runbook#streamermetricdrift
      - {eval_time: 10m, alertname: StreamerNoveltyDrift}
      - {eval_time: 15m, alertname: StreamerMetricDrift}

  - name: the group of all models adds no critical alert if one model explains the change
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x120}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x120}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: -1+0x9 0+0x20}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 1+0x9 0+0x20}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="novelty", model="*", surface="home"}', values: -1+0x14 0+0x15}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="novelty", model="*", surface="home"}', values: 1+0x14 0+0x15}
    alert_rule_test:
      - eval_time: 0m
        alertname: StreamerNoveltyDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: novelty, model: "als", surface: home}
            exp_annotations:
              summary: novelty is below its expected band for model=als surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=novelty
              runbook: http://127.0.0.1:6066/runbook#streamernoveltydrift
      - {eval_time: 12m, alertname: StreamerNoveltyDrift}

  - name: the group of all models is critical if each model looks healthy
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x120}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x120}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 0+0x9}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="novelty", model="*", surface="home"}', values: 0+0x4 -1+0x4}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="novelty", model="*", surface="home"}', values: 0+0x4 1+0x4}
    alert_rule_test:
      - {eval_time: 4m, alertname: StreamerNoveltyDrift}
      - eval_time: 5m
        alertname: StreamerNoveltyDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: novelty, model: "*", surface: home}
            exp_annotations:
              summary: novelty is below its expected band for model=* surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=%2A&surface=home&view.metric=novelty
              runbook: http://127.0.0.1:6066/runbook#streamernoveltydrift

  - name: a past incident in a backlog raises no alert
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x30}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 1+0x19 0+0x10}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 0+0x4 -1+0x9 0+0x15}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 0+0x4 1+0x9 0+0x15}
    alert_rule_test:
      - {eval_time: 10m, alertname: StreamerNoveltyDrift}
      - {eval_time: 20m, alertname: StreamerNoveltyDrift}

  - name: an ongoing incident fires once the worker has caught up
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x30}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 1+0x19 0+0x10}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 0+0x4 -1+0x25}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 0+0x4 1+0x25}
    alert_rule_test:
      - {eval_time: 19m, alertname: StreamerNoveltyDrift}
      - eval_time: 20m
        alertname: StreamerNoveltyDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: novelty, model: "als", surface: home}
            exp_annotations:
              summary: novelty is below its expected band for model=als surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=novelty
              runbook: http://127.0.0.1:6066/runbook#streamernoveltydrift

  - name: an incident stays firing through a restart under a new address, from an older snapshot
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x4 stale}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x4 stale}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: -1+0x4 stale}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 1+0x4 stale}
      - {series: 'streamer_healthy{job="streamer", instance="b"}', values: _x20 1+0x30}
      - {series: 'streamer_catching_up{job="streamer", instance="b"}', values: _x20 1+0x9 0+0x20}
      - {series: 'streamer_drift{job="streamer", instance="b", metric="novelty", model="als", surface="home"}', values: _x22 0+0x2 -1+0x14 0+0x10}
      - {series: 'streamer_drift_paging{job="streamer", instance="b", metric="novelty", model="als", surface="home"}', values: _x22 0+0x2 1+0x14 0+0x10}
    alert_rule_test:
      - eval_time: 15m
        alertname: StreamerNoveltyDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: novelty, model: "als", surface: home}
            exp_annotations:
              summary: novelty is below its expected band for model=als surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=novelty
              runbook: http://127.0.0.1:6066/runbook#streamernoveltydrift
      - eval_time: 21m
        alertname: StreamerNoveltyDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: novelty, model: "als", surface: home}
            exp_annotations:
              summary: novelty is below its expected band for model=als surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=novelty
              runbook: http://127.0.0.1:6066/runbook#streamernoveltydrift
      - eval_time: 23m
        alertname: StreamerNoveltyDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: novelty, model: "als", surface: home}
            exp_annotations:
              summary: novelty is below its expected band for model=als surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=novelty
              runbook: http://127.0.0.1:6066/runbook#streamernoveltydrift
      - {eval_time: 40m, alertname: StreamerNoveltyDrift}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertname="StreamerNoveltyDrift", alertstate="firing"}[1h])
        eval_time: 45m
        exp_samples:
          - labels: '{alertname="StreamerNoveltyDrift", alertstate="firing", job="streamer", metric="novelty", model="als", severity="critical", surface="home"}'
            value: 40

  - name: the alert of a permanently removed worker expires
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x4 stale}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: -1+0x4 stale}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 1+0x4 stale}
    alert_rule_test:
      - eval_time: 60m
        alertname: StreamerNoveltyDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: novelty, model: "als", surface: home}
            exp_annotations:
              summary: novelty is below its expected band for model=als surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=novelty
              runbook: http://127.0.0.1:6066/runbook#streamernoveltydrift
      - {eval_time: 66m, alertname: StreamerNoveltyDrift}

  - name: a stale replica does not override one that is up to date
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x120}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x120}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: -1+0x4 0+0x9}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 1+0x4 0+0x9}
      - {series: 'streamer_healthy{job="streamer", instance="b"}', values: 0+0x14}
      - {series: 'streamer_drift{job="streamer", instance="b", metric="novelty", model="als", surface="home"}', values: -1+0x14}
      - {series: 'streamer_drift_paging{job="streamer", instance="b", metric="novelty", model="als", surface="home"}', values: 1+0x14}
    alert_rule_test:
      - eval_time: 4m
        alertname: StreamerNoveltyDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: novelty, model: "als", surface: home}
            exp_annotations:
              summary: novelty is below its expected band for model=als surface=home
              <<: *no_details
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=novelty
              runbook: http://127.0.0.1:6066/runbook#streamernoveltydrift
      - {eval_time: 5m, alertname: StreamerNoveltyDrift}

  - name: a crawler raises an info alert, not a critical one
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x120}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x120}
      - {series: 'streamer_population_drift{job="streamer", instance="a"}', values: 0+0x4 1+0x4 0+0x4}
    alert_rule_test:
      - {eval_time: 4m, alertname: StreamerPopulationShift}
      - eval_time: 5m
        alertname: StreamerPopulationShift
        exp_alerts:
          - exp_labels: {severity: info, job: streamer}
            exp_annotations:
              summary: The number of users has jumped, which shifts every model's novelty
              runbook: http://127.0.0.1:6066/runbook#streamerpopulationshift
      - {eval_time: 5m, alertname: StreamerNoveltyDrift}
      - {eval_time: 10m, alertname: StreamerPopulationShift}
