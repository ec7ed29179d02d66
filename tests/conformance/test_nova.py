"""Nova's own functional tests, unmodified, with the plugin on."""

import functools
import importlib.util
import logging
import os
import pathlib
import pkgutil
import unittest

from nova import context
from nova import objects
from nova import service
from nova import test
from nova.api.openstack.compute import aggregates
from nova.api.openstack.compute import servers
from nova.tests import functional
from nova.tests.functional import regressions
from nova.tests.functional.api_sample_tests import api_sample_base
from oslo_utils import uuidutils
import testscenarios

from nova_saferaces import fixture

PACKAGE = 'nova.tests.functional'
MODULES = [
    'test_aggregates',
    'test_availability_zones',
    'test_cross_cell_migrate',
    'test_scheduler',
    'test_server_group',
    'test_servers',
    'test_servers_resource_request',
    'libvirt.test_numa_servers',
    'libvirt.test_pci_in_placement',
    'libvirt.test_pci_sriov_servers',
    *(
        f'regressions.{module.name}'
        for module in pkgutil.iter_modules(regressions.__path__)
    ),
]
EXCEPTIONS = pathlib.Path(__file__).with_name('exceptions.txt')


def load_tests(loader, found, pattern):
    names = [f'{PACKAGE}.{module}' for module in MODULES]
    if os.environ.get('CONFORMANCE') == 'whole':
        every = pkgutil.walk_packages(functional.__path__, f'{PACKAGE}.')
        names = [m.name for m in every if '.test_' in m.name and not m.ispkg]
    suite = loader.loadTestsFromNames(names)
    tests = list(testscenarios.generate_scenarios(suite))
    if not os.environ.get('STOCK'):
        _protect_every_test()
        _map_the_samples_hosts()
        tests = _without_exceptions(tests, names)
    return unittest.TestSuite(tests)


def _without_exceptions(tests, modules):
    """Not skipped, which would leave the options that they set early."""
    excepted = {
        f'{PACKAGE}.{line}'
        for line in EXCEPTIONS.read_text().splitlines()
        if line and not line.startswith('#')
    }
    found = {each.id() for each in tests}
    if unknown := {
        e for e in excepted - found if not _is_left_out(e, modules)
    }:
        raise LookupError(f'{EXCEPTIONS} names no such tests: {unknown}')
    return [each for each in tests if each.id() not in excepted]


def _is_left_out(test_id, modules):
    """Whether its module exists, and this run does not load it."""
    module = test_id.rsplit('.', 2)[0]
    return module not in modules and importlib.util.find_spec(module)


def _protect_every_test():
    stock_set_up = test.TestCase.setUp

    def set_up(self):
        stock_set_up(self)
        # Debug logging would turn the ranking shortcuts off.
        for logger in map(logging.getLogger, ('nova.filters', 'nova.weights')):
            logger.setLevel(logging.INFO)
        self.useFixture(fixture.SafeRacesFixture())
        _require_ours(self, service.Service, _control_manager)
        _require_ours(self, aggregates.AggregateController, lambda c: c.api)
        _require_ours(self, servers.ServersController, lambda c: c.compute_api)

    test.TestCase.setUp = set_up


def _map_the_samples_hosts():
    """Nova mocks their look-up of a mapping, and we read the table."""
    base = api_sample_base.ApiSampleTestBaseV21

    def start_service(self, name, *args, **kwargs):
        started = super(base, self).start_service(name, *args, **kwargs)
        if name == 'compute' and not self.USES_DB:
            admin = context.get_admin_context()
            cell = objects.CellMapping(
                admin,
                uuid=uuidutils.generate_uuid(),
                transport_url='fake:/',
                database_connection='sqlite://',
            )
            cell.create()
            objects.HostMapping(
                admin, host=started.host, cell_mapping=cell
            ).create()
        return started

    base.start_service = start_service


def _control_manager(built):
    is_control = built.binary in ('nova-conductor', 'nova-scheduler')
    return built.manager if is_control else None


def _require_ours(case, owner, part_of):
    """Fail the test if it builds an `owner` around a stock part."""
    stock_init = owner.__init__

    @functools.wraps(stock_init)
    def init(self, *args, **kwargs):
        stock_init(self, *args, **kwargs)
        part = part_of(self)
        if part is not None:
            case.assertTrue(
                type(part).__module__.startswith('nova_saferaces.'),
                f'{type(part)} is not protected',
            )

    case.addCleanup(setattr, owner, '__init__', stock_init)
    owner.__init__ = init
