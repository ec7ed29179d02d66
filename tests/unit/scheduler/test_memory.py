import os
import platform
import subprocess
import sys
import unittest

# In a process of its own, since glibc never gives up an arena.
WORKER = """
import ctypes, sys, threading
from nova_saferaces.scheduler import memory

if 'tuned' in sys.argv:
    memory.share_one_arena()
all_allocated = threading.Barrier(5)

def request():
    bytearray(4096)
    all_allocated.wait()

threads = [threading.Thread(target=request) for _ in range(5)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
ctypes.CDLL(None).malloc_stats()
"""


def arenas(*args, **settings):
    env = dict(os.environ)
    env.pop('MALLOC_ARENA_MAX', None)
    env.pop('GLIBC_TUNABLES', None)
    done = subprocess.run(
        [sys.executable, '-c', WORKER, *args],
        env={**env, **settings},
        capture_output=True,
        text=True,
        check=True,
    )
    return done.stderr.count('Arena ')


@unittest.skipUnless(platform.libc_ver()[0] == 'glibc', 'Needs glibc')
class ArenaTest(unittest.TestCase):
    def test_threads_share_one(self):
        self.assertGreater(arenas(), 1)
        self.assertEqual(1, arenas('tuned'))

    def test_an_operators_limit_stands(self):
        self.assertEqual(3, arenas('tuned', MALLOC_ARENA_MAX='3'))
        self.assertEqual(
            3, arenas('tuned', GLIBC_TUNABLES='glibc.malloc.arena_max=3')
        )


class CollectorTest(unittest.TestCase):
    def test_what_was_loaded_at_the_start_is_not_scanned_again(self):
        script = (
            'import gc; from nova_saferaces.scheduler import memory; '
            'loaded = []; memory.collect_less_often(); '
            'print(any(each is loaded for each in gc.get_objects()))'
        )
        said = subprocess.check_output([sys.executable, '-c', script])
        self.assertEqual(b'False', said.strip())
