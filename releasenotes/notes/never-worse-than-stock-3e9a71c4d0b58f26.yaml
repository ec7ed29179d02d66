---
features:
  - |
    Quota holds for overlapping resizes, reverts, restores and unshelves, and for
    server groups, their members and key pairs. Where no limit applies, the API
    takes no lock.
  - |
    Conductors and schedulers wait out a database that is unreachable or read-only
    for ``[saferaces] database_wait`` seconds, and retry a clean-up that failed.
  - |
    ``[saferaces] lease_waiters`` limits how many threads wait for a lease (a lock in
    the API database) whose holder has stalled. A request that cannot get its server
    group's lease goes on without it.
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
    ``saferaces_server_group``, which the API does not show. Upgrade the
    super-conductors before those of the cells, which read it.
  - |
    While some schedulers or conductors still run release 0.2, overlapping requests
    can split an affinity group.
    The compute host's own check still applies.
  - |
    ``release_claims = false`` no longer turns off the guards against a repeated
    build and an evacuation left ``accepted``.
fixes:
  - |
    Requests that stock Nova places are no longer refused or misplaced. The causes
    were a soft-deleted group member, a migration left open, the claim of a pinned
    server or of a queued move, and unrelated servers on an alternate host.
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
    The API and the conductor see a new cell without a restart. An API that still
    runs release 0.2 must restart before it lists or counts that cell's servers.
  - |
    A slow filter no longer holds up other requests, and NoValidHost takes about as
    long as in stock Nova.
  - |
    ``ImagePropertiesWeigher`` no longer loads every host's servers.
  - |
    A scheduler that is stopping takes no new requests.
  - |
    ``repair --undo`` exits 2 on a journal that is cut short, and skips blank lines.
