---
features:
  - |
    ``nova-saferaces patches`` lists all that the plugin replaces, wraps or
    relies on in Nova, with the reason and the switch for each, and says
    whether the installed code is as Nova released it. It needs no database.
  - |
    If code that the plugin wraps, overrides or bypasses was edited or
    monkey-patched, the service names it in a warning and starts.
    ``nova-saferaces status`` shows the same warning in a ``patches`` row.
  - |
    Set ``[saferaces] tune_memory = false`` to have the scheduler leave
    Python's garbage collector and glibc's malloc as they are.
upgrade:
  - |
    With ``admit_quota`` or ``serialize_aggregates`` off, the API no longer
    wraps or replaces the parts of Nova that belong to that switch.
fixes:
  - |
    Debug logging no longer changes which code ranks hosts.
  - |
    The scheduler no longer skips calls to one of Nova's filters or weighers
    that a site or distribution has patched. If one is enabled, the log names
    it, and it runs for every host, as on stock Nova.
