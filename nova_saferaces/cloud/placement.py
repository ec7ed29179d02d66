"""Nova's placement client, with a deadline on every call.

keystoneauth has no default timeout, and our calls are made under leases.
Nova's client also turns an outage into an empty answer, which we must be
able to tell from "no candidates" or "no allocations".

The [placement] options apply as they do to Nova's client, except that a write
is not sent again while placement may still be working on it.
"""

from __future__ import annotations

from collections.abc import Callable
import copy
import functools
import os
import time
from typing import Any, Dict
import weakref

from keystoneauth1 import adapter as ks_adapter
from keystoneauth1 import exceptions as ks_exc
from keystoneauth1 import loading
from keystoneauth1 import session
from nova.context import RequestContext
from nova.scheduler.client import report
from oslo_config import cfg
import requests
import urllib3

from nova_saferaces import error_messages
from nova_saferaces import errors

CONF = cfg.CONF

Json = Dict[str, Any]

_VERSION = report.CONSUMER_GENERATION_VERSION
# A read that fails sooner than this is tried again.
_PATIENCE = 1.5
_NEVER_CONNECTED = (
    urllib3.exceptions.NewConnectionError,
    urllib3.exceptions.ConnectTimeoutError,
)

_pools: weakref.WeakKeyDictionary[object, tuple[int, session.Session]] = (
    weakref.WeakKeyDictionary()
)


def longest_wait() -> float:
    """Seconds after which nobody here still waits for an ordinary call."""
    return max(CONF.saferaces.placement_timeout, CONF.placement.timeout or 0)


class Client(report.SchedulerReportClient):
    def __init__(self, patience: float = 1, reads_back: bool = False) -> None:
        """Allow `patience` times the configured timeout a call.

        `reads_back` says that the caller looks up what became of a POST that
        raised PlacementUnavailable. One whose connection broke may then be
        retried.
        """
        timeout = CONF.placement.timeout or CONF.saferaces.placement_timeout
        try:
            super().__init__(_adapter(timeout * patience, reads_back))
        except ks_exc.ClientException as error:
            raise _unavailable(error) from error

    def get(self, *args: Any, **kwargs: Any) -> requests.Response:
        give_up = time.monotonic() + _PATIENCE
        while True:
            try:
                return _checked(super().get, *args, **kwargs)
            except errors.PlacementUnavailable:
                if time.monotonic() >= give_up:
                    raise
                time.sleep(_PATIENCE / 3)

    def post(self, *args: Any, **kwargs: Any) -> requests.Response:
        return _checked(super().post, *args, **kwargs)

    def put(self, *args: Any, **kwargs: Any) -> requests.Response:
        return _checked(super().put, *args, **kwargs)

    def delete(self, *args: Any, **kwargs: Any) -> requests.Response:
        return _checked(super().delete, *args, **kwargs)

    def ask(
        self, context: RequestContext, url: str, version: str = _VERSION
    ) -> requests.Response:
        """GET `url` under the request's ID."""
        return self.get(
            url, version=version, global_request_id=context.global_id
        )

    def read(
        self, context: RequestContext, url: str, version: str = _VERSION
    ) -> Json:
        """The JSON at `url`, which must exist."""
        return json_of(self.ask(context, url, version), url)

    def read_or_none(
        self, context: RequestContext, url: str, version: str = _VERSION
    ) -> Json | None:
        """As `read`, but None for a 404."""
        response = self.ask(context, url, version)
        return None if response.status_code == 404 else json_of(response, url)

    def replace(
        self,
        context: RequestContext,
        url: str,
        body: Json,
        version: str = _VERSION,
    ) -> None:
        """PUT `body`, which names the generation that it replaces."""
        response = self.put(
            url, body, version=version, global_request_id=context.global_id
        )
        if response.status_code == 409:
            raise errors.ConcurrentChange()
        if not response:
            raise errors.WriteRefused(' '.join(response.text.split()))


def json_of(response: requests.Response, url: str) -> Json:
    if response.status_code != 200:
        raise errors.PlacementUnavailable(
            f'GET {url}: HTTP {response.status_code}'
        )
    try:
        return response.json()
    except ValueError as error:
        raise errors.PlacementUnavailable(f'GET {url}: not JSON') from error


def _unavailable(error: Exception) -> errors.PlacementUnavailable:
    return errors.PlacementUnavailable(error_messages.of_call(error))


def _checked(
    call: Callable[..., requests.Response], *args: Any, **kwargs: Any
) -> requests.Response:
    try:
        response = call(*args, **kwargs)
    except ks_exc.ClientException as error:
        raise _unavailable(error) from error
    status = response.status_code
    if status >= 500 or status in (401, 403, 408, 429):
        raise errors.PlacementUnavailable(f'HTTP {status}')
    return response


def _adapter(timeout: float, reads_back: bool) -> ks_adapter.Adapter:
    stock = report.report_client_singleton()
    adapter = copy.copy(stock._client)
    pid, pool = _pools.get(stock, (None, None))
    if pool is None or pid != os.getpid():
        # Workers must not share the connections of the process they forked.
        pool = loading.load_session_from_conf_options(CONF, 'placement')
        _pools[stock] = (os.getpid(), pool)
    # Set on the session, the timeout covers getting a token too.
    adapter.session = loading.load_session_from_conf_options(
        CONF,
        'placement',
        auth=adapter.session.auth,
        session=pool.session,
        timeout=timeout,
    )
    adapter.request = functools.partial(_request, adapter.request, reads_back)
    return adapter


def _request(
    send: Callable[..., requests.Response],
    reads_back: bool,
    url: str,
    method: str,
    **kwargs: Any,
) -> requests.Response:
    if CONF.placement.connect_retries is not None:
        # Older releases of the SDK would put their own default first.
        kwargs['connect_retries'] = CONF.placement.connect_retries
    if method == 'GET':
        return send(url, method, **kwargs)
    tries = _WriteTries(may_repeat=reads_back or method != 'POST')
    response = send(
        url,
        method,
        # keystoneauth enters it around each try, and has no other such hook.
        rate_semaphore=tries,
        hooks={'response': tries.note_answer},
        **kwargs,
    )
    is_gone = method == 'DELETE' and response.status_code == 404
    if tries.may_have_landed and not (response.ok or is_gone):
        # Placement may be refusing it only because it was made already.
        raise errors.PlacementUnavailable(f'HTTP {response.status_code}')
    return response


class _WriteTries:
    """Watches keystoneauth retry one write, and stops it when unsafe."""

    def __init__(self, may_repeat: bool) -> None:
        self._may_repeat = may_repeat
        #: Whether a try that failed may have been carried out.
        self.may_have_landed = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if not isinstance(error, requests.RequestException):
            return
        reason = getattr(error.args[0], 'reason', None) if error.args else None
        if isinstance(reason, _NEVER_CONNECTED):
            return
        self.may_have_landed = True
        if isinstance(error, requests.Timeout) or not self._may_repeat:
            raise _unavailable(error) from error

    def note_answer(self, response: requests.Response, **kwargs: Any) -> None:
        if response.status_code == 504:  # A proxy's timeout.
            raise errors.PlacementUnavailable('HTTP 504')
        self.may_have_landed |= response.status_code >= 500
