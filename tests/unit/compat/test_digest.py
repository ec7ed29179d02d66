"""A digest follows the code, and nothing else.

Only the standard library is needed, so any Python can run this file.
"""

import ast
import unittest

from nova_saferaces.compat import fingerprints

# Each line has something that some version of Python parses in its own way.
SOURCE = '''
@decorated(1)
class Filter(Base, metaclass=Meta):
    def passes(self, host, /, spec=None, *more, strict, **rest) -> bool:
        """A docstring."""
        cell = host.cells[0], host.cells[1:2], host.cells[1:2, ::3], {**rest}
        text = f'{host!r:>{width}} is {cell:.2f}' 'é\\U0001fae8' f'{spec}' u'a'
        with one as a, other:
            if (n := len(b'ab')) > 1.5 or ... is None:
                return lambda x=0: [y for y in x if not y]
        return False
'''


def digest(source):
    return fingerprints.digest(ast.parse(source))


class DigestTest(unittest.TestCase):
    def test_it_is_the_same_on_every_python(self):
        self.assertEqual('f07d02e49bae', digest(SOURCE))

    def test_comments_docstrings_and_layout_do_not_count(self):
        for old, new in (
            ('"""A docstring."""', '# A comment.'),
            ('A docstring', 'Another'),
            ('return False', 'return (\n\n False  # No.\n)'),
            ("u'a'", '"a"'),
        ):
            self.assertEqual(digest(SOURCE), digest(SOURCE.replace(old, new)))

    def test_any_change_to_the_code_does(self):
        edits = (
            ('False', 'True'),
            ('False', '0'),
            ('False', 'None'),
            ('x=0', 'x=0.0'),
            ("b'ab'", "'ab'"),
            ('> 1.5', '>= 1.5'),
            ('@decorated(1)\n', ''),
            ('strict,', 'strict=None,'),
            ('[1:2],', '[1::2],'),
            ('!r', '!s'),
            ('        return False', '    return False'),
        )
        digests = {digest(SOURCE.replace(*edit)) for edit in edits}
        self.assertEqual(len(edits), len(digests - {digest(SOURCE)}))

    def test_the_data_file_has_every_body_of_the_table(self):
        listed = set(fingerprints._released()) - {'#'}
        self.assertEqual(fingerprints.WANTED, listed)
