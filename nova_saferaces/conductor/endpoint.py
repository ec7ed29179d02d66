"""Hands each message to Nova's task manager or to ours, by the mode."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

from nova_saferaces import mode
from nova_saferaces.coordination import service_registry


class ByMode:
    """An RPC endpoint. An operation ends in the mode in which it began."""

    def __init__(self, stock: object, ours: object) -> None:
        self._stock, self._ours = stock, ours

    def __getattr__(self, name: str) -> object:
        found = getattr(self._ours, name)
        if not inspect.ismethod(found):
            return found

        # Nova keeps what it has looked up, so choose only in the call.
        @functools.wraps(found)
        def method(_: ByMode, *args: Any, **kwargs: Any) -> object:
            if not mode.is_shadow():
                return getattr(self._ours, name)(*args, **kwargs)
            with service_registry.working_on(None):
                return getattr(self._stock, name)(*args, **kwargs)

        return types.MethodType(method, self)
