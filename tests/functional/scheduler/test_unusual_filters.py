"""A site's filters that are unusual Python objects work as they do in Nova."""

import io
import logging
import threading

import fixtures
from nova import exception
from nova import objects
from nova.scheduler import filters

from nova_saferaces.scheduler import driver
from nova_saferaces.scheduler import host_manager
from nova_saferaces.scheduler import loading
from tests.functional import base
from tests.functional.scheduler import synthetic


class ClosingFilter(filters.BaseHostFilter):
    """Closes its connection when it is collected."""

    def __init__(self):
        self.connection = io.StringIO()

    def __del__(self):
        self.connection.close()

    def host_passes(self, host_state, spec_obj):
        return bool(self.connection.write(host_state.host))


class PerThreadFilter(filters.BaseHostFilter, threading.local):
    def host_passes(self, host_state, spec_obj):
        return True


class SlottedFilter(filters.BaseHostFilter):
    __slots__ = ('is_on',)

    def __init__(self):
        self.is_on = True

    def run_filter_for_index(self, index):
        return self.is_on

    def host_passes(self, host_state, spec_obj):
        return False


class FailingFilter(filters.BaseHostFilter):
    def host_passes(self, host_state, spec_obj):
        raise LookupError(host_state.host)


class LicenceFilter(filters.BaseHostFilter):
    """Counts off a licence for each server that it passes."""

    def host_passes(self, host_state, spec_obj):
        left = int(host_state.stats['licences']) - 1
        host_state.stats['licences'] = str(left)
        return left >= 0


class LicenceHostManager(host_manager.HostManager):
    def get_host_states_by_uuids(self, *args):
        states = super().get_host_states_by_uuids(*args)
        return [state for state in states if 'licences' in state.stats]


class WithFilter(synthetic.Cloud):
    def configure(self):
        own = [f'{__name__}.{name}' for name in self.EXTRA_FILTERS]
        self.flags(
            available_filters=['nova.scheduler.filters.all_filters', *own],
            group='filter_scheduler',
        )

    def chosen(self, manager):
        return base.first_hosts(self.ask(manager, self.spec()))


class Finalizer(WithFilter):
    EXTRA_FILTERS = ['ClosingFilter']

    def test_a_filter_is_not_finalized_while_in_use(self):
        self.add_host('a')
        for manager in (self.stock(), self.ours):
            for _ in range(2):
                self.assertEqual(['a'], self.chosen(manager))


class BuiltinBase(WithFilter):
    EXTRA_FILTERS = ['PerThreadFilter']

    def test_a_filter_may_have_a_builtin_base(self):
        self.add_host('a')
        for manager in (self.stock(), self.ours):
            self.assertEqual(['a'], self.chosen(manager))


class Slots(WithFilter):
    EXTRA_FILTERS = ['SlottedFilter']

    def test_a_filter_with_slots_can_refuse(self):
        self.add_host('a')
        for manager in (self.stock(), self.ours):
            self.assertRaises(exception.NoValidHost, self.chosen, manager)


class DebugLog(WithFilter):
    EXTRA_FILTERS = ['FailingFilter']

    def test_the_filters_before_one_that_fails_are_logged(self):
        self.add_host('a')
        for name, manager in (('stock', self.stock()), ('ours', self.ours)):
            with fixtures.FakeLogger('nova.filters', logging.DEBUG) as log:
                self.assertRaises(LookupError, self.chosen, manager)
                self.assertIn('ComputeFilter returned 1 ', log.output, name)


class Subclassed(WithFilter):
    EXTRA_FILTERS = ['LicenceFilter']

    def test_a_second_draft_does_not_see_what_a_filter_wrote(self):
        classes = driver.Driver, LicenceHostManager
        self.wrap(loading, 'scheduler_classes', lambda real: classes)
        self.restart_schedulers()
        self.assertIsInstance(self.ours.host_manager, LicenceHostManager)
        self.add_host('a', stats={'licences': '1'})
        self.add_host('b', stats={'licences': '1'}, free_ram_mb=1000)
        # An alternate that is not discovered yet makes us choose again.
        objects.HostMapping.get_by_host(self.context, 'b').destroy()
        for manager in (self.stock(), self.ours):
            self.assertEqual(['a'], self.chosen(manager))
