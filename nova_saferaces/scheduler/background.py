"""Lets a request wait for placement while it does something else."""

from __future__ import annotations

from collections.abc import Callable
from concurrent import futures
import threading
from typing import Any, TypeVar

from nova_saferaces import errors

T = TypeVar('T')


def start(context: Any, work: Callable[[], T]) -> futures.Future[T]:
    """`work` must only read, and must end by itself."""
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            context.update_store()  # For the request ID in log lines.
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name='placement', daemon=True).start()
    except RuntimeError as error:
        raise errors.PlacementUnavailable(
            f'no thread to ask it: {error}'
        ) from None
    return future
