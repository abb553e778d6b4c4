# One job is one recommender system. Its replicas, or its fleet's workers, export the same metric values, so the rules
# drop `instance` and `pod`. They name no segment label but `model`, so they work with any `labels` setting.
# In series names, `page` and `paging` mean critical, `clock` is the watermark, and `patience` is the idle timeout.
groups:
  # One group, so that each alert reads the recorded series of the same evaluation.
  - name: streamer-drift
    rules:
      # SET THESE TWO URLS: every link in an alert starts with one of them. The defaults suit Compose and the tutorial.
      # The worker's web page as a browser reaches it. For several systems, repeat this rule with a `job` label.
      - record: config:streamer_web_page
        expr: vector(1)
        labels: {url: "http://127.0.0.1:6066/"}

      # The worker serves docs/runbook.md. A copy elsewhere can also be read while the worker is down.
      - record: config:streamer_runbook
        expr: vector(1)
        labels: {url: "http://127.0.0.1:6066/runbook"}

      # Workers whose metric values are stale, because they are catching up or unhealthy.
      - record: instance:streamer_behind
        expr: max by (job, instance) (streamer_catching_up == 1 or 1 - streamer_healthy == 1)

      # The verdict of the workers that are up to date. While there is none, an incident keeps its last verdict, so a
      # restart neither resolves it nor notifies again. That ends an hour after the last worker was scraped.
      - record: job:streamer_drift
        expr: |
          sgn(sum without (instance, pod) (streamer_drift unless on (job, instance) instance:streamer_behind))
          or (
            job:streamer_drift != 0
            unless on (job) (streamer_healthy unless on (job, instance) instance:streamer_behind)
            and on (job) present_over_time(streamer_healthy[1h])
          )

      - record: job:streamer_drift_paging
        expr: |
          max without (instance, pod) (streamer_drift_paging unless on (job, instance) instance:streamer_behind)
          or (
            job:streamer_drift_paging == 1
            unless on (job) (streamer_healthy unless on (job, instance) instance:streamer_behind)
            and on (job) present_over_time(streamer_healthy[1h])
          )

      - record: job:streamer_population_drift
        expr: |
          sgn(sum without (instance, pod) (streamer_population_drift unless on (job, instance) instance:streamer_behind))
          or (
            job:streamer_population_drift != 0
            unless on (job) (streamer_healthy unless on (job, instance) instance:streamer_behind)
            and on (job) present_over_time(streamer_healthy[1h])
          )

      # One series per incident. The group `model="*"` counts only if no single model has drifted in the last 15
      # minutes, since a model and its group do not resolve in the same minute.
      - record: job:streamer_incident
        expr: |
          job:streamer_drift{model!="*"} != 0
          or (
            job:streamer_drift{model="*"} != 0
            unless ignoring (model) last_over_time(job:streamer_incident{model!="*"}[15m])
            unless ignoring (model) job:streamer_drift{model!="*"} != 0
          )

      # One series for each segment whose lists are critically empty or short. It keeps the metric that was first, so
      # that a second one which follows from the same cause is no new alert. The group `model="*"` is handled as above.
      - record: job:streamer_serving_page
        expr: |
          (
            (job:streamer_serving_page and ignoring (metric) job:streamer_drift_paging{metric=~"empty_share|list_length"} == 1)
            or ignoring (metric) job:streamer_drift_paging{metric="empty_share"} == 1
            or ignoring (metric) topk without (metric) (1, job:streamer_drift_paging{metric=~"empty_share|list_length"} == 1)
          ) unless (
            job:streamer_drift_paging{model="*"} and ignoring (model, metric) (
              job:streamer_drift_paging{model!="*", metric=~"empty_share|list_length"} == 1
              or last_over_time(job:streamer_serving_page{model!="*"}[15m])
            )
          )

      # The same for the other metrics. They are separate, so that an open alert on novelty cannot hide empty lists.
      - record: job:streamer_quality_page
        expr: |
          (
            (job:streamer_quality_page and ignoring (metric) job:streamer_drift_paging{metric!~"empty_share|list_length|traffic"} == 1)
            or ignoring (metric) job:streamer_drift_paging{metric="novelty"} == 1
            or ignoring (metric) topk without (metric) (1, job:streamer_drift_paging{metric!~"empty_share|list_length|traffic"} == 1)
          ) unless (
            job:streamer_drift_paging{model="*"} and ignoring (model, metric) (
              job:streamer_drift_paging{model!="*", metric!~"empty_share|list_length|traffic"} == 1
              or last_over_time(job:streamer_quality_page{model!="*"}[15m])
            )
          )

      # The critical alerts. Empty or short lists explain a move of the other metrics that begins later.
      - record: job:streamer_page
        expr: |
          job:streamer_drift_paging{metric="traffic"} == 1
          or job:streamer_serving_page
          or (job:streamer_quality_page and job:streamer_page)
          or (job:streamer_quality_page unless ignoring (metric) job:streamer_serving_page)

      # -1 for a fall and 1 for a rise. It is kept if the first metric recovers before the others.
      - record: job:streamer_page_direction
        expr: (job:streamer_drift != 0 or job:streamer_page_direction or -job:streamer_page) and job:streamer_page

      # What the annotations say about an incident. Like the verdict, it is kept while no worker is up to date.
      - record: job:streamer_incident_value
        expr: |
          (
            max without (instance, pod) (streamer_drift_value unless on (job, instance) instance:streamer_behind)
            or (
              job:streamer_incident_value
              unless on (job) (streamer_healthy unless on (job, instance) instance:streamer_behind)
            )
          ) and (job:streamer_drift != 0 or job:streamer_page)

      - record: job:streamer_incident_expected
        expr: |
          (
            max without (instance, pod) (streamer_drift_expected unless on (job, instance) instance:streamer_behind)
            or (
              job:streamer_incident_expected
              unless on (job) (streamer_healthy unless on (job, instance) instance:streamer_behind)
            )
          ) and (job:streamer_drift != 0 or job:streamer_page)

      - record: job:streamer_incident_deploy
        expr: |
          (
            max without (instance, pod) (streamer_drift_deploy_timestamp_seconds unless on (job, instance) instance:streamer_behind)
            or (
              job:streamer_incident_deploy
              unless on (job) (streamer_healthy unless on (job, instance) instance:streamer_behind)
            )
          ) and ignoring (preceding_deploy) (job:streamer_drift != 0 or job:streamer_page)

      # The engine has already tested for significance, so a critical alert has no `for`.
      - alert: StreamerNoveltyDrift
        expr: job:streamer_page_direction{metric=~"novelty|personalization"}
        labels: {severity: critical}
        annotations:
          summary: &drift >-
            {{ $labels.metric }} is {{ if lt $value 0.0 }}below{{ else }}above{{ end }} its expected band for
            {{- range $name, $text := $labels }}{{ if not (match "^(__name__|job|metric)$" $name) }} {{ $name }}={{ $text }}{{ end }}{{ end }}
          # The next three look up the series that has all labels of the alert.
          value: &value >-
            {{ $query := "job:streamer_incident_value{" }}
            {{- range $name, $text := $labels }}{{ if ne $name "__name__" }}{{ $query = printf "%s%s=%q," $query $name $text }}{{ end }}{{ end }}
            {{- with query (print $query "}") }}{{ first . | value | printf "%.4g" }}{{ else }}unknown{{ end }}
          expected: &expected >-
            {{ $query := "job:streamer_incident_expected{" }}
            {{- range $name, $text := $labels }}{{ if ne $name "__name__" }}{{ $query = printf "%s%s=%q," $query $name $text }}{{ end }}{{ end }}
            {{- with query (print $query "}") }}{{ first . | value | printf "%.4g" }}{{ else }}unknown{{ end }}
          deploy: &deploy >-
            {{ $query := "job:streamer_incident_deploy{" }}
            {{- range $name, $text := $labels }}{{ if ne $name "__name__" }}{{ $query = printf "%s%s=%q," $query $name $text }}{{ end }}{{ end }}
            {{- with query (print $query "}") }}version {{ first . | label "preceding_deploy" }}
            at {{ first . | value | humanizeTimestamp }}{{ else }}none known{{ end }}
          segment_url: &segment_url >-
            {{ query (printf `config:streamer_web_page{job=%q} or on () config:streamer_web_page{job=""}` $labels.job) | first | label "url" }}#
            {{- range $name, $text := $labels }}{{ if not (match "^(__name__|job|metric)$" $name) }}{{ $name }}={{ urlquery $text }}&{{ end }}{{ end -}}
            view.metric={{ urlquery $labels.metric }}
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamernoveltydrift'

      - alert: StreamerEmptyLists
        expr: job:streamer_page{metric="empty_share"}
        labels: {severity: critical}
        annotations:
          summary: >-
            Too many lists are empty for
            {{- range $name, $text := $labels }}{{ if not (match "^(__name__|job|metric)$" $name) }} {{ $name }}={{ $text }}{{ end }}{{ end }}
          value: *value
          expected: *expected
          deploy: *deploy
          segment_url: *segment_url
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streameremptylists'

      - alert: StreamerShortLists
        expr: job:streamer_page_direction{metric="list_length"} < 0
        labels: {severity: critical}
        annotations:
          summary: >-
            Lists are too short or empty for
            {{- range $name, $text := $labels }}{{ if not (match "^(__name__|job|metric)$" $name) }} {{ $name }}={{ $text }}{{ end }}{{ end }}
          value: *value
          expected: *expected
          deploy: *deploy
          segment_url: *segment_url
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamershortlists'

      - alert: StreamerNoLists
        expr: job:streamer_page{metric="traffic"}
        labels: {severity: critical}
        annotations:
          summary: >-
            There are no lists, although traffic is expected, for
            {{- range $name, $text := $labels }}{{ if not (match "^(__name__|job|metric)$" $name) }} {{ $name }}={{ $text }}{{ end }}{{ end }}
          value: *value
          expected: *expected
          deploy: *deploy
          segment_url: *segment_url
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamernolists'

      # Any other critical incident, as from `drift_page_metrics` or `drift_ceiling`.
      - alert: StreamerCriticalDrift
        expr: |
          job:streamer_page_direction{metric!~"novelty|personalization|empty_share|list_length|traffic"}
          or job:streamer_page_direction{metric="list_length"} > 0
        labels: {severity: critical}
        annotations:
          summary: *drift
          value: *value
          expected: *expected
          deploy: *deploy
          segment_url: *segment_url
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamercriticaldrift'

      # A warning is pending for 5 minutes, since it may escalate. It is suppressed while a critical alert explains it.
      - alert: StreamerMetricDrift
        expr: |
          job:streamer_incident
          unless ignoring (metric) last_over_time(job:streamer_page[30m])
          unless (job:streamer_incident{model="*"} and ignoring (model, metric) last_over_time(job:streamer_page[30m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: *drift
          value: *value
          expected: *expected
          deploy: *deploy
          segment_url: *segment_url
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamermetricdrift'

      - alert: StreamerPopulationShift
        expr: job:streamer_population_drift != 0
        labels: {severity: info}
        annotations:
          summary: The number of users has {{ if lt $value 0.0 }}fallen{{ else }}jumped{{ end }}, which shifts every model's novelty
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamerpopulationshift'

  - name: streamer-input
    rules:
      - record: job:streamer_lists:rate10m
        expr: max without (instance, pod) (rate(streamer_lists_total[10m]))

      - record: job_stream:streamer_applied:rate10m
        expr: |
          label_replace(max by (job) (rate(streamer_interactions_total[10m])), "stream", "interactions", "", "")
          or label_replace(sum by (job) (job:streamer_lists:rate10m), "stream", "recommendations", "", "")

      - record: job_stream:streamer_rejected:rate10m
        expr: max by (job, stream) (sum without (reason) (rate(streamer_rejected_total[10m])))

      - record: job_stream:streamer_late:rate10m
        expr: max by (job, stream) (rate(streamer_late_total[10m]))

      - record: job_outcome:streamer_feedback:ratio_rate1h
        expr: |
          max by (job, outcome) (
            rate(streamer_feedback_outcomes_total[1h])
            / ignoring (outcome) group_left () (rate(streamer_feedback_total[1h]) > 0)
          )

      - alert: StreamerStreamSilent
        expr: |
          min by (job, stream) (streamer_stream_silence_seconds) > 900
            > max by (job, stream) (streamer_stream_patience_seconds)
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: No {{ $labels.stream }} have arrived for {{ $value | humanizeDuration }}
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamerstreamsilent'

      - alert: StreamerNoData
        expr: count by (job) (streamer_healthy) unless sum by (job) (increase(streamer_lists_total[1h])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No list is being scored
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamernodata'

      # `x * 0` is the default if no event was ever applied, as when every list is rejected.
      - alert: StreamerRejects
        expr: |
          job_stream:streamer_rejected:rate10m
            > 0.01 * (job_stream:streamer_applied:rate10m or job_stream:streamer_rejected:rate10m * 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of {{ $labels.stream }} are rejected
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamerrejects'

      - alert: StreamerLateEvents
        expr: |
          job_stream:streamer_late:rate10m
            > 0.01 * (job_stream:streamer_applied:rate10m or job_stream:streamer_late:rate10m * 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of {{ $labels.stream }} arrive behind the watermark
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamerlateevents'

      - alert: StreamerListsDropped
        expr: |
          max by (job) (rate(streamer_dropped_lists_total[10m])) > 0.01 * (
            max by (job) (job_stream:streamer_applied:rate10m{stream="recommendations"})
            or max by (job) (streamer_dropped_lists_total) * 0
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of recommendations arrive over an hour late, and are not scored
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamerlistsdropped'

      # `increase` misses a gap that was counted before the first scrape, so the second operand detects that.
      - alert: StreamerInputGap
        expr: |
          max by (job, stream) (increase(streamer_input_gaps_total[1h])) > 0
          or (
            max by (job, stream) (streamer_input_gaps_total) > 0
            unless max by (job, stream) (max_over_time(streamer_input_gaps_total[1d] offset 1h)) > 0
          )
        labels: {severity: warning}
        annotations:
          summary: Some {{ $labels.stream }} were deleted from Kafka before they were read
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamerinputgap'

      - alert: StreamerIdMismatch
        expr: max by (job, kind) (streamer_id_mismatch) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Almost none of the {{ $labels.kind }} in lists occur in the interactions
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streameridmismatch'

      # Feedback with a timestamp before its list's still credits that list.
      - alert: StreamerFeedbackLost
        expr: |
          sum by (job) (job_outcome:streamer_feedback:ratio_rate1h{outcome=~"found|before_list"}) < 0.5
          and max by (job) (increase(streamer_feedback_total[1h])) >= 100
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Only {{ $value | humanizePercentage }} of feedback matches a list
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamerfeedbacklost'

  - name: streamer-worker
    rules:
      - alert: StreamerDown
        expr: up{job=~".*streamer.*"} == 0 or absent(up{job=~".*streamer.*"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ with $labels.instance }}The worker at {{ . }} cannot be scraped{{ else }}Prometheus has no streamer target{{ end }}'
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamerdown'

      - alert: StreamerUnhealthy
        expr: streamer_healthy == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The worker at {{ $labels.instance }} makes no progress
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamerunhealthy'

      # A stream that arrives in batches may hold the watermark back for as long as its idle timeout.
      - alert: StreamerLagging
        expr: |
          max by (job, instance) (streamer_clock_delay_seconds)
            > 600 + max by (job, instance) (streamer_stream_patience_seconds)
          or max by (job, instance) (streamer_catching_up) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The worker at {{ $labels.instance }} is lagging, so its metric values are stale
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamerlagging'

      - alert: StreamerBufferFull
        expr: increase(streamer_forced_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The reorder buffer of the worker at {{ $labels.instance }} is full, so events are applied early
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamerbufferfull'

      - alert: StreamerSnapshotFailing
        expr: |
          max by (job, instance) (streamer_snapshot_failing) == 1
          or max by (job, instance) (streamer_snapshot_age_seconds) > 7200
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The worker at {{ $labels.instance }} is failing to write snapshots
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamersnapshotfailing'

      - alert: StreamerMemorySampling
        expr: streamer_memory_sampling == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The worker at {{ $labels.instance }} samples item pairs to stay within its memory limit
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamermemorysampling'

      - alert: StreamerMetricWithheld
        expr: max by (job, instance, metric) (streamer_metric_withheld) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The worker at {{ $labels.instance }} has too little memory to measure {{ $labels.metric }}
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamermetricwithheld'

      - alert: StreamerMetricFailing
        expr: max by (job, metric) (increase(streamer_metric_errors_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The custom metric {{ $labels.metric }} raises exceptions
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamermetricfailing'

      - alert: StreamerMemoryExhausted
        expr: streamer_memory_bytes > streamer_memory_limit_bytes
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The worker at {{ $labels.instance }} is over its memory limit
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamermemoryexhausted'

      - alert: StreamerPartitionsMissing
        expr: max by (job) (streamer_fleet_partitions_missing) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The fleet is waiting for {{ $value }} of its shards
          runbook: '{{ query "config:streamer_runbook" | first | label "url" }}#streamerpartitionsmissing'
