"""Sets a worker's garbage collector and allocator for a large host cache."""

from __future__ import annotations

import ctypes
import gc
import os

# A request makes a dozen short-lived objects for each host. At Python's 700,
# they set off a scan of the whole heap every few requests.
_OBJECTS_BETWEEN_COLLECTIONS = 50000
_M_ARENA_MAX = -8  # From glibc's malloc.h.


def collect_less_often() -> None:
    if 0 < gc.get_threshold()[0] < _OBJECTS_BETWEEN_COLLECTIONS:
        # Nova's objects are cycles, and cached ones die old: the older
        # generations must not be left a hundred times as long.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, 1, 1)
        gc.freeze()  # Nova's modules, which are most of the heap.


def share_one_arena() -> None:
    """Or each of glibc's arenas grows to the largest request it has served.

    Python's threads allocate one at a time, so they need no more. Arenas
    that exist stay in use: call this before any thread starts.
    """
    if 'MALLOC_ARENA_MAX' in os.environ:
        return
    if 'glibc.malloc.arena_max' in os.environ.get('GLIBC_TUNABLES', ''):
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, 'gnu_get_libc_version'):
        libc.mallopt(_M_ARENA_MAX, 1)
