rule_files: [../../docker/prometheus-rules.yaml]
tests:
  - name: a gap that was there at the first scrape fires, for an hour
    interval: 1m
    input_series:
      - { series: 'calibrant_sink_gaps_total{cause="deleted",instance="a"}', values: 4+0x120 }
      - { series: 'calibrant_scorer_gaps_total{cause="deleted",instance="b"}', values: 0+0x120 }
    promql_expr_test:
      - expr: count(ALERTS{alertname="CalibrantGap",instance="a"}) + count(ALERTS)
        eval_time: 1m
        exp_samples: [{ value: 2 }]
      - { expr: ALERTS, eval_time: 70m, exp_samples: [] }
  - name: a backlog fires only while nothing is scored
    interval: 1m
    input_series:
      - { series: 'calibrant_monitor_backlog_records{role="scorer"}', values: 1500+0x60 }
      - { series: 'calibrant_scorer_records_total{outcome="ok"}', values: 0+100x20 stale }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 20m, exp_samples: [] }
      - expr: count(ALERTS{alertname="CalibrantScorerStalled",alertstate="firing"})
        eval_time: 35m
        exp_samples: [{ value: 1 }]
