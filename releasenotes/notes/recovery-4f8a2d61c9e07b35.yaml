---
features:
  - |
    Schedulers finish or end the boots, deletes and moves that a dead service
    or a lost message has interrupted, within five minutes. See
    ``docs/recovery.md``, and the options ``recover_operations`` and
    ``recovery_wait``.
  - |
    ``audit`` and its gauge report a provably stuck operation within five
    minutes, and ``audit`` says how many findings the grace period hides.
upgrade:
  - |
    Recovery is on by default, and acts once a cell's conductors run this
    release. It also ends operations that were stuck before the upgrade, and
    completes their deletes. The database schema is unchanged.
  - |
    ``repair --give-up`` needs the message broker and protected conductors,
    and refuses where the guest could be harmed.
fixes:
  - |
    After ``repair --give-up``, a late message or a slow conductor could start
    a guest with no allocation, leave two guests on one disk, keep a volume
    reserved or make the server impossible to delete.
  - |
    A host that is in two availability zones can be taken out of one while it
    has servers.
  - |
    A cross-cell resize that follows a reverted one is no longer reported as
    stuck.
