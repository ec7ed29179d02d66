"""The table names all that the package overrides in Nova or takes from it."""

import ast
import functools
import importlib
import inspect
import pathlib
import re

import nova
from nova import objects
import testtools

import nova_saferaces
from nova_saferaces import conf
from nova_saferaces.compat import table

PACKAGE = pathlib.Path(nova_saferaces.__file__).parent
PRIVATE = re.compile(r'(?:nova[\w.:]*[.:])?(_[a-zA-Z]\w*)')
DEFINITION = re.compile(
    r'(?m)(?:def |class |^ *|\.)(_[a-zA-Z]\w*)(?:\(|:| = )'
)
# Nova has such names too, but these are Python's, SQLAlchemy's or ours.
NOT_NOVAS = {
    '_asdict',
    '_copy',
    '_fields',
    '_mapping',
    '_notify',
    '_replace',
    '_thread',
}


def is_novas(cls):
    return cls.__module__.startswith('nova.') and 'test' not in cls.__module__


def novas_bases(cls):
    return list(filter(is_novas, getattr(cls, '__mro__', ())))


@functools.lru_cache(maxsize=None)
def modules():
    """Each of our modules, with its syntax tree."""
    objects.register_all()
    found = {}
    for path in sorted(PACKAGE.rglob('*.py')):
        parts = path.relative_to(PACKAGE.parent).with_suffix('').parts
        if 'migrations' not in parts:  # Only alembic can import those.
            name = '.'.join(part for part in parts if part != '__init__')
            found[importlib.import_module(name)] = ast.parse(path.read_text())
    return found


@functools.lru_cache(maxsize=None)
def private_names_of_nova():
    root = pathlib.Path(nova.__file__).parent
    return {
        name
        for path in root.rglob('*.py')
        if path.relative_to(root).parts[0] not in ('tests', 'virt')
        for name in DEFINITION.findall(path.read_text())
    } - NOT_NOVAS


def is_of_self(node):
    receiver = isinstance(node, ast.Attribute) and getattr(node.value, 'id', 0)
    return receiver in ('self', 'cls')


def private_names_used(tree, namespace):
    """Nova's private names in attributes, methods, imports and strings."""
    for statement in tree.body:
        cls = namespace.get(getattr(statement, 'name', None))
        inherited = {
            name
            for base in novas_bases(cls)
            for name in DEFINITION.findall(inspect.getsource(base))
        }
        own = {
            node.attr
            for node in ast.walk(statement)
            if is_of_self(node) and isinstance(node.ctx, ast.Store)
        }
        elsewhere = (private_names_of_nova() - own) | inherited
        for node in ast.walk(statement):
            known = inherited if is_of_self(node) else elsewhere
            if isinstance(node, ast.Attribute):
                name = node.attr
            elif isinstance(node, ast.FunctionDef):
                name, known = node.name, inherited
            elif isinstance(node, ast.ImportFrom):
                name = node.names[0].name
            elif isinstance(node, ast.Constant):
                name = str(node.value)
            else:
                continue
            if (match := PRIVATE.fullmatch(name)) and match[1] in known:
                yield match[1]


def overrides(cls):
    """Each method of Nova's that a class hides, under its definer's name."""
    bases = novas_bases(cls)
    for ours in cls.__mro__:
        if ours.__module__.startswith('nova.') or ours is object:
            continue
        for name in vars(ours):
            definer = next((b for b in bases if name in vars(b)), None)
            if (
                definer
                and cls.__mro__.index(ours) < cls.__mro__.index(definer)
                and name not in ('__dict__', '__weakref__')
                and hasattr(vars(definer)[name], '__get__')
            ):
                yield f'{definer.__module__}:{definer.__name__}.{name}'


class TableTest(testtools.TestCase):
    def test_it_has_every_private_name_that_the_package_uses(self):
        listed = {re.split('[.:]', row.name)[-1] for row in table.ROWS}
        lacking = {
            f'{name} in {module.__name__}'
            for module, tree in modules().items()
            for name in private_names_used(tree, vars(module))
            if name not in listed
        }
        self.assertEqual([], sorted(lacking))

    def test_each_way_to_use_a_private_name_is_noticed(self):
        from nova.scheduler import host_manager

        tree = ast.parse(
            'class Ours:\n'
            '    def _load_filters(self):\n'
            '        self._instance_info, self._our_own, other._rg_by_id\n'
            '        getattr(other, "_limit")\n'
        )
        ours = type('Ours', (host_manager.HostManager,), {})
        self.assertEqual(
            {'_load_filters', '_instance_info', '_rg_by_id', '_limit'},
            set(private_names_used(tree, {'Ours': ours})),
        )

    def test_it_has_every_override_and_no_other(self):
        found = {
            name
            for module in modules()
            for cls in vars(module).values()
            if isinstance(cls, type) and cls.__module__ == module.__name__
            for name in overrides(cls)
        }
        rows = [row for row in table.ROWS if row.action == 'override']
        # A release may leave an optional method to another class, or lack it.
        methods = {
            name
            for module in modules()
            for cls in vars(module).values()
            if novas_bases(cls)
            for name in dir(cls)
        }
        gone = [
            row.name
            for row in rows
            if row.name not in found
            and not (row.is_optional and row.name.split('.')[-1] in methods)
        ]
        lacking = sorted(found - {row.name for row in rows})
        self.assertEqual(([], []), (lacking, gone))

    def test_its_switches_and_objects_exist(self):
        switches = {s.name for each in conf.SWITCHES.values() for s in each}
        for row in table.ROWS:
            self.assertIn(row.group.switch, {None, *switches})
            if row.ours:
                module, _, name = row.ours.rpartition('.')
                self.assertIn(name, vars(importlib.import_module(module)))

    def test_no_name_is_listed_twice(self):
        names = [(row.name, row.group.reason) for row in table.ROWS]
        self.assertEqual(len(names), len(set(names)))
