"""Nova's placement client, with a deadline on every call.

keystoneauth has no default timeout, and our calls are made under leases.
Nova's client also turns an outage into an empty answer, which we must be
able to tell from "no candidates" or "no allocations".
"""

from __future__ import annotations

from collections.abc import Callable
import copy
import functools
import os
import time
from typing import Any
import weakref

from keystoneauth1 import exceptions as ks_exc
from keystoneauth1 import session
from nova.scheduler.client import report
from oslo_config import cfg

CONF = cfg.CONF

# A read that fails sooner than this is tried again.
_PATIENCE = 1.5

_pools: weakref.WeakKeyDictionary[Any, tuple[int, session.Session]] = (
    weakref.WeakKeyDictionary()
)


class Unavailable(Exception):
    """Placement gave no usable answer. A write may still have happened."""


class Client(report.SchedulerReportClient):
    def __init__(self, patience: float = 1) -> None:
        """Allow `patience` times [saferaces] placement_timeout a call."""
        timeout = CONF.saferaces.placement_timeout * patience
        try:
            super().__init__(_adapter(timeout))
        except ks_exc.ClientException as error:
            raise Unavailable(str(error)) from error

    def get(self, *args: Any, **kwargs: Any) -> Any:
        give_up = time.monotonic() + _PATIENCE
        while True:
            try:
                return _checked(super().get, *args, **kwargs)
            except Unavailable:
                if time.monotonic() >= give_up:
                    raise
                time.sleep(_PATIENCE / 3)

    def post(self, *args: Any, **kwargs: Any) -> Any:
        return _checked(super().post, *args, **kwargs)

    def put(self, *args: Any, **kwargs: Any) -> Any:
        return _checked(super().put, *args, **kwargs)

    def delete(self, *args: Any, **kwargs: Any) -> Any:
        return _checked(super().delete, *args, **kwargs)

    def read(self, context: Any, url: str) -> Any:
        """The JSON at `url`, which must exist."""
        response = self.get(
            url,
            version=report.CONSUMER_GENERATION_VERSION,
            global_request_id=context.global_id,
        )
        if response.status_code != 200:
            raise Unavailable(f'GET {url}: HTTP {response.status_code}')
        return response.json()


def _checked(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        response = call(*args, **kwargs)
    except ks_exc.ClientException as error:
        raise Unavailable(str(error)) from error
    status = response.status_code
    if status >= 500 or status in (401, 403, 408, 429):
        raise Unavailable(f'HTTP {status}')
    return response


def _adapter(timeout: float) -> Any:
    stock = report.report_client_singleton()
    adapter = copy.copy(stock._client)
    template = adapter.session
    pid, pool = _pools.get(stock, (None, None))
    if pool is None or pid != os.getpid():
        # Workers must not share the connections of the process they forked.
        pool = session.Session()
        _pools[stock] = (os.getpid(), pool)
    # Set on the session, the timeout covers getting a token too.
    adapter.session = session.Session(
        auth=template.auth,
        session=pool.session,
        verify=template.verify,
        cert=template.cert,
        timeout=timeout,
        split_loggers=True,
    )
    # A write that the SDK sent twice would look refused when it has landed.
    adapter.request = functools.partial(
        adapter.request, connect_retries=0, status_code_retries=0
    )
    return adapter
