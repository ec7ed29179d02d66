# For "promtool test rules". Each alert is quiet at first, and then fires.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: 'saferaces_requests_total{outcome="failed",reason="placement_down"}'
        values: 0+1x20
      - series: 'saferaces_requests_total{outcome="failed",reason="request_over"}'
        values: 0+1x20
      - series: 'saferaces_requests_total{outcome="failed",reason="conflicts"}'
        values: 7x20
    alert_rule_test:
      - {alertname: SaferacesRequestsFailing, eval_time: 1m}
      - alertname: SaferacesRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: page, reason: placement_down}
            exp_annotations:
              summary: "Scheduling requests fail: placement_down"
  - interval: 1m
    input_series:
      - series: 'saferaces_requests_total{outcome="refused"}'
        values: 0x30 0+2x30
      - series: 'saferaces_requests_total{outcome="placed"}'
        values: 0+2x60
    alert_rule_test:
      - {alertname: SaferacesManyRefusals, eval_time: 35m}
      - alertname: SaferacesManyRefusals
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: "Over a quarter of the requests find no host"
  - interval: 1m
    input_series:
      - series: 'saferaces_services{kind="api",state="unprotected"}'
        values: 1x20
      - series: 'saferaces_services{kind="conductor",state="unprotected"}'
        values: 1 1 0x18
    alert_rule_test:
      - {alertname: SaferacesServiceNotProtected, eval_time: 5m}
      - alertname: SaferacesServiceNotProtected
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: page, kind: api}
            exp_annotations:
              summary: "A Nova api service runs without the plugin"
  - interval: 1m
    input_series:
      - series: 'saferaces_services{kind="scheduler",state="shadow"}'
        values: 2x20
    alert_rule_test:
      - {alertname: SaferacesInShadow, eval_time: 5m}
      - alertname: SaferacesInShadow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: ticket, kind: scheduler}
            exp_annotations:
              summary: "A Nova scheduler service is in shadow mode"
  - interval: 1m
    input_series:
      - series: 'saferaces_services{kind="api",state="protected"}'
        values: 1x12 stale
    alert_rule_test:
      - {alertname: SaferacesSilent, eval_time: 15m}
      - alertname: SaferacesSilent
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations:
              summary: "No scheduler reports the state of the services"
  - interval: 1m
    input_series:
      - series: 'saferaces_stuck_operations{operation="resize"}'
        values: 1x20
      - series: 'saferaces_stuck_operations{operation="boot"}'
        values: 0x20
    alert_rule_test:
      - {alertname: SaferacesOperationStuck, eval_time: 2m}
      - alertname: SaferacesOperationStuck
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: page, operation: resize}
            exp_annotations:
              summary: "A resize is stuck and needs a person"
  - interval: 1m
    input_series:
      - series: 'saferaces_recoveries_total'
        values: 0+1x20
    alert_rule_test:
      - {alertname: SaferacesManyRecoveries, eval_time: 5m}
      - alertname: SaferacesManyRecoveries
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: "Recovery has ended or mended over ten operations in an hour"
  - interval: 1m
    input_series:
      - series: 'saferaces_audit_findings{kind="wrong-host"}'
        values: 1x140
      - series: 'saferaces_audit_findings{kind="stuck-operation"}'
        values: 1x140
    alert_rule_test:
      - {alertname: SaferacesAuditFindings, eval_time: 60m}
      - alertname: SaferacesAuditFindings
        eval_time: 130m
        exp_alerts:
          - exp_labels: {severity: ticket, kind: wrong-host}
            exp_annotations:
              summary: "The audit finds wrong-host"
  - interval: 1m
    input_series:
      - series: 'saferaces_last_audit_timestamp_seconds'
        values: 0x320
      - series: 'saferaces_services'
        values: 1x320
    alert_rule_test:
      - {alertname: SaferacesAuditOverdue, eval_time: 200m}
      - alertname: SaferacesAuditOverdue
        eval_time: 310m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: "No audit has ended for hours"
  - interval: 1m
    input_series:
      - series: 'saferaces_services'
        values: 1x80
    alert_rule_test:
      - {alertname: SaferacesAuditOverdue, eval_time: 30m}
      - alertname: SaferacesAuditOverdue
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: "No audit has ended for hours"
  - interval: 1m
    input_series:
      - series: 'saferaces_request_paths_total{path="index"}'
        values: 0+5x60 300x150
      - series: 'saferaces_request_paths_total{path="query"}'
        values: 0+1x210
    alert_rule_test:
      - {alertname: SaferacesOffTheFastPath, eval_time: 60m}
      - alertname: SaferacesOffTheFastPath
        eval_time: 200m
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations:
              summary: "Most requests ask placement's full query"
