"""The parts of status that need no cloud."""

import itertools
import pathlib
import types

import fixtures
from oslo_config import cfg
import testtools

from nova_saferaces import conf
from nova_saferaces.coordination import service_registry
from nova_saferaces.tools.status import broker
from nova_saferaces.tools.status import ignored_settings
from nova_saferaces.tools.status import rights

SOURCE = '[DEFAULT]\nconfig_source = saferaces\n'
SECTION = '[saferaces]\ndriver = saferaces\n'
ON = SOURCE + SECTION


class NearMissesTest(testtools.TestCase):
    def read(self, *texts, suffix='.conf'):
        """The first text is nova.conf, and the others are in a conf.d."""
        root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        (root / 'conf d').mkdir()
        (root / 'nova.conf').write_bytes(texts[0].encode())
        for number, text in enumerate(texts[1:]):
            (root / f'conf d/{number}{suffix}').write_bytes(text.encode())
        config = cfg.ConfigOpts()
        config(
            [f'--config-file={root}/nova.conf', f'--config-dir={root}/conf d']
        )
        return conf.is_enabled(config), ignored_settings.find(config)

    def test_files_that_work(self):
        for texts in (
            [ON],
            [ON.replace('\n', '  \r\n')],
            [ON.replace(' = ', ':')],
            [ON.replace('= saferaces', '=\t"saferaces"')],
            [SOURCE, '[saferaces]\nlease_term = 5', SECTION],
            [SOURCE, ON.replace('= saferaces', '= vault, saferaces', 1)],
            [ON + '[scheduler]\nhost_manager = old\ndriver = old'],
        ):
            self.assertEqual((True, []), self.read(*texts), texts)
        self.assertEqual((False, []), self.read('[DEFAULT]\ndebug = true'))

    def test_each_near_miss_is_named(self):
        for texts, is_enabled, words in (
            ([SECTION], False, 'config_source does not list'),
            ([ON + 'lease_trem = 5'], True, 'did you mean lease_term?'),
            ([ON + 'Lease-Term = 5'], True, 'did you mean lease_term?'),
            ([ON + 'lease\u200b_term = 5'], True, 'lease\\u200b_term is not'),
            ([ON.replace('[safer', '[SafeR')], True, 'in the wrong case'),
            ([ON.replace('[saferaces', '[ saferaces ')], False, 'is ignored'),
            ([ON + '[safe_races]'], True, 'write [saferaces]'),
            ([ON.replace('DEFAULT', 'default')], False, 'in [DEFAULT]'),
            ([ON.replace('config_s', 'config-s')], False, 'exactly config_s'),
            ([SECTION + 'config_source = saferaces'], False, 'in [DEFAULT]'),
            ([SOURCE[:-1] + ' # on\n' + SECTION], False, "'saferaces # on'"),
            ([ON.replace('= s', '= \uff53', 1)], False, "lists '\\uff53"),
            ([ON, '[DEFAULT]\nconfig_source = a'], False, 'replaces the'),
            ([SOURCE + 'lease_term = 5\n' + SECTION], True, 'move it to'),
            ([ON.replace('\nconf', '\na = b\n  conf')], False, 'the indent'),
        ):
            enabled, found = self.read(*texts)
            self.assertEqual(is_enabled, enabled, texts)
            self.assertIn(words, ' '.join(text for _, text in found))

    def test_a_source_that_our_line_pushes_out(self):
        _, ((state, text),) = self.read('[DEFAULT]\nconfig_source = vault', ON)
        self.assertEqual('warning', state)
        self.assertIn("nova.conf: the source 'vault' is dropped", text)

    def test_a_file_that_a_config_dir_passes_over(self):
        _, ((state, text),) = self.read('', ON, suffix='.ini')
        self.assertEqual('problem', state)
        self.assertIn('0.ini is ignored', text)


class RightsTest(testtools.TestCase):
    def test_grants(self):
        rows = 'SELECT, INSERT, UPDATE, DELETE'
        for grants, missing in (
            (['ALL PRIVILEGES ON *.*'], []),
            (['ALL PRIVILEGES ON `nova\\_api`.*'], []),
            (['CREATE, INDEX ON `nova%`.*', f'{rows} ON `nova_api`.*'], []),
            ([f'{rows}, CREATE VIEW ON *.*'], ['CREATE', 'INDEX']),
            (
                [f'{rows} ON *.*', 'ALL PRIVILEGES ON `nova`.*'],
                ['CREATE', 'INDEX'],
            ),
        ):
            shown = [f'GRANT {grant} TO `nova`@`%`' for grant in grants]
            self.assertEqual(missing, rights.missing(shown, 'nova_api'))


class BrokerTest(testtools.TestCase):
    def test_a_stock_worker_is_found_wherever_its_turn_falls(self):
        for position in range(9):
            answers = [
                {service_registry.QUESTION: {'worker': f'w{n}'}}
                for n in range(8)
            ]
            answers.insert(position, {})
            turns = itertools.cycle(answers)
            client = types.SimpleNamespace(
                call=lambda *_, t=turns, **__: next(t)
            )
            client.prepare = lambda c=client, **_: c
            with fixtures.MockPatchObject(
                broker.Broker, '_connect', return_value=client
            ):
                self.assertIn(None, broker.Broker(None, 60).ask('a', 'b'))
