# The critical alerts on empty, short and missing lists and on other metrics, and the annotations of an incident.
rule_files: [../rules.yml]
evaluation_interval: 1m
group_eval_order: [streamer-drift, streamer-input, streamer-worker]

tests:
  - name: empty lists are one alert, with the value, the expected value and the deploy
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x60}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x60}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="empty_share", model="als", surface="home"}', values: 0+0x4 1+0x4 0+0x9}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="empty_share", model="als", surface="home"}', values: 0+0x4 1+0x4 0+0x9}
      - {series: 'streamer_drift_value{job="streamer", instance="a", metric="empty_share", model="als", surface="home"}', values: 0+0x4 1+0x14}
      - {series: 'streamer_drift_expected{job="streamer", instance="a", metric="empty_share", model="als", surface="home"}', values: 0.0125+0x19}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="list_length", model="als", surface="home"}', values: 0+0x4 -1+0x6 0+0x7}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="list_length", model="als", surface="home"}', values: 0+0x4 1+0x6 0+0x7}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="empty_share", model="*", surface="home"}', values: 0+0x4 1+0x4 0+0x9}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="empty_share", model="*", surface="home"}', values: 0+0x4 1+0x4 0+0x9}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 0+0x5 -1+0x3 0+0x9}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 0+0x5 1+0x3 0+0x9}
      - {series: 'streamer_drift_deploy_timestamp_seconds{job="streamer", instance="a", metric="empty_share", model="als", surface="home", preceding_deploy="v2"}', values: _x5 120+0x4 stale}
    alert_rule_test:
      - {eval_time: 4m, alertname: StreamerEmptyLists}
      - eval_time: 7m
        alertname: StreamerEmptyLists
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: empty_share, model: 'als', surface: home}
            exp_annotations:
              summary: Too many lists are empty for model=als surface=home
              value: "1"
              expected: "0.0125"
              deploy: version v2 at 1970-01-01 00:02:00 +0000 UTC
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=empty_share
              runbook: http://127.0.0.1:6066/runbook#streameremptylists
      - {eval_time: 7m, alertname: StreamerShortLists}
      - {eval_time: 7m, alertname: StreamerCriticalDrift}
      - {eval_time: 7m, alertname: StreamerNoveltyDrift}
      - {eval_time: 11m, alertname: StreamerShortLists}
      - {eval_time: 11m, alertname: StreamerMetricDrift}
      - {eval_time: 12m, alertname: StreamerEmptyLists}

  - name: an open alert on novelty does not hide empty lists, and keeps firing
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x60}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x60}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: -1+0x19}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 1+0x19}
      - {series: 'streamer_drift_value{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 1.97464+0x19}
      - {series: 'streamer_drift_expected{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 5.9187+0x19}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="empty_share", model="als", surface="home"}', values: 0+0x4 1+0x14}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="empty_share", model="als", surface="home"}', values: 0+0x4 1+0x14}
    alert_rule_test:
      - eval_time: 5m
        alertname: StreamerEmptyLists
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: empty_share, model: 'als', surface: home}
            exp_annotations:
              summary: Too many lists are empty for model=als surface=home
              value: "unknown"
              expected: "unknown"
              deploy: none known
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=empty_share
              runbook: http://127.0.0.1:6066/runbook#streameremptylists
      - eval_time: 5m
        alertname: StreamerNoveltyDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: novelty, model: 'als', surface: home}
            exp_annotations:
              summary: novelty is below its expected band for model=als surface=home
              value: "1.975"
              expected: "5.919"
              deploy: none known
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=novelty
              runbook: http://127.0.0.1:6066/runbook#streamernoveltydrift

  - name: short lists are critical
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x60}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x60}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="list_length", model="als", surface="home"}', values: 0+0x4 -1+0x4 0+0x4}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="list_length", model="als", surface="home"}', values: 0+0x4 1+0x4 0+0x4}
      - {series: 'streamer_drift_value{job="streamer", instance="a", metric="list_length", model="als", surface="home"}', values: 2+0x14}
      - {series: 'streamer_drift_expected{job="streamer", instance="a", metric="list_length", model="als", surface="home"}', values: 10+0x14}
    alert_rule_test:
      - {eval_time: 4m, alertname: StreamerShortLists}
      - eval_time: 5m
        alertname: StreamerShortLists
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: list_length, model: 'als', surface: home}
            exp_annotations:
              summary: Lists are too short or empty for model=als surface=home
              value: "2"
              expected: "10"
              deploy: none known
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=list_length
              runbook: http://127.0.0.1:6066/runbook#streamershortlists
      - {eval_time: 5m, alertname: StreamerEmptyLists}
      - {eval_time: 5m, alertname: StreamerCriticalDrift}
      - {eval_time: 10m, alertname: StreamerShortLists}

  - name: a surface with no lists is critical, although one of its models has an open alert
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x60}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x60}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: -1+0x14}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 1+0x14}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="traffic", model="*", surface="home"}', values: 0+0x4 -1+0x4 0+0x4}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="traffic", model="*", surface="home"}', values: 0+0x4 1+0x4 0+0x4}
      - {series: 'streamer_drift_value{job="streamer", instance="a", metric="traffic", model="*", surface="home"}', values: 0+0x14}
      - {series: 'streamer_drift_expected{job="streamer", instance="a", metric="traffic", model="*", surface="home"}', values: 4.25+0x14}
    alert_rule_test:
      - {eval_time: 4m, alertname: StreamerNoLists}
      - eval_time: 5m
        alertname: StreamerNoLists
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: traffic, model: '*', surface: home}
            exp_annotations:
              summary: There are no lists, although traffic is expected, for model=* surface=home
              value: "0"
              expected: "4.25"
              deploy: none known
              segment_url: http://127.0.0.1:6066/#model=%2A&surface=home&view.metric=traffic
              runbook: http://127.0.0.1:6066/runbook#streamernolists
      - {eval_time: 5m, alertname: StreamerCriticalDrift}
      - {eval_time: 10m, alertname: StreamerNoLists}

  - name: a rise of a custom metric above its ceiling is critical
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x60}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x60}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="out_of_stock", model="als", surface="home"}', values: 0+0x4 1+0x4 0+0x4}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="out_of_stock", model="als", surface="home"}', values: 0+0x4 1+0x4 0+0x4}
      - {series: 'streamer_drift_value{job="streamer", instance="a", metric="out_of_stock", model="als", surface="home"}', values: 0.3+0x14}
      - {series: 'streamer_drift_expected{job="streamer", instance="a", metric="out_of_stock", model="als", surface="home"}', values: 0.1+0x14}
    alert_rule_test:
      - {eval_time: 4m, alertname: StreamerCriticalDrift}
      - eval_time: 5m
        alertname: StreamerCriticalDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: out_of_stock, model: 'als', surface: home}
            exp_annotations:
              summary: out_of_stock is above its expected band for model=als surface=home
              value: "0.3"
              expected: "0.1"
              deploy: none known
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=out_of_stock
              runbook: http://127.0.0.1:6066/runbook#streamercriticaldrift
      - {eval_time: 5m, alertname: StreamerNoveltyDrift}
      - {eval_time: 10m, alertname: StreamerCriticalDrift}

  - name: lists that are critically long are not called short
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x60}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x60}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="list_length", model="als", surface="home"}', values: 1+0x4}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="list_length", model="als", surface="home"}', values: 1+0x4}
    alert_rule_test:
      - eval_time: 1m
        alertname: StreamerCriticalDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: list_length, model: 'als', surface: home}
            exp_annotations:
              summary: list_length is above its expected band for model=als surface=home
              value: "unknown"
              expected: "unknown"
              deploy: none known
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=list_length
              runbook: http://127.0.0.1:6066/runbook#streamercriticaldrift
      - {eval_time: 1m, alertname: StreamerShortLists}

  - name: a critical rise of novelty is called a rise
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x60}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x60}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 1+0x4}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="novelty", model="als", surface="home"}', values: 1+0x4}
    alert_rule_test:
      - eval_time: 1m
        alertname: StreamerNoveltyDrift
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: novelty, model: 'als', surface: home}
            exp_annotations:
              summary: novelty is above its expected band for model=als surface=home
              value: "unknown"
              expected: "unknown"
              deploy: none known
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=novelty
              runbook: http://127.0.0.1:6066/runbook#streamernoveltydrift

  - name: the annotations are kept while the worker restarts
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x4 stale}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="empty_share", model="als", surface="home"}', values: 1+0x4 stale}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="empty_share", model="als", surface="home"}', values: 1+0x4 stale}
      - {series: 'streamer_drift_value{job="streamer", instance="a", metric="empty_share", model="als", surface="home"}', values: 0.5+0x4 stale}
      - {series: 'streamer_drift_expected{job="streamer", instance="a", metric="empty_share", model="als", surface="home"}', values: 0+0x4 stale}
      - {series: 'streamer_drift_deploy_timestamp_seconds{job="streamer", instance="a", metric="empty_share", model="als", surface="home", preceding_deploy="v2"}', values: 0+0x4 stale}
    alert_rule_test:
      - eval_time: 20m
        alertname: StreamerEmptyLists
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: empty_share, model: 'als', surface: home}
            exp_annotations:
              summary: Too many lists are empty for model=als surface=home
              value: "0.5"
              expected: "0"
              deploy: version v2 at 1970-01-01 00:00:00 +0000 UTC
              segment_url: http://127.0.0.1:6066/#model=als&surface=home&view.metric=empty_share
              runbook: http://127.0.0.1:6066/runbook#streameremptylists

  - name: a label with special characters is escaped in the lookup and in the link
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x60}
      - {series: 'streamer_catching_up{job="streamer", instance="a"}', values: 0+0x60}
      - {series: 'streamer_drift{job="streamer", instance="a", metric="empty_share", model="a \"b\" & c\\d", surface="home"}', values: 1+0x4}
      - {series: 'streamer_drift_paging{job="streamer", instance="a", metric="empty_share", model="a \"b\" & c\\d", surface="home"}', values: 1+0x4}
      - {series: 'streamer_drift_value{job="streamer", instance="a", metric="empty_share", model="a \"b\" & c\\d", surface="home"}', values: 1+0x4}
      - {series: 'streamer_drift_expected{job="streamer", instance="a", metric="empty_share", model="a \"b\" & c\\d", surface="home"}', values: 0+0x4}
    alert_rule_test:
      - eval_time: 1m
        alertname: StreamerEmptyLists
        exp_alerts:
          - exp_labels: {severity: critical, job: streamer, metric: empty_share, model: 'a "b" & c\d', surface: home}
            exp_annotations:
              summary: Too many lists are empty for model=a "b" & c\d surface=home
              value: "1"
              expected: "0"
              deploy: none known
              segment_url: http://127.0.0.1:6066/#model=a+%22b%22+%26+c%5Cd&surface=home&view.metric=empty_share
              runbook: http://127.0.0.1:6066/runbook#streameremptylists
