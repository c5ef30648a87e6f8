# promtool test rules deploy/prometheus/alerts.test.yml
# Each series is healthy for an hour and then goes wrong, so each alert is seen both quiet and firing.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="ctrserve", instance="a"}', values: 1x30 0 1x28 0x30 }
      - { series: 'up{job="ctrserve", instance="b"}', values: 1x85 0x5 }
      - { series: 'ctrserve_requests_total{code="200"}', values: 0+1000x90 }
      - { series: 'ctrserve_requests_total{code="429"}', values: 0+5x60 320+20x29 }
      - { series: 'ctrserve_requests_total{code="422"}', values: 0+30x60 1900+100x29 }
      - series: 'ctrserve_request_duration_seconds_bucket{model="ads", le="0.01"}'
        values: 0+1000x60 60900+900x29
      - series: 'ctrserve_request_duration_seconds_bucket{model="ads", le="0.1"}'
        values: 0+1000x90
      - series: 'ctrserve_request_duration_seconds_bucket{model="ads", le="+Inf"}'
        values: 0+1000x90
      - { series: 'ctrserve_load_failures_total{instance="a"}', values: 0x75 1x15 }
      - { series: 'ctrserve_store_staleness_seconds{instance="a"}', values: 0x60 60+60x29 }
      - { series: 'ctrserve_canary_fallbacks_total{model="ads"}', values: 0x60 50+50x29 }
      - { series: 'ctrserve_worker_starts_total{instance="a"}', values: 2x75 3x15 }
      - { series: 'ctrserve_rows_total{model="ads"}', values: 0+1000x90 }
      - series: 'ctrserve_unknown_values_total{model="ads", feature="user"}'
        values: 0+600x90
      - { series: 'ctrserve_missing_values_total{model="ads", feature="user"}', values: 0x90 }
      - series: 'ctrserve_unknown_values_total{model="ads", feature="slot"}'
        values: 0x60 900+900x29
      - { series: 'ctrserve_missing_values_total{model="ads", feature="slot"}', values: 0x90 }
      - { series: 'ctrserve_score_count{model="ads", version="1"}', values: 0+1000x90 }
      - { series: 'ctrserve_score_sum{model="ads", version="1"}', values: 0+100x60 6050+50x29 }
      - { series: 'ctrserve_score_count{model="ads", version="2"}', values: 0x35 1000+1000x54 }
      - { series: 'ctrserve_score_sum{model="ads", version="2"}', values: 0x35 900+900x54 }
      - { series: 'ctrserve_version_info{model="ads", version="2", role="shadow"}', values: 1x90 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 59m, exp_samples: [] }
      - expr: count by (alertname, instance, model, feature) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples:
          - { value: 1, labels: '{alertname="ReplicaDown", instance="a"}' }
          - { value: 1, labels: '{alertname="RequestsNotServed"}' }
          - { value: 1, labels: '{alertname="BadRequests"}' }
          - { value: 1, labels: '{alertname="SlowScoring", model="ads"}' }
          - { value: 1, labels: '{alertname="VersionNotLoading", instance="a"}' }
          - { value: 1, labels: '{alertname="StoreStale", instance="a"}' }
          - { value: 1, labels: '{alertname="CanaryRejectsRequests", model="ads"}' }
          - { value: 1, labels: '{alertname="WorkerReplaced", instance="a"}' }
          - { value: 1, labels: '{alertname="FeatureChanged", model="ads", feature="slot"}' }
          - { value: 1, labels: '{alertname="ScoresShifted", model="ads"}' }
    alert_rule_test:
      - { alertname: ReplicaDown, eval_time: 31m, exp_alerts: [] } # a restart
      - alertname: NoReplicaUp
        eval_time: 89m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No replica answers. }
