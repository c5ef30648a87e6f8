groups:
  - name: ctrserve
    rules:
      - alert: NoReplicaUp
        expr: absent(up{job="ctrserve"} == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No replica answers.

      - alert: ReplicaDown
        expr: up{job="ctrserve"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: RequestsNotServed
        expr: |
          sum(rate(ctrserve_requests_total{code=~"429|499|5.."}[5m]))
            / sum(rate(ctrserve_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 1% of requests are shed, late or abandoned. Add replicas or workers.

      - alert: BadRequests
        expr: |
          sum(rate(ctrserve_requests_total{code=~"4..", code!~"429|499"}[5m]))
            / sum(rate(ctrserve_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Over 5% of requests are refused for what callers sent.

      - alert: SlowScoring
        expr: |
          histogram_quantile(0.99,
            sum by (model, le) (rate(ctrserve_request_duration_seconds_bucket[5m]))) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The p99 latency of {{ $labels.model }} is over 50 ms."

      - alert: VersionNotLoading
        expr: increase(ctrserve_load_failures_total[15m]) > 0 or ctrserve_store_errors > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} could not use a bundle or route. Its log says why."

      - alert: StoreStale
        expr: max_over_time(ctrserve_store_staleness_seconds[2m]) > 60
        for: 3m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot read its store, so no rollback reaches it."

      - alert: CanaryRejectsRequests
        expr: sum by (model, version) (rate(ctrserve_canary_fallbacks_total[5m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The canary of {{ $labels.model }} rejects requests that the live version accepts."

      - alert: WorkerReplaced
        expr: increase(ctrserve_worker_starts_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A worker of {{ $labels.instance }} died or hung."

      # Values a row that the model cannot use. Many features always have some, so a rise is the sign.
      - record: ctrserve:unusable_values_per_row:rate5m
        expr: |
          sum by (model, feature) (
            rate(ctrserve_unknown_values_total[5m]) + rate(ctrserve_missing_values_total[5m]))
            / on (model) group_left () (sum by (model) (rate(ctrserve_rows_total[5m])) > 0)

      - alert: FeatureChanged
        expr: |
          ctrserve:unusable_values_per_row:rate5m
            - avg_over_time(ctrserve:unusable_values_per_row:rate5m[1d] offset 30m) > 0.2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.feature }} of {{ $labels.model }} is far more often unknown or missing."

      # A shadow version's scores reach no caller.
      - record: ctrserve:mean_score:rate5m
        expr: |
          sum by (model) (rate(ctrserve_score_sum[5m])
            unless on (model, version) ctrserve_version_info{role="shadow"})
            / (sum by (model) (rate(ctrserve_score_count[5m])
            unless on (model, version) ctrserve_version_info{role="shadow"}) > 0)

      - alert: ScoresShifted
        expr: |
          abs(ctrserve:mean_score:rate5m
            / avg_over_time(ctrserve:mean_score:rate5m[1d] offset 30m) - 1) > 0.3
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The mean score of {{ $labels.model }} has moved by over 30%."
