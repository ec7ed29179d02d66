---
features:
  - |
    The scheduler is faster, above all for bursts, for requests of many servers
    and for flavors and images that it has not seen lately.
  - |
    ``nova-saferaces status --preflight`` warns of a source that a later
    ``config_source`` leaves out.
  - |
    The package runs on Python 3.8, which Nova 28 to 30 support.
upgrade:
  - |
    Installing the package no longer makes pip replace a Nova older than 28.
    Its services, and the commands that read ``nova.conf``, refuse such a Nova
    instead.
fixes:
  - |
    A request no longer waits for ever on a placement that keeps reporting a
    consumer generation conflict. It ends in NoValidHost.
  - |
    On Nova 28 to 32, ``nova-saferaces probe`` no longer times out on servers
    that failed to schedule.
  - |
    On Nova 28 to 31, one hung cell no longer makes ``audit`` and ``repair``
    count the other cells as down.
  - |
    ``audit`` reports an archived server's allocation on a host that Nova has
    archived too, and no longer scans the archives for members of server groups.
  - |
    ``repair`` no longer tries to write the flavor of a server with encrypted
    memory, whose provider only a scheduler can choose.
  - |
    ``--sort-column`` works on columns of numbers that have gaps, and
    ``nova-saferaces`` with options but no command prints its help.
