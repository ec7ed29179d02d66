---
features:
  - |
    Quota holds for overlapping resizes, reverts, restores and unshelves, and for
    server groups, their members and key pairs. Where no limit applies, the API
    takes no lease.
  - |
    Conductors and schedulers wait out a database that is unreachable or read-only
    for ``[saferaces] database_wait`` seconds, and retry a clean-up that failed.
  - |
    ``[saferaces] lease_waiters`` bounds the threads that wait for a stalled holder.
    No request is refused for want of its server group's lease.
  - |
    A request for many servers claims in batches, so it stays fast on a busy cloud.
upgrade:
  - |
    Every ``[placement]`` option applies to the plugin's calls. If ``timeout`` is
    set there, it replaces ``[saferaces] placement_timeout``.
  - |
    A service refuses to start if it may not write to the plugin's tables, or if
    one lacks a column. It recreates a lost table or index, and warns of misspelt
    settings.
  - |
    New members of affinity and anti-affinity groups get the system metadata key
    ``saferaces_server_group``, which the API does not show. Upgrade the top-level
    conductors before those of the cells, which read it.
  - |
    Until every scheduler and conductor is upgraded, an affinity group can be split
    if a request that went on without the group's lease meets one of release 0.2.
    The compute host's own check still applies.
  - |
    ``release_claims = false`` no longer turns off the guards against a repeated
    build and an evacuation left ``accepted``.
fixes:
  - |
    Requests that stock Nova places are no longer refused or misplaced because of
    a soft-deleted group member, a dead migration, a pinned server or a queued
    move in flight, or servers of no group on a cell conductor's alternates.
  - |
    Boots no longer get 403 or 500 because of a deleted server's build request, a
    flavor that overrides its resources, or a newer API's request in flight.
  - |
    A move that fails in the conductor, or whose server is deleted meanwhile,
    leaves no allocation behind.
  - |
    A refused aggregate call leaves the nodes of a bare-metal host as they were in
    placement.
  - |
    The API and the conductor see a new cell without a restart.
  - |
    A slow filter holds up no other request, a refusal costs about what it does in
    Nova, the image weigher loads no servers, and a stopping scheduler takes no new
    work.
  - |
    ``repair --undo`` exits 2 on a journal that is cut short, and skips blank lines.
