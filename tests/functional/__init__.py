import gc
import os
import sys
import unittest

# Nova's fixtures make so many objects that collecting takes much of a run.
gc.set_threshold(50000, 20, 20)

os.environ.setdefault(
    'OS_WSGI__API_PASTE_CONFIG',
    os.path.join(sys.prefix, 'etc', 'nova', 'api-paste.ini'),
)

# Picks eventlet or native threads, which must precede all other imports.
# On Nova 32 it takes the second to do so.
import nova.tests.functional  # noqa: E402, I001
import nova.test  # noqa: E402, F401

long_form_only = unittest.skipUnless(
    os.environ.get('FUNCTIONAL_TESTS') == 'long', 'runs in functional-long'
)
slow = unittest.skipIf(
    os.environ.get('FUNCTIONAL_TESTS') == 'quick', 'not in the quick form'
)
