"""Turns the plugin on in Nova's functional tests."""

from __future__ import annotations

import importlib

import fixtures
from oslo_config import cfg

from nova_saferaces import conf
from nova_saferaces import plugin
from nova_saferaces.compat import patches
from nova_saferaces.db import cleanups
from nova_saferaces.db import decisions


class SafeRacesFixture(fixtures.Fixture):
    """Protects the API, conductor and scheduler that are started after it.

    Use it after `nova.test.TestCase.setUp`. Set options as for any other
    group: `self.flags(lease_wait=1, group='saferaces')`.
    """

    def _setUp(self) -> None:
        importlib.import_module('nova.api.openstack.wsgi_app')
        conf.register(cfg.CONF)
        self.addCleanup(patches.uninstall)
        plugin.install()
        self.addCleanup(cleanups.forget)
        self.addCleanup(decisions.forget)
