"""Keeps a worker's index of providers current.

One worker of a scheduler reads placement, for as long as it lives, and hands
the index to the others through a temporary file.
"""

from __future__ import annotations

import fcntl
import marshal
import math
import os
import struct
import time
import zlib

from nova import context as nova_context
from nova.scheduler.host_manager import HostManager
from oslo_log import log as logging

from nova_saferaces import error_messages
from nova_saferaces import mode
from nova_saferaces import threads
from nova_saferaces.cloud import cells
from nova_saferaces.db import outages
from nova_saferaces.scheduler import workers
from nova_saferaces.scheduler.aggregates import View
from nova_saferaces.scheduler.fastpath import providers

LOG = logging.getLogger(__name__)

# Seconds between readings: more on a large cloud, so that they take the same
# small share of placement's time.
_USUAL_PAUSE, _LONGEST_PAUSE = 10, 30
_PAUSE_A_TREE = 0.003
# When the index was read, and its length and checksum.
_HEADER = struct.Struct('dQI')


class Keeper:
    """Make it before the workers fork."""

    def __init__(self, manager: HostManager, max_age: float) -> None:
        self._manager, self._max_age = manager, max_age
        self._index: providers.Index | None = None
        self._reader = providers.Reader()
        self._thread = threads.OneAtATime('provider index')
        # Without a file, each worker reads for itself.
        self._file = workers.shared_file(self)

    def start(self) -> None:
        self._thread.start(self._keep)

    def current(self, view: View) -> providers.Index | None:
        """None if it is too old, or older than Nova's aggregates."""
        self._load()
        index = self._index
        if not index or time.monotonic() - index.read_at > self._max_age:
            return None
        return index if index.view_digest == view.digest else None

    def refresh(self) -> providers.Index:
        context = nova_context.get_admin_context()
        with outages.not_waiting(), cells.in_background():
            with self._manager.current_view() as view:
                assert view
                self._index = index = self._reader.read(context, view)
        if self._file:
            body = marshal.dumps(tuple(index))
            header = _HEADER.pack(index.read_at, len(body), zlib.crc32(body))
            os.pwrite(self._file.fileno(), header + body, 0)
        return index

    def _keep(self) -> None:
        due = -math.inf
        while True:
            began = time.monotonic()
            try:
                is_due = began >= due and not mode.is_shadow()
                if is_due and self._is_the_reader():
                    for_size = len(self.refresh().trees) * _PAUSE_A_TREE
                    pause = min(_USUAL_PAUSE, self._max_age / 2)
                    pause = max(pause, min(for_size, _LONGEST_PAUSE))
                    due = time.monotonic() + pause
                self._load()  # Or the next request would.
            except Exception as error:
                cause = error_messages.describe(error)
                LOG.warning('Cannot refresh the provider index: %s', cause)
                # A placement that is slow must not be kept busy.
                took = time.monotonic() - began
                due = began + took + min(_USUAL_PAUSE + 4 * took, 600)
            time.sleep(1)

    def _is_the_reader(self) -> bool:
        try:
            if self._file:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, (BlockingIOError, PermissionError))
        return True

    def _load(self) -> None:
        if not self._file:
            return
        header = os.pread(self._file.fileno(), _HEADER.size, 0)
        if len(header) < _HEADER.size:
            return
        read_at, length, checksum = _HEADER.unpack(header)
        if not self._index or read_at > self._index.read_at:
            body = os.pread(self._file.fileno(), length, _HEADER.size)
            if zlib.crc32(body) == checksum:  # Or it is being written.
                self._index = providers.Index(*marshal.loads(body))
