import pathlib
import tempfile
import unittest

from nova_saferaces import errors
from nova_saferaces.tools.audit import repair_journal
from nova_saferaces.tools.audit.findings import Finding


def entry(subject):
    return Finding('stuck-in-scheduling', subject, '', '', ''), 'burial'


def writer(path):
    return repair_journal.Writer(str(path), lambda _: None)


class JournalTest(unittest.TestCase):
    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.path = pathlib.Path(directory.name, 'a journal')

    def write(self, *subjects):
        with writer(self.path) as log:
            for subject in subjects:
                with log.before(*entry(subject)):
                    pass

    def subjects(self):
        self.cuts = []
        entries = repair_journal.read(str(self.path), self.cuts.append)
        return [each['subject'] for each in entries]

    def test_an_entry_is_on_disk_before_its_write_and_void_if_refused(self):
        with writer(self.path) as log:
            self.assertFalse(self.path.exists())
            for subject, error in (
                ('unsure', OSError),
                ('refused', errors.WriteRefused),
            ):
                with self.assertRaises(error):
                    with log.before(*entry(subject)):
                        self.assertIn(subject, self.subjects())
                        raise error()
        self.assertEqual(['unsure'], self.subjects())
        self.assertEqual(0o600, self.path.stat().st_mode & 0o777)

    def test_no_write_is_made_without_a_journal_and_no_file_is_lost(self):
        self.path.write_text('precious')
        for path in (self.path, self.path.with_name('missing') / 'journal'):
            log = writer(path)
            self.assertRaises(errors.Failure, log.check)
            with self.assertRaisesRegex(errors.Failure, 'cannot write'):
                with log.before(*entry('one')):
                    self.fail('the write went ahead')
        self.assertEqual('precious', self.path.read_text())

    def test_it_survives_an_editor(self):
        self.write('one', 'two')
        whole = self.path.read_bytes()
        for text in (
            whole[:-1],
            whole.replace(b'\n', b'\r\n') + b'\r\n',
            whole.replace(b'\n', b'\n \n'),
            b'\n' + whole,
            b'\xef\xbb\xbf' + whole,
            b'\xef\xbb\xbf\r\n' + whole,
        ):
            self.path.write_bytes(text)
            self.assertEqual(['one', 'two'], self.subjects())
            self.assertEqual([], self.cuts)

    def test_a_last_line_that_is_cut_short_is_reported(self):
        self.write('one', 'two')
        cut = b'\n' + self.path.read_bytes()[:-9]
        for text in (cut, cut + b'\n\n', cut + bytes(9)):
            self.path.write_bytes(text)
            self.assertEqual(['one'], self.subjects())
            self.assertRegex(*self.cuts, 'line 4 of .* is cut short')

    def test_anything_else_is_refused_whole_with_its_cause(self):
        self.assertRaisesRegex(errors.Failure, 'No such file', self.subjects)
        self.write('one', 'two')
        whole = self.path.read_bytes()
        for text, cause in (
            (b'', 'not a repair journal'),
            (b'\xff\x00[DEFAULT]\n', 'not a repair journal'),
            (whole.replace(b'"version": 1', b'"version": 2'), 'of version 2'),
            (whole.replace(b'"one"', b'"one'), 'line 2 of .* damaged'),
            (whole.replace(b'"two"', b'2'), 'line 3 of .* damaged'),
            (whole.replace(b'burial', b'rows'), 'line 2 of .* damaged'),
        ):
            with self.subTest(cause):
                self.path.write_bytes(text)
                self.assertRaisesRegex(errors.Failure, cause, self.subjects)
