"""The import rules that docs/architecture.md states."""

import ast
import pathlib

import testtools

import nova_saferaces

PACKAGE = pathlib.Path(nova_saferaces.__file__).parent
SERVICES = {'api', 'conductor', 'scheduler'}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                top, part, *_ = f'{node.module}.{alias.name}'.split('.')
                if top == PACKAGE.name:
                    yield part


class LayoutTest(testtools.TestCase):
    def test_no_service_imports_another_or_the_tools(self):
        for service in SERVICES:
            used = {
                part
                for path in (PACKAGE / service).rglob('*.py')
                for part in imported_parts(path)
            }
            forbidden = SERVICES - {service} | {'cmd', 'demo', 'probes'}
            self.assertIn('conf', used)
            self.assertEqual(set(), used & forbidden, service)
