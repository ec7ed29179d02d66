"""A bad setting stops the services that the plugin protects, and no other."""

from lab import waiting
from tests.cloud import base
from tests.cloud import programs

REFUSAL = 'nova-saferaces: refusing to start'


class BadSettingsTest(base.CloudTest):
    def assert_refused(self, options, cause, *names):
        self.override({'saferaces': options}, *names)

        self.lab.start(*names, wait=False)

        for name in names:
            waiting.until(
                lambda name=name: not self.lab.pids(name),
                f'{name} to exit',
                60,
            )
            log = self.log(name)
            refusals = [line for line in log.splitlines() if REFUSAL in line]
            self.assertIn(
                len(refusals), range(1, self.most_messages(name) + 1), log
            )
            self.assertIn(cause, refusals[0])
            if name != 'api':
                self.assertNotIn('Traceback', log)

    def most_messages(self, name):
        # The API is loaded by each of its workers.
        return self.lab.services[name].workers if name == 'api' else 1

    def test_a_bad_value(self):
        self.assert_refused(
            {'lease_term': 'soon'}, 'lease_term', 'scheduler-1', 'conductor-1'
        )

    @base.long_form_only
    def test_a_bad_value_in_the_api(self):
        self.assert_refused({'lease_term': 'soon'}, 'lease_term', 'api')

    @base.long_form_only
    def test_an_unknown_scheduler_driver(self):
        self.assert_refused(
            {'scheduler_driver': 'nonesuch'}, 'nonesuch', 'scheduler-1'
        )

    @base.long_form_only
    def test_a_misspelt_config_driver(self):
        self.assert_refused(
            {'driver': 'safe'}, 'driver = saferaces', 'scheduler-1'
        )

    @base.long_form_only
    def test_compute_and_nova_manage_share_the_file_unharmed(self):
        bad = {'saferaces': {'lease_term': 'soon', 'scheduler_driver': 'none'}}
        self.override(bad, 'compute-01', 'scheduler-1')

        self.lab.start('compute-01')
        listed = programs.run(
            self.lab,
            'nova-manage',
            *(
                f'--config-file={f}'
                for f in self.lab.config_files('scheduler-1')
            ),
            'cell_v2',
            'list_hosts',
        )

        files = ''.join(
            f.read_text() for f in self.lab.config_files('compute-01')
        )
        self.assertIn('config_source = saferaces', files)
        self.assertNotIn('saferaces', self.log('compute-01'))
        self.assertEqual(0, listed.returncode, listed.stderr)
        self.assertIn('compute-14', listed.stdout)
        self.assertNotIn('saferaces', listed.stderr)
