"""The lab itself."""

import contextlib
import ipaddress
import pathlib
import signal
import subprocess
import sys
import tempfile
import unittest
from unittest import mock

import psutil

import lab
from lab import mariadb
from lab import nova_env
from lab import processes
from lab import scheduler_rpc
from lab import waiting
from lab.trials import stage
from tests.cloud import base
from tests.cloud import programs


class RunningLabTest(base.CloudTest):
    def test_the_openstack_client_boots_a_server(self):
        def openstack(words):
            cloud = f'--os-cloud={self.lab.cloud_name}'
            done = programs.run(self.lab, 'openstack', cloud, *words.split())
            self.assertEqual(0, done.returncode, done.stderr)
            return done.stdout.strip()

        self.addCleanup(openstack, 'server delete --wait one')
        status = openstack(
            'server create --flavor small --image blank --no-network --wait '
            '-f value -c status one'
        )

        self.assertEqual('ACTIVE', status)

    def test_every_socket_is_on_loopback(self):
        addresses = {
            end.ip
            for name in self.lab.services
            for pid in self.lab.pids(name)
            for link in psutil.Process(pid).net_connections('inet')
            for end in (link.laddr, link.raddr)
            if end
        }

        self.assertIn('127.0.0.1', addresses)
        self.assertEqual(
            [],
            [a for a in addresses if not ipaddress.ip_address(a).is_loopback],
        )

    @base.long_form_only
    def test_a_restarted_compute_keeps_its_node(self):
        before = stage.Stage(self.lab).providers()
        [old] = self.lab.pids('compute-03')

        self.lab.kill('compute-03')
        self.assertFalse(self.lab.is_ready('compute-03'))
        self.lab.start('compute-03')

        self.assertNotEqual([old], self.lab.pids('compute-03'))
        self.assertEqual(before, stage.Stage(self.lab).providers())

    @base.long_form_only
    def test_it_builds_again_after_its_servers_restart(self):
        self.lab.restart('mariadb', 'rabbitmq')
        self.lab.wait_until_ready(*self.lab.services)

        self.assert_builds()

    def test_a_running_lab_is_not_replaced(self):
        with self.assertRaisesRegex(lab.LabError, 'A lab is running'):
            lab.Lab.create(self.lab.directory)

    @base.long_form_only
    def test_a_lone_scheduler_runs_beside_it(self):
        spec = lab.Spec(only=['scheduler-1'])
        with lab.Lab.create(base.ROOT / 'subset', spec) as other:
            self.assertEqual(
                ['mariadb', 'epmd', 'rabbitmq', 'placement', 'scheduler-1'],
                list(other.services),
            )
            self.assertEqual({}, stage.Stage(other).providers())
            schedulers = scheduler_rpc.Schedulers(other)
            self.addCleanup(schedulers.close)
            with self.assertRaisesRegex(Exception, 'No valid host'):
                schedulers.select(scheduler_rpc.new_request())
            self.assertNotIn(
                'Traceback', other.log_path('scheduler-1').read_text()
            )

        self.assert_builds()


class CleanUpTest(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.directory = pathlib.Path(scratch.name).resolve()
        self.addCleanup(processes.kill_all, self.directory)

    def survivors(self):
        """Found by working directory, and so not by the lab's own records."""
        return [
            process.info
            for process in psutil.process_iter(['cwd', 'name'])
            if pathlib.Path(process.info['cwd'] or '/').is_relative_to(
                self.directory
            )
        ]

    def start_command(self, *arguments):
        command = subprocess.Popen(
            [
                sys.executable,
                '-m',
                'lab',
                'up',
                f'--dir={self.directory}',
                *arguments,
            ],
            env=processes.environment({}),
            stderr=subprocess.PIPE,
            text=True,
            # A shell's background jobs inherit an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.addCleanup(command.communicate)
        self.addCleanup(command.kill)
        return command

    def interrupt_start(self, signum):
        command = self.start_command()
        waiting.until(
            lambda: any(p['name'] == 'mariadbd' for p in self.survivors()),
            'MariaDB to start',
        )
        command.send_signal(signum)
        return command.wait()

    def test_ctrl_c_leaves_nothing_running(self):
        self.assertEqual(130, self.interrupt_start(signal.SIGINT))
        self.assertEqual([], self.survivors())

    @base.long_form_only
    def test_kill_9_of_the_command_leaves_nothing_running(self):
        self.interrupt_start(signal.SIGKILL)
        with contextlib.suppress(lab.LabError):
            waiting.until(lambda: not self.survivors(), 'the watchdog', 30)
        self.assertEqual([], self.survivors())

    @base.long_form_only
    def test_a_service_that_fails_leaves_nothing_running(self):
        command = self.start_command(
            '--only=scheduler-1', '--set=filter_scheduler.enabled_filters=Nope'
        )

        self.assertEqual(2, command.wait())
        self.assertRegex(
            command.stderr.read(), r'(?s)scheduler-1 exited.*Nope'
        )
        self.assertEqual([], self.survivors())

    def test_a_reused_pid_is_not_signalled(self):
        stranger = subprocess.Popen(['sleep', '60'], start_new_session=True)
        self.addCleanup(stranger.wait)
        self.addCleanup(stranger.kill)
        stale = lab.Lab.create(self.directory)
        (self.directory / 'run/api.pid').write_text(f'{stranger.pid} 1')

        stale.down()

        self.assertIsNone(stranger.poll())

    def test_a_directory_of_other_files_is_left_alone(self):
        (self.directory / 'data').mkdir()

        with self.assertRaisesRegex(lab.LabError, 'is not a lab'):
            lab.Lab.create(self.directory)

        self.assertTrue((self.directory / 'data').exists())

    def test_an_environment_without_nova_is_named(self):
        spec = lab.Spec(nova_env=str(self.directory))

        with self.assertRaisesRegex(lab.LabError, 'environment with: .*nova'):
            lab.Lab.create(self.directory, spec)

    def test_an_older_nova_is_not_run_under_threads(self):
        with (
            mock.patch.object(nova_env.NovaEnv, 'version', return_value='28'),
            self.assertRaisesRegex(lab.LabError, 'Nova 28 under eventlet'),
        ):
            lab.Lab.create(self.directory)

    def test_a_missing_server_is_named_with_its_package(self):
        with (
            mock.patch.object(mariadb, 'find', return_value=None),
            self.assertRaisesRegex(lab.LabError, 'install mariadb-server$'),
        ):
            lab.Lab.create(self.directory)
