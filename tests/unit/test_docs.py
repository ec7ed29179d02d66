"""The manual stays true to the tree."""

import pathlib
import re
import runpy

import testtools

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / 'README.md', *(ROOT / 'docs').rglob('*.md')]


class DocsTest(testtools.TestCase):
    def test_the_generated_pages_are_current(self):
        tool = runpy.run_path(str(ROOT / 'tools/generate_docs.py'))
        for name, text in tool['pages']().items():
            self.assertEqual(text, (ROOT / 'docs' / name).read_text())

    def test_every_link_leads_to_a_file(self):
        broken = [
            (page.name, target)
            for page in PAGES
            for target in re.findall(r'\]\(([^)#:]+)[)#]', page.read_text())
            if not (page.parent / target).exists()
        ]
        self.assertEqual([], broken)
