---
fixes:
  - |
    On Nova 32, ``patches``, ``status --preflight`` and ``upgrade check``
    failed with ``BackendAlreadySelected``.
  - |
    A build that failed on a host that had been given no alternates showed the
    fault ``TypeError`` in place of its cause.
  - |
    On Galera with Nova 28 to 31, the metadata workers of ``nova-api`` no
    longer wait for a node that lags.
  - |
    A certification conflict on Percona XtraDB Cluster is retried.
  - |
    If the reply to a commit in the API database was lost, recovery and
    ``repair`` took their own change for someone else's, and ``repair`` could
    not undo it.
