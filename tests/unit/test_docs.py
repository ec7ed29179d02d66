"""The manual stays true to the tree."""

import pathlib
import re
import subprocess
import sys

import testtools

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / 'README.md', *(ROOT / 'docs').rglob('*.md')]


class DocsTest(testtools.TestCase):
    def test_the_configuration_page_is_current(self):
        generated = subprocess.check_output(
            [sys.executable, ROOT / 'tools/configuration_page.py'], text=True
        )
        page = ROOT / 'docs/configuration.md'
        self.assertEqual(generated, page.read_text())

    def test_every_link_leads_to_a_file(self):
        broken = [
            (page.name, target)
            for page in PAGES
            for target in re.findall(r'\]\(([^)#:]+)[)#]', page.read_text())
            if not (page.parent / target).exists()
        ]
        self.assertEqual([], broken)
