"""nova-saferaces probe, as a process, against Nova in this one."""

# First: it picks threads or eventlet, which must precede every other import.
from tests.functional.probes import test_probes  # isort: skip

import itertools
import json
import os
import signal
import subprocess
import sysconfig
import threading

import fixtures
from nova import exception
from nova.compute import api as compute_api
from nova.virt import fake

from nova_saferaces.tools.demo import cloud
from nova_saferaces.tools.demo import forcing

COMMAND = os.path.join(sysconfig.get_path('scripts'), 'nova-saferaces')


class ProbeCommandTest(test_probes.CloudTestCase):
    def setUp(self):
        super().setUp()
        self.start()

    def wrap(self, method, around):
        force = forcing.Forcing()
        force.methods, force.around = [method], around
        self.useFixture(force)

    def probe(self, arguments, answer='', **variables):
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith('OS_')
        }
        environment.update(
            variables
            or {
                'OS_CLIENT_CONFIG_FILE': self.nova.clouds_yaml,
                'OS_CLOUD': cloud.NAME,
            }
        )
        self.process = subprocess.Popen(
            [COMMAND, 'probe', '--trials=1', *arguments.split()],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.addCleanup(self.process.kill)
        self.out, self.err = self.process.communicate(answer, timeout=180)
        self.assertNotIn('Traceback', self.err)
        return self.process.returncode

    def test_shows_the_plan_and_writes_nothing_without_a_yes(self):
        logged = len(self.nova.log())
        self.assertEqual(2, self.probe('--host host2', answer='\n'))
        self.assertIn('Hosts:  host2\n', self.err)
        self.assertIn('16 CPUs and 48 GB', self.err)
        self.assertIn('Go ahead?', self.err)
        self.assertEqual('', self.out)
        requests = self.nova.log()[logged:]
        self.assertIn('"GET /', requests)
        self.assertNotRegex(requests, '"(POST|PUT|DELETE) /')
        self.assert_cloud_is_as_before()

    def test_held_exits_0_and_debug_output_has_no_secret(self):
        auth = self.nova.gateway.settings()['auth']
        variables = {f'OS_{key.upper()}': auth[key] for key in auth}
        code = self.probe('--probe multi-create --debug', 'y\n', **variables)
        self.assertEqual(0, code, self.err)
        self.assertRegex(self.out, r'multi-create +\| held +\| 0/1')
        self.assertIn('multi-create 1/1: right', self.err)
        for secret in [auth['password'], *self.nova.gateway.tokens]:
            self.assertNotIn(secret, self.out + self.err)
        self.assert_cloud_is_as_before()

    def test_race_exits_1_even_beside_an_unknown_and_prints_json(self):
        calls = itertools.count()
        barrier = threading.Barrier(2, timeout=50)

        def meet_after_the_control(call, *args, **kwargs):
            if next(calls):
                barrier.wait()
            return call()

        self.wrap(test_probes.ADD_HOST, meet_after_the_control)
        code = self.probe(
            '--yes --format json --probe two-zones --probe beyond-limit'
        )
        self.assertEqual(1, code, self.err)
        document = json.loads(self.out)
        for result in document['results']:
            self.assertTrue(result.pop('detail'))
        self.assertEqual(
            {
                'results': [
                    {
                        'probe': 'two-zones',
                        'verdict': 'race',
                        'wrong': 1,
                        'trials': 1,
                    },
                    {
                        'probe': 'beyond-limit',
                        'verdict': 'unknown',
                        'wrong': 0,
                        'trials': 0,
                    },
                ],
                'leftovers': [],
            },
            document,
        )

    def stop_during(self, method, number, probe):
        def send(call, *args, **kwargs):
            self.process.send_signal(number)
            return call()

        self.wrap(method, send)
        self.assertEqual(2, self.probe(f'--yes --probe {probe}'), self.err)
        self.assertIn('interrupted', self.out)
        self.assert_cloud_is_as_before()

    def test_sigterm_while_servers_build_cleans_up(self):
        self.stop_during((fake.FakeDriver, 'spawn'), signal.SIGTERM, 'quota')

    def test_sigint_while_a_host_is_disabled_cleans_up(self):
        # A shell's background jobs ignore SIGINT, and would pass that on.
        inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGINT, inherited)
        self.stop_during(test_probes.ADD_HOST, signal.SIGINT, 'two-zones')

    def test_what_cannot_be_removed_is_named_and_the_rest_still_goes(self):
        self.useFixture(
            fixtures.MockPatchObject(
                compute_api.AggregateAPI,
                'delete_aggregate',
                side_effect=exception.NovaException,
            )
        )
        self.assertEqual(2, self.probe('--yes --probe two-zones'))
        after = self.everything()
        left = after['aggregates']['aggregates']
        self.assertEqual(2, len(left))
        for aggregate in left:
            self.assertIn(
                f'LEFT BEHIND: aggregate {aggregate["name"]}', self.err
            )
            self.assertEqual([], aggregate['hosts'])
        self.assertEqual(self.before['services'], after['services'])

    def test_unknown_host_or_image_is_one_line(self):
        for option in ('--host', '--image'):
            self.assertEqual(2, self.probe(f'--yes {option} ../images?x#y'))
            self.assertRegex(self.err, r'\A[^\n]*\.\./images\?x#y[^\n]*\n\Z')
