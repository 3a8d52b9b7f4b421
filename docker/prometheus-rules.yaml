# Alert rules for Prometheus. They expect the roles to be scraped under jobs whose names begin with "calibrant".
groups:
  - name: calibrant
    rules:
      - alert: CalibrantRoleDown
        expr: up{job=~"calibrant.*"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: CalibrantRoleNotReady
        expr: '{__name__=~"calibrant_(scorer|sink|monitor)_ready"} == 0'
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot do its job. Its /readyz and its log say why."
      - alert: CalibrantHangingTransaction
        expr: '{__name__=~"calibrant_(scorer|sink|monitor)_hanging_transactions"} > 0'
        labels: { severity: critical }
        annotations:
          summary: "A transaction holds up {{ $labels.instance }}. Run calibrant doctor --config CONFIG."
      - alert: CalibrantGap
        # A role finds most gaps as it starts, before it is first scraped, so increase() would miss them.
        expr: >-
          {__name__=~"calibrant_(scorer|sink|monitor)_gaps_total"} > 0
          unless {__name__=~"calibrant_(scorer|sink|monitor)_gaps_total"}
          == {__name__=~"calibrant_(scorer|sink|monitor)_gaps_total"} offset 1h
        labels: { severity: critical }
        annotations:
          summary: "Kafka has lost records that {{ $labels.instance }} needed. Its log names their offsets."
      - alert: CalibrantScorerStalled
        expr: >-
          max(calibrant_monitor_backlog_records{role="scorer"} or calibrant_scorer_lag_records) > 0
          unless sum(increase(calibrant_scorer_records_total[5m])) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Reports are waiting, and none is being scored.
      - alert: CalibrantFallingBehind
        expr: >-
          (min_over_time(calibrant_scorer_lag_records[15m]) > 100000)
          or (min_over_time(calibrant_sink_lag_records[15m]) > 1000000)
          or (min_over_time(calibrant_monitor_lag_records[15m]) > 100000)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has been far behind for 15 minutes."
      - alert: CalibrantDrift
        expr: calibrant_monitor_open_alerts{kind!="gap"} > 0
        labels: { severity: warning }
        annotations:
          summary: "An alert of kind {{ $labels.kind }} is open. The dashboard says what to do."
      - alert: CalibrantLargeError
        expr: calibrant_monitor_open_errors > 0
        labels: { severity: critical }
        annotations:
          summary: An open alert has the severity error. The dashboard says what to do.
      - alert: CalibrantAlertsUndelivered
        expr: increase(calibrant_monitor_alert_failures_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The monitor has failed to deliver an alert to its {{ $labels.target }}."
      - alert: CalibrantSwapRefused
        expr: increase(calibrant_scorer_swaps_total{outcome="refused"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused a new bundle or policy, and still serves the old one."
