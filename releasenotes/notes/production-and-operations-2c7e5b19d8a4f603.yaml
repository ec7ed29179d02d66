---
features:
  - |
    ``[saferaces] mode = shadow`` leaves every request to Nova's own code, and
    counts what the plugin would have done. SIGHUP changes the mode.
  - |
    ``nova-saferaces explain`` also shows what was really decided, for a
    server or a request ID. ``capacity`` says how many more servers fit, and
    whether a host can be drained. ``upgrade check`` works as Nova's does.
  - |
    There are metrics for requests, unprotected services, stuck operations and
    the last audit. ``monitoring/`` has Prometheus rules and a Grafana
    dashboard. ``metrics_port_count`` lets containers share one ``nova.conf``.
upgrade:
  - |
    Schema 0002 adds the table ``saferaces_decisions``. A service that may not
    create it is still protected, and records nothing until ``db sync`` has
    run. Earlier releases run on the new schema.
  - |
    On Galera, protected services set ``wsrep_sync_wait`` on their own
    connections, so a read waits for a node that lags. ``causal_reads =
    false`` turns that off.
  - |
    ``audit`` prints a report unless it is given ``-f`` or ``-c``; ``-f table``
    gives the table. ``status`` has a last column, ``Times``.
fixes:
  - |
    A request that fails because of an outage or a timeout now says
    "Scheduling failed" and why, and not "No valid host was found".
  - |
    Recovery's fence could miss a compute host's event that was written on
    another Galera node at the same moment.
  - |
    The commands that ``audit`` suggests have all the options that they need.
    ``demo`` exits 2 and not 1 if a run gives no answer.
