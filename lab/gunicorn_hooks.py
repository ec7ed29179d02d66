"""Read by gunicorn as its configuration."""

import os
import sys
from typing import Any


def on_starting(server: Any) -> None:
    if os.environ.get('OS_NOVA_DISABLE_EVENTLET_PATCHING') == 'true':
        _import_nova_api()


def post_fork(server: Any, worker: Any) -> None:
    # OpenStack's WSGI modules would parse gunicorn's arguments as their own.
    # The main process needs them to reload.
    del sys.argv[1:]


def _import_nova_api() -> None:
    """Import, once for all workers, what each would before it is configured.

    Each worker still reads the configuration and builds the API by itself.
    """
    from nova import monkey_patch

    monkey_patch.patch(backend='threading')
    import nova.api.openstack.wsgi_app  # noqa: F401
