"""The way into Nova: an oslo.config driver that repoints Nova's classes.

It runs while nova.conf is parsed, in every program that reads the file. So
it imports nothing of Nova's at module level and judges nothing: the checks
run in `services`, when a service that we protect is built.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any, Callable

from oslo_config import cfg
from oslo_config import sources

from nova_saferaces.compat import releases

NAME = 'saferaces'

_MANAGERS = {
    'nova-conductor': 'nova_saferaces.startup.conductor_manager',
    'nova-scheduler': 'nova_saferaces.startup.scheduler_manager',
}

Patch = Callable[[Any, str, Any], None]

#: Whether nova.conf lists our source but does not name our driver for it.
driver_is_wrong = False
#: What `install` was given, for the services that are built later.
current_patch: Patch = setattr


class ConfigDriver(sources.ConfigurationSourceDriver):
    def __init__(self) -> None:
        # oslo.config builds every driver as soon as any source is listed,
        # but only logs a source whose driver name it does not know. This is
        # the one chance to stop such a service from starting unprotected.
        global driver_is_wrong
        if _is_nova(cfg.CONF) and NAME in cfg.CONF.config_source:
            driver_is_wrong = True  # Until the source is opened.
            _install_or_exit()

    def list_options_for_discovery(self) -> list[cfg.Opt]:
        return []

    def open_source_from_opt_group(
        self, conf: cfg.ConfigOpts, group_name: str
    ) -> Any:
        global driver_is_wrong
        if _is_nova(conf):
            driver_is_wrong = False
            _install_or_exit()
        # A source object would make CONF unpicklable.
        return None


def install(patch: Patch = setattr) -> None:
    """Point Nova at our classes. `patch` lets a fixture undo it."""
    service = sys.modules.get('nova.service')
    if service is None:
        return
    patch(sys.modules[__name__], 'current_patch', patch)
    patch(
        service, 'SERVICE_MANAGERS', {**service.SERVICE_MANAGERS, **_MANAGERS}
    )
    if _is_api():
        importlib.import_module('nova_saferaces.startup').install_api(patch)


def _install_or_exit() -> None:
    try:
        install()
    except Exception as error:
        # oslo.config would swallow the exception and carry on.
        sys.exit(f'nova-saferaces: cannot load into this Nova: {error!r}')


def _is_api() -> bool:
    # `conf.prog` does not identify the API; the module that starts it does.
    is_wsgi = 'nova.api.openstack.wsgi_app' in sys.modules
    return is_wsgi or releases.is_standalone_api()


def _is_nova(conf: cfg.ConfigOpts) -> bool:
    # Nova 34 first parses its files with a private ConfigOpts.
    return conf is cfg.CONF and getattr(conf, 'project', None) == 'nova'
