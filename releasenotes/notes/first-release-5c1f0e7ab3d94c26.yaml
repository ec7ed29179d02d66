---
prelude: >
  nova-saferaces protects unmodified Nova's API, conductor and scheduler from
  races and crashes. Install it beside Nova and set ``[DEFAULT] config_source``
  and ``[saferaces] driver`` to ``saferaces``.
features:
  - |
    Aggregate changes are made one at a time across all controllers, and every
    scheduler sees them whether or not their fanout arrives.
  - |
    Claims are idempotent and all or nothing. The conductor sends a timed-out
    request again, and frees what a failed build or move had claimed.
  - |
    Server group policies, weighers and quota count the requests in flight.
  - |
    The scheduler caches hosts and recent allocation candidates. Set
    ``[saferaces] candidate_reuse = 0`` to have placement asked every time.
  - |
    The ``nova-saferaces`` command has ``status``, ``probe``, ``audit``,
    ``repair``, ``explain``, ``db sync`` and ``demo``.
  - |
    Metrics for Prometheus can be turned on.
upgrade:
  - |
    Keep the two settings out of files that are read where the package is not
    installed, such as on compute hosts. Nova would not start there.
  - |
    One scheduler audits the cloud every hour, and only reports. Set
    ``[saferaces] periodic_audit = off`` to stop that.
  - |
    The first protected service to start creates four ``saferaces_*`` tables in
    Nova's API database. If Nova's database user may not, run
    ``nova-saferaces db sync`` first.
  - |
    Aggregate changes and boots can answer 503 when they time out waiting for
    other requests. Such a request is safe to send again.
