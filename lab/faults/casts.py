"""Lose or hold back the casts that carry operations, one for each fault."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
import contextlib
import json
import threading
import time

from lab.faults import history as hist

TO_CONDUCTORS = """schedule_and_build_instances migrate_server
live_migrate_instance rebuild_instance unshelve_instance""".split()
TO_HOSTS = """build_and_run_instance terminate_instance soft_delete_instance
prep_resize resize_instance live_migration rebuild_instance confirm_resize
revert_resize shelve_instance shelve_offload_instance
unshelve_instance""".split()
# By oslo.messaging's namespace and method.
NAMES: dict[tuple[str | None, str], str] = {
    **{('compute_task', name): f'conductor {name}' for name in TO_CONDUCTORS},
    **{(None, name): f'host {name}' for name in TO_HOSTS},
}

# Seconds. An evacuation is ended after a quarter of recovery_wait.
DELAY = 3.0
# A late cast follows its fence by AFTER_FENCE, or comes after LATEST anyway.
AFTER_FENCE = 2.0
LATEST = 80.0
# A fault waits this long for each time that a cast has been struck before,
# so that the rare casts get their share.
PATIENCE = 4.0


class Casts:
    def __init__(
        self, history: hist.History, is_fenced: Callable[[str], bool]
    ) -> None:
        self._history = history
        self._is_fenced = is_fenced
        self._lock = threading.Lock()
        self._waiting: list[hist.Fault] = []
        self._struck: collections.Counter[tuple[str, str]]
        self._struck = collections.Counter()

    @contextlib.contextmanager
    def inflicting(self, fault: hist.Fault) -> Iterator[None]:
        with self._lock:
            self._waiting.append(fault)
        try:
            yield
        finally:
            with self._lock:
                self._waiting.remove(fault)

    def strike(self, body: bytes) -> hist.Cast | None:
        """Record what is to become of this message, if anything."""
        if not self._waiting or b'"oslo.message"' not in body:
            return None
        message = json.loads(json.loads(body)['oslo.message'])
        name = NAMES.get((message.get('namespace'), message.get('method')))
        if name is None or '_reply_q' in message:
            return None
        now = time.time()
        with self._lock:
            for fault in self._waiting:
                wait = PATIENCE * self._struck[fault.kind, name]
                if not fault.hits and now >= fault.started + wait:
                    self._struck[fault.kind, name] += 1
                    request = message['_context_request_id']
                    cast = hist.Cast(now, fault.kind, name, request)
                    self._history.casts.append(cast)
                    fault.hits, fault.detail = 1, f'{name} {request}'
                    return cast
        return None

    def hold(self, cast: hist.Cast) -> None:
        """Return when it is time to deliver a delayed or a late cast."""
        if cast.fate == hist.DELAY:
            time.sleep(DELAY)
        else:
            # Faults stop the recovery's clock, so no fixed time would do.
            deadline = cast.at + LATEST
            while time.time() < deadline and not self._is_fenced(cast.request):
                time.sleep(1)
            time.sleep(AFTER_FENCE)
        cast.released = time.time()
