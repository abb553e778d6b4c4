# Add your own integrations to the two receivers. Until then, alerts appear only in Alertmanager's web UI.
receivers:
  - name: pager
  - name: tickets

route:
  receiver: tickets
  # A change that affects many segments sends one notification.
  group_by: [alertname, job]
  group_wait: 1m
  repeat_interval: 1d
  routes:
    - matchers: [severity = critical]
      receiver: pager
      group_wait: 15s
      repeat_interval: 12h

inhibit_rules:
  # A broken recommender shifts several metrics. In the first two rules, `equal` must name your segment labels.
  - source_matchers: [alertname =~ StreamerNoveltyDrift|StreamerEmptyLists|StreamerShortLists|StreamerCriticalDrift]
    target_matchers: [alertname = StreamerMetricDrift]
    equal: [job, model, surface]
  - source_matchers: [alertname =~ StreamerNoveltyDrift|StreamerEmptyLists|StreamerShortLists|StreamerCriticalDrift]
    target_matchers: [alertname = StreamerMetricDrift, model = "*"]
    equal: [job, surface]
  - source_matchers: [alertname =~ StreamerDown|StreamerUnhealthy]
    target_matchers: [alertname =~ StreamerLagging|StreamerBufferFull]
    equal: [job, instance]
  - source_matchers: [alertname =~ StreamerDown|StreamerUnhealthy]
    target_matchers: [alertname = StreamerPartitionsMissing]
    equal: [job]
  - source_matchers: [alertname =~ StreamerUnhealthy|StreamerStreamSilent|StreamerRejects|StreamerListsDropped]
    target_matchers: [alertname =~ StreamerNoData|StreamerFeedbackLost]
    equal: [job]
  - source_matchers: [alertname = StreamerLateEvents]
    target_matchers: [alertname = StreamerFeedbackLost]
    equal: [job]
  - source_matchers: [alertname =~ StreamerMemoryExhausted|StreamerMetricWithheld]
    target_matchers: [alertname = StreamerMemorySampling]
    equal: [job, instance]
