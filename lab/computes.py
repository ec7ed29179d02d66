"""Start computes: import Nova once, then fork a process for each host.

The arguments are the lab's directory and the hosts.
"""

import gc
import importlib
import os
import pathlib
import sys

from nova.cmd import compute as nova_compute

from lab import nova_config
from lab import processes
from lab import services
from lab import virt
from lab.site import Site


def main() -> None:
    site = Site.load(pathlib.Path(sys.argv[1]))
    known = services.of(site.spec)
    # Nova looks for drivers under nova.virt only.
    sys.modules['nova.virt.lab'] = virt
    importlib.import_module('nova.compute.manager')
    # Keeps the collector off the pages that the hosts share.
    gc.freeze()
    for name in sys.argv[2:]:
        tree = processes.Tree(site.directory, name)
        recorded, has_recorded = os.pipe()
        if os.fork() == 0:
            _detach(tree)
            os.close(has_recorded)
            arguments = nova_config.arguments(site, known[name])
            sys.argv = ['nova-compute', *arguments]
            sys.exit(nova_compute.main())
        os.close(has_recorded)
        os.read(recorded, 1)
        os.close(recorded)


def _detach(tree: processes.Tree) -> None:
    with tree.log_path.open('ab') as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    # In this order, the process is always in a session that is on record.
    tree.record(os.getpid())
    os.setsid()
    if hubs := sys.modules.get('eventlet.hubs'):
        # Or the hosts would share one epoll descriptor.
        hubs.use_hub()
