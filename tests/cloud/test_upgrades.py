"""docs/upgrading.md, one service at a time, while boots keep coming."""

import json
import pathlib
import re
import signal
import subprocess
import sys
import tempfile
import unittest

import lab
from lab import haproxy
from lab import processes
from lab import rabbitmq
from lab import site
from lab import waiting
from lab.launch import Launch
from lab.nova_env import NovaEnv
from lab.trials import flow
from tests.cloud import base
from tests.cloud import programs

#: The commit of release 0.2.0, with schema 0001.
OLD_RELEASE = 'e04d0d8'
ORDER = ('scheduler', 'conductor', 'api')
# Nova 33 sleeps for all of this whenever a service stops. Nova 34 waits only
# for its tasks, but with 20 seconds or less it cuts them short.
HASTY = {'DEFAULT': {'manager_shutdown_timeout': 10}}
PATIENT = {'DEFAULT': {'manager_shutdown_timeout': 160}}


@base.long_form_only
class UpgradeTest(unittest.TestCase):
    def test_no_boot_is_lost(self):
        """With NOVA_ENV, it starts on that Nova and upgrades it too."""
        base.stop_shared_lab()
        old = self.install_old_release()
        spec = lab.Spec(
            protected=False,
            ha=True,
            concurrency='eventlet' if base.NOVA_ENV else 'threads',
            nova_env=base.NOVA_ENV or sys.prefix,
            settings={
                **(HASTY if base.NOVA_ENV else {}),
                'upgrade_levels': {'compute': 'auto'},
            },
        )
        self.lab = self.enterContext(
            lab.Lab.create(base.ROOT / 'upgrades', spec)
        )
        self.flow = flow.Flow(self.lab)

        with self.flow.running():
            self.roll('stock to 0.2.0', plugin=old)
            self.assertEqual({'0.2.0'}, self.versions())
            self.assertLessEqual(
                self.command('upgrade', 'check').returncode, 1
            )
            self.roll('0.2.0 to this release', plugin=None)
            self.assertNotIn('0.2.0', self.versions())
            if base.NOVA_ENV:
                for schema in ('api_db', 'db'):
                    done = self.command(schema, 'sync', program='nova-manage')
                    self.assertEqual(0, done.returncode, done.stderr)
                for name in self.lab.names(*ORDER):
                    self.lab.override(name, PATIENT)
                self.roll('to this Nova', nova_env=sys.prefix)
            self.roll('back to stock', protected=False)
            self.remove_our_queues()
            self.roll('stock to this release')
            self.assertEqual(1, len(self.versions()))

        self.assertEqual({'ACTIVE'}, set(self.flow.tally()), self.flow.tally())
        waiting.until(
            lambda: self.command('audit', '--grace=0').returncode == 0,
            'a clean audit',
            60,
        )

    def roll(self, title, protected=True, **launch):
        for kind in ORDER if protected else ORDER[::-1]:
            for name in self.lab.names(kind):
                self.stop(kind, name)
                self.lab.launch_with(name, **launch)
                self.lab.set_protected(name, protected=protected)
                self.lab.start(name)
                if kind == 'api':
                    haproxy.tell(
                        self.lab.site, f'set server api/{name} state ready'
                    )
                    self.await_api(name, lambda now: now['status'] == 'UP')
            self.flow.wait_for_more()
        print(f'{title}: so far {self.flow.tally()}', flush=True)

    def stop(self, kind, name):
        running = Launch.of(self.lab.site, name).site_for(self.lab.site)
        nova = NovaEnv(pathlib.Path(running.spec.nova_env)).version('nova')
        if kind == 'api':
            self.drain(name)
        elif kind == 'conductor' and nova.startswith('33.'):
            # Its main process crashes before it has told the workers.
            processes.send(self.lab.worker_pids(name), signal.SIGTERM)
        self.lab.stop(name, grace=60)

    def drain(self, name):
        haproxy.tell(self.lab.site, f'set server api/{name} state drain')
        self.await_api(name, lambda now: now['scur'] == '0')

    def await_api(self, name, condition):
        waiting.until(
            lambda: condition(haproxy.servers(self.lab.site, 'api')[name]),
            name,
        )

    def command(self, *arguments, program='nova-saferaces'):
        config = f'--config-file={self.lab.nova_conf}'
        return programs.run(self.lab, program, config, *arguments)

    def versions(self):
        done = self.command('status', '-fjson')
        services = [
            r for r in json.loads(done.stdout) if r['Kind'] == 'service'
        ]
        self.assertEqual(['protected'] * 6, [r['State'] for r in services])
        return {row['Version'] for row in services}

    def remove_our_queues(self):
        def ours():
            found = rabbitmq.control(
                self.lab.site, 'list_queues', '-p', 'nova', 'name'
            )
            return [each for each in found if 'saferaces' in each['name']]

        page = (site.CHECKOUT / 'docs/upgrading.md').read_text()
        (script,) = re.findall(r'```sh\n(rabbitmqctl.*?)```', page, re.S)
        self.assertNotEqual([], ours())
        rabbitmq.run_script(self.lab.site, f'VHOST=nova\n{script}')
        self.assertEqual([], ours())

    def install_old_release(self):
        directory = pathlib.Path(
            self.enterContext(tempfile.TemporaryDirectory())
        )
        archive, target = directory / 'old.tar.gz', directory / 'installed'
        subprocess.check_call(
            ['git', 'archive', '--prefix=old/', f'-o{archive}', OLD_RELEASE],
            cwd=site.CHECKOUT,
        )
        pip = [sys.executable, '-m', 'pip', 'install', '--quiet', '--no-deps']
        subprocess.check_call([*pip, f'--target={target}', archive])
        return str(target)
