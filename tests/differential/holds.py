"""The steps at which a call can be held while other calls go on."""

import functools

from nova import objects
from nova.compute import api as compute_api
from oslo_messaging.rpc import dispatcher

from tests.functional import faults
from tests.functional import interleave

#: The step that comes just before each message is acted on.
_MESSAGES = {
    'schedule_and_build_instances': 'conductor',
    'migrate_server': 'conductor',
    'live_migrate_instance': 'conductor',
    'select_destinations': 'scheduler',
    'build_and_run_instance': 'compute',
    'prep_resize': 'compute',
    'live_migration': 'compute',
    'unshelve_instance': 'compute',
    'rebuild_instance': 'compute',
    'terminate_instance': 'compute',
    'soft_delete_instance': 'compute',
    'restore_instance': 'compute',
    'shelve_instance': 'compute',
    'confirm_resize': 'compute',
    'revert_resize': 'compute',
    'finish_resize': 'finish',
    'finish_revert_resize': 'finish',
    'post_live_migration_at_destination': 'finish',
}

#: In the step 'api', the API has made its checks and is about to write.
_API_WRITES = (
    (compute_api.API, '_create_reqspec_buildreq_instmapping'),
    (objects.Aggregate, 'add_host'),
    (objects.Aggregate, 'delete_host'),
    (objects.Aggregate, 'update_metadata'),
)


class Holds:
    def __init__(self, cloud):
        self._gates = {}
        #: The steps at which calls were held.
        self.reached = []
        cloud.wrap(dispatcher.RPCDispatcher, '_do_dispatch', self._dispatch)
        for owner, name in _API_WRITES:
            cloud.wrap(owner, name, self._before('api'))
        cloud.wire.on(faults.is_search, self._before('search'))
        cloud.wire.on(faults.is_claim, self._before('claim'))

    def hold_only(self, step):
        """A gate for the next call to reach the step."""
        self._gates = {step: interleave.Gate()}
        return self._gates[step]

    def _reach(self, step):
        if step and step in self._gates:
            self.reached.append(step)
            self._gates.pop(step).stop_here()

    def _before(self, step):
        def hook(step, real, *args, **kwargs):
            self._reach(step)
            return real(*args, **kwargs)

        return functools.partial(hook, step)

    def _dispatch(self, real, server, endpoint, method, *args):
        step = _MESSAGES.get(method)
        if step == 'compute' and endpoint.target.namespace == 'compute_task':
            step = 'conductor'  # Some messages have one name for both.
        self._reach(step)
        result = real(server, endpoint, method, *args)
        if step == 'scheduler':
            self._reach('scheduled')
        return result
