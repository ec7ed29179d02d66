# Prometheus rules for nova-saferaces. docs/runbook.md says what to do.
groups:
  - name: nova-saferaces
    rules:
      - alert: SaferacesRequestsFailing
        expr: |
          sum by (reason) (increase(saferaces_requests_total{
            outcome="failed", reason!="request_over"}[10m])) > 2
        labels: {severity: page}
        annotations:
          summary: 'Scheduling requests fail: {{ $labels.reason }}'
      - alert: SaferacesManyRefusals
        expr: |
          sum(increase(saferaces_requests_total{outcome="refused"}[30m])) > 5
          and
          sum(rate(saferaces_requests_total{outcome="refused"}[30m]))
            / sum(rate(saferaces_requests_total[30m])) > 0.25
        for: 10m
        labels: {severity: page}
        annotations:
          summary: Over a quarter of the requests find no host
      - alert: SaferacesServiceNotProtected
        expr: max by (kind) (saferaces_services{state="unprotected"}) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: 'A Nova {{ $labels.kind }} service runs without the plugin'
      - alert: SaferacesInShadow
        expr: max by (kind) (saferaces_services{state="shadow"}) > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: 'A Nova {{ $labels.kind }} service is in shadow mode'
      - alert: SaferacesSilent
        expr: absent(saferaces_services)
        for: 10m
        labels: {severity: page}
        annotations:
          summary: No scheduler reports the state of the services
      - alert: SaferacesOperationStuck
        expr: max by (operation) (saferaces_stuck_operations) > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: 'A {{ $labels.operation }} is stuck and needs a person'
      - alert: SaferacesManyRecoveries
        expr: sum(increase(saferaces_recoveries_total[1h])) > 10
        labels: {severity: ticket}
        annotations:
          summary: Recovery has ended or mended over ten operations in an hour
      - alert: SaferacesAuditFindings
        expr: |
          max by (kind) (saferaces_audit_findings{kind!~"stuck-.*"}) > 0
        for: 2h
        labels: {severity: ticket}
        annotations:
          summary: 'The audit finds {{ $labels.kind }}'
      - alert: SaferacesAuditOverdue
        expr: |
          time() - max(saferaces_last_audit_timestamp_seconds) > 4 * 3600
          or (max(saferaces_services)
              unless max(saferaces_last_audit_timestamp_seconds))
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: No audit has ended for hours
      - alert: SaferacesOffTheFastPath
        expr: |
          sum(rate(saferaces_request_paths_total{path="index"}[1h]))
            / sum(rate(saferaces_request_paths_total{path!="nova"}[1h])) < 0.2
          and
          sum(increase(saferaces_request_paths_total{path="index"}[1d])) > 100
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: Most requests ask placement's full query
