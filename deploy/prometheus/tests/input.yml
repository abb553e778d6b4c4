# A check with no `exp_alerts` asserts that the alert is inactive or still pending.
rule_files: [../rules.yml]
evaluation_interval: 1m
group_eval_order: [streamer-drift, streamer-input, streamer-worker]

tests:
  - name: a stream stops receiving messages
    interval: 1m
    input_series:
      - {series: 'streamer_stream_silence_seconds{job="streamer", instance="a", stream="interactions"}', values: 0+0x9 60+60x30}
      - {series: 'streamer_stream_patience_seconds{job="streamer", instance="a", stream="interactions"}', values: 60+0x40}
    alert_rule_test:
      - {eval_time: 9m, alertname: StreamerStreamSilent}
      - {eval_time: 25m, alertname: StreamerStreamSilent}
      - eval_time: 26m
        alertname: StreamerStreamSilent
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, stream: interactions}
            exp_annotations:
              summary: No interactions have arrived for 17m 0s
              runbook: http://127.0.0.1:6066/runbook#streamerstreamsilent

  - name: a stream that arrives in batches may be silent for its idle timeout
    interval: 1m
    input_series:
      - {series: 'streamer_stream_silence_seconds{job="streamer", instance="a", stream="interactions"}', values: 0+60x30}
      - {series: 'streamer_stream_patience_seconds{job="streamer", instance="a", stream="interactions"}', values: 3600+0x30}
    alert_rule_test:
      - {eval_time: 30m, alertname: StreamerStreamSilent}

  - name: lists stop being scored
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x120}
      - {series: 'streamer_lists_total{job="streamer", instance="a", model="als"}', values: 0+10x30 300+0x90}
    alert_rule_test:
      - {eval_time: 30m, alertname: StreamerNoData}
      - {eval_time: 100m, alertname: StreamerNoData}
      - eval_time: 110m
        alertname: StreamerNoData
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer}
            exp_annotations:
              summary: No list is being scored
              runbook: http://127.0.0.1:6066/runbook#streamernodata

  - name: no list was ever scored
    interval: 1m
    input_series:
      - {series: 'streamer_healthy{job="streamer", instance="a"}', values: 1+0x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: StreamerNoData
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer}
            exp_annotations:
              summary: No list is being scored
              runbook: http://127.0.0.1:6066/runbook#streamernodata

  - name: rejected messages rise from 0.1% to 10%
    interval: 1m
    input_series:
      - {series: 'streamer_interactions_total{job="streamer", instance="a"}', values: 0+1000x60}
      - {series: 'streamer_rejected_total{job="streamer", instance="a", stream="interactions", reason="not_json"}', values: 0+1x29 130+100x30}
    alert_rule_test:
      - {eval_time: 29m, alertname: StreamerRejects}
      - {eval_time: 40m, alertname: StreamerRejects}
      - eval_time: 50m
        alertname: StreamerRejects
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, stream: interactions}
            exp_annotations:
              summary: Over 1% of interactions are rejected
              runbook: http://127.0.0.1:6066/runbook#streamerrejects

  - name: every list is rejected
    interval: 1m
    input_series:
      - {series: 'streamer_rejected_total{job="streamer", instance="a", stream="recommendations", reason="missing_field"}', values: 0+5x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: StreamerRejects
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, stream: recommendations}
            exp_annotations:
              summary: Over 1% of recommendations are rejected
              runbook: http://127.0.0.1:6066/runbook#streamerrejects

  - name: a replica does not double the rejection rate
    interval: 1m
    input_series:
      - {series: 'streamer_interactions_total{job="streamer", instance="a"}', values: 0+1000x30}
      - {series: 'streamer_rejected_total{job="streamer", instance="a", stream="interactions", reason="not_json"}', values: 0+7x30}
      - {series: 'streamer_rejected_total{job="streamer", instance="b", stream="interactions", reason="not_json"}', values: 0+7x30}
    alert_rule_test:
      - {eval_time: 30m, alertname: StreamerRejects}

  - name: lists arrive late
    interval: 1m
    input_series:
      - {series: 'streamer_lists_total{job="streamer", instance="a", model="als"}', values: 0+1000x60}
      - {series: 'streamer_late_total{job="streamer", instance="a", stream="recommendations"}', values: 0+1x29 130+100x30}
    alert_rule_test:
      - {eval_time: 29m, alertname: StreamerLateEvents}
      - {eval_time: 40m, alertname: StreamerLateEvents}
      - eval_time: 50m
        alertname: StreamerLateEvents
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, stream: recommendations}
            exp_annotations:
              summary: Over 1% of recommendations arrive behind the watermark
              runbook: http://127.0.0.1:6066/runbook#streamerlateevents

  - name: a few lists are dropped, and then many
    interval: 1m
    input_series:
      - {series: 'streamer_lists_total{job="streamer", instance="a", model="als"}', values: 0+1000x60}
      - {series: 'streamer_dropped_lists_total{job="streamer", instance="a"}', values: 0+5x29 250+100x30}
    alert_rule_test:
      - {eval_time: 29m, alertname: StreamerListsDropped}
      - {eval_time: 40m, alertname: StreamerListsDropped}
      - eval_time: 50m
        alertname: StreamerListsDropped
        exp_alerts: &dropped
          - exp_labels: {severity: warning, job: streamer}
            exp_annotations:
              summary: Over 1% of recommendations arrive over an hour late, and are not scored
              runbook: http://127.0.0.1:6066/runbook#streamerlistsdropped

  - name: every list is dropped
    interval: 1m
    input_series:
      - {series: 'streamer_dropped_lists_total{job="streamer", instance="a"}', values: 0+5x30}
    alert_rule_test:
      - {eval_time: 20m, alertname: StreamerListsDropped, exp_alerts: *dropped}

  - name: retention passes the read position
    interval: 1m
    input_series:
      - {series: 'streamer_input_gaps_total{job="streamer", instance="a", stream="interactions"}', values: 0+0x9 1+0x90}
    alert_rule_test:
      - {eval_time: 80m, alertname: StreamerInputGap}
      - {eval_time: 9m, alertname: StreamerInputGap}
      - eval_time: 10m
        alertname: StreamerInputGap
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, stream: interactions}
            exp_annotations:
              summary: Some interactions were deleted from Kafka before they were read
              runbook: http://127.0.0.1:6066/runbook#streamerinputgap

  - name: a gap is counted before the first scrape
    interval: 1m
    input_series:
      - {series: 'streamer_input_gaps_total{job="streamer", instance="a", stream="interactions"}', values: _x10 1+0x90}
    alert_rule_test:
      - {eval_time: 80m, alertname: StreamerInputGap}
      - {eval_time: 9m, alertname: StreamerInputGap}
      - eval_time: 10m
        alertname: StreamerInputGap
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, stream: interactions}
            exp_annotations:
              summary: Some interactions were deleted from Kafka before they were read
              runbook: http://127.0.0.1:6066/runbook#streamerinputgap

  - name: ids stop matching
    interval: 1m
    input_series:
      - {series: 'streamer_id_mismatch{job="streamer", instance="a", kind="items"}', values: 0+0x19 1+0x20}
    alert_rule_test:
      - {eval_time: 19m, alertname: StreamerIdMismatch}
      - {eval_time: 34m, alertname: StreamerIdMismatch}
      - eval_time: 35m
        alertname: StreamerIdMismatch
        exp_alerts:
          - exp_labels: {severity: warning, job: streamer, kind: items}
            exp_annotations:
              summary: Almost none of the items in lists occur in the interactions
              runbook: http://127.0.0.1:6066/runbook#streameridmismatch

  - name: feedback with a timestamp before its list counts as matched
    interval: 1m
    input_series:
      - {series: 'streamer_feedback_total{job="streamer", instance="a"}', values: 0+100x60}
      - {series: 'streamer_feedback_outcomes_total{job="streamer", instance="a", outcome="found"}', values: 0+20x60}
      - {series: 'streamer_feedback_outcomes_total{job="streamer", instance="a", outcome="before_list"}', values: 0+70x60}
    alert_rule_test:
      - {eval_time: 60m, alertname: StreamerFeedbackLost}

  - name: feedback stops matching its list
    interval: 1m
    input_series:
      - {series: 'streamer_feedback_total{job="streamer", instance="a"}', values: 0+100x180}
      - {series: 'streamer_feedback_outcomes_total{job="streamer", instance="a", outcome="found"}', values: 0+100x60 6020+20x119}
    alert_rule_test:
      - {eval_time: 60m, alertname: StreamerFeedbackLost}
      - {eval_time: 110m, alertname: StreamerFeedbackLost}
      - eval_time: 150m
        alertname: StreamerFeedbackLost
        exp_alerts:
          - exp_labels: {severity: info, job: streamer}
            exp_annotations:
              summary: Only 20% of feedback matches a list
              runbook: http://127.0.0.1:6066/runbook#streamerfeedbacklost
