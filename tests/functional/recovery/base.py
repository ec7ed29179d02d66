"""A cloud whose time a test can move on, and whose messages it can hold."""

import copy
import datetime

import fixtures
from nova.compute import rpcapi as compute_rpcapi
from nova.conductor import rpcapi as conductor_rpcapi
from oslo_messaging.rpc import dispatcher
from oslo_utils import timeutils

from nova_saferaces import conf
from nova_saferaces.recovery import fence
from nova_saferaces.recovery import recoverer
from nova_saferaces.tools.audit import mending
from tests.functional.base import HOST
from tests.functional.tools.audit import base

TO_HOST = compute_rpcapi.ComputeAPI
TO_CONDUCTOR = conductor_rpcapi.ComputeTaskAPI
LIVE = {'host': None, 'block_migration': 'auto'}
LOOK = 30


class Killed(BaseException):
    """Ends a thread as a kill would: no `except Exception` cleans up."""


class Recovering(base.Audited):
    HOSTS = 2

    def setUp(self):
        super().setUp()
        self.flags(service_down_time=86400)
        self.seconds = 0
        real = timeutils.utcnow

        def utcnow(*args, **kwargs):
            ahead = datetime.timedelta(seconds=self.seconds)
            return real(*args, **kwargs) + ahead

        utcnow.override_time = None
        self.useFixture(fixtures.MockPatchObject(timeutils, 'utcnow', utcnow))
        self.restart_recovery()

    def restart_recovery(self):
        self.recoverer = recoverer.Recoverer(
            conf.Switches.read(), mending.mend, lambda: self.seconds
        )

    def wait(self, seconds=180):
        """Let time pass, with the looks that a scheduler would take."""
        for _ in range(seconds // LOOK):
            self.seconds += LOOK
            if self.protected:
                self.recoverer.run(self.context)

    def hold_message(self, client, name, times=1):
        """Keeps the next message back. Gives a list of calls that send it."""
        held = []

        def hold(real, api, context, *args, **kwargs):
            if len(held) >= times:
                return real(api, context, *args, **kwargs)
            args, kwargs = copy.deepcopy((args, kwargs))
            context = copy.copy(context)
            held.append(lambda: real(api, context, *args, **kwargs))

        self.wrap(client, name, hold)
        return held

    def kill_at(self, owner, name):
        """The next call of it ends its thread. Gives a list that says so."""
        died = []

        def die(real, *args, **kwargs):
            if died:
                return real(*args, **kwargs)
            died.append(name)
            raise Killed()

        self.wrap(owner, name, die)
        return died

    def count_ends(self, owner, name):
        """Gives a list that grows when a call of it has ended, in any way."""
        ended, namespace = [], owner.target.namespace

        def note(real, *args, **kwargs):
            try:
                return real(*args, **kwargs)
            except Killed:
                return None
            finally:
                ended.append(name)

        def dispatch(real, server, endpoint, method, *args):
            if method == name and endpoint.target.namespace == namespace:
                return note(real, server, endpoint, method, *args)
            return real(server, endpoint, method, *args)

        if name.startswith('_'):
            self.wrap(owner, name, note)
        else:  # Nova 34 keeps the method that it found for the first message.
            self.wrap(dispatcher.RPCDispatcher, '_do_dispatch', dispatch)
        return ended

    def start_boot(self, **fields):
        return self.ask_to_boot(**fields).json()['server']

    def state(self, server):
        now = self.api.get_server(server['id'])
        return (
            now['status'],
            now['OS-EXT-STS:task_state'],
            now.get(HOST) or None,
        )

    def until_state(self, server, *state):
        self.until(lambda: self.state(server)[: len(state)] == state)

    def until_gone(self, server):
        path = f'/servers/{server["id"]}'
        self.until(lambda: self.call('GET', path).status_code == 404)

    def guests(self, server):
        return sorted(
            host
            for host, compute in self.computes.items()
            if server['id'] in compute.driver.list_instance_uuids()
        )

    def events(self, server):
        """{(action, event): result}, as the API shows them."""
        path = f'/servers/{server["id"]}/os-instance-actions'
        found = {}
        for each in self.call('GET', path).json()['instanceActions'][::-1]:
            action = self.call('GET', f'{path}/{each["request_id"]}').json()
            for event in action['instanceAction']['events']:
                found[each['action'], event['event']] = event['result']
        return found

    def until_event(self, server, action, name):
        self.until(lambda: self.events(server).get((action, name)))

    def fenced(self, server):
        """The names of its actions that recovery has ended."""
        return [a for a, event in self.events(server) if event == fence.EVENT]

    def picture(self, server):
        return (
            self.state(server),
            self.guests(server),
            self.ledger(),
            self.migrations(server),
        )

    def lose(self, server, action, arguments, message, client=TO_HOST):
        held = self.hold_message(client, message)
        self.act(server, action, arguments)
        self.until(lambda: held)
        self.wait()
        return held[0]

    def lose_boot(self):
        """One that has only its build request."""
        held = self.hold_message(TO_CONDUCTOR, 'schedule_and_build_instances')
        server = self.start_boot()
        self.until(lambda: held)
        return server

    def offloaded(self):
        server = self.boot_on('host0')
        self.act(server, 'shelve')
        self.until_state(server, 'SHELVED_OFFLOADED', None, None)
        self.until_event(server, 'shelve', 'compute_shelve_instance')
        return server

    def resized(self, **fields):
        server = self.boot_on('host0', **fields)
        self.act(server, 'migrate')
        self.until_event(server, 'migrate', 'compute_finish_resize')
        return server


def from_volume():
    from nova.tests import fixtures as nova_fixtures

    disk = {
        'source_type': 'volume',
        'destination_type': 'volume',
        'uuid': nova_fixtures.CinderFixture.IMAGE_BACKED_VOL,
        'boot_index': 0,
    }
    return {'imageRef': '', 'block_device_mapping_v2': [disk]}
