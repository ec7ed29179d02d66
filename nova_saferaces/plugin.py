"""The way into Nova: an oslo.config driver that repoints Nova's classes.

It runs while nova.conf is parsed, in every program that reads the file. So
it imports nothing of Nova's at module level and judges nothing: the checks
run in `startup`, when a service that we protect is built.
"""

from __future__ import annotations

import sys

from oslo_config import cfg
from oslo_config import sources

from nova_saferaces.compat import patches
from nova_saferaces.compat import releases
from nova_saferaces.conf import NAME


class ConfigDriver(sources.ConfigurationSourceDriver):
    def __init__(self) -> None:
        # oslo.config builds every driver as soon as any source is listed,
        # but only logs a source whose driver name it does not know. This is
        # the one chance to stop such a service from starting unprotected.
        if _is_nova(cfg.CONF) and NAME in cfg.CONF.config_source:
            _install_or_exit()

    def list_options_for_discovery(self) -> list[cfg.Opt]:
        return []

    def open_source_from_opt_group(
        self, conf: cfg.ConfigOpts, group_name: str
    ) -> None:
        """Returns no source object, which would make CONF unpicklable."""
        if _is_nova(conf):
            _install_or_exit()


def install() -> None:
    """Have Nova call `startup` for any service that this program builds."""
    if 'nova.service' in sys.modules:
        patches.hook('conductor')
        patches.hook('scheduler')
        # `conf.prog` does not tell the API; the module that starts it does.
        is_wsgi = 'nova.api.openstack.wsgi_app' in sys.modules
        if is_wsgi or releases.is_standalone_api():
            patches.hook('api')


def _install_or_exit() -> None:
    try:
        install()
    except Exception as error:
        # oslo.config would swallow the exception and carry on.
        sys.exit(f'nova-saferaces: cannot load into this Nova: {error!r}')


def _is_nova(conf: cfg.ConfigOpts) -> bool:
    # Nova 34 first parses its files with a private ConfigOpts.
    return conf is cfg.CONF and getattr(conf, 'project', None) == 'nova'
