"""Builds each protected service, or stops it with one message.

Nova calls these functions where it would call its own classes. Our
subclasses are imported only once the checks have passed, so a Nova that
differs gets a message and not a traceback.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
import contextlib
from importlib import metadata
import sys
from typing import Any

from oslo_config import cfg
from oslo_config import iniparser
from oslo_log import log as logging

from nova_saferaces import conf
from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces import metrics
from nova_saferaces import mode
from nova_saferaces.compat import checks
from nova_saferaces.compat import patches
from nova_saferaces.compat import releases
from nova_saferaces.compat import table
from nova_saferaces.scheduler import memory
from nova_saferaces.tools.status import ignored_settings

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

# For any other status, gunicorn would start new workers for ever.
_GUNICORN_BOOT_ERROR = 3


def scheduler_manager(*args: Any, **kwargs: Any) -> object:
    with _starting('scheduler'):
        if CONF.saferaces.tune_memory:
            memory.share_one_arena()  # Nova starts threads before it forks.
        from nova_saferaces.scheduler import loading
        from nova_saferaces.scheduler import manager
        from nova_saferaces.tools.audit import mending
        from nova_saferaces.tools.audit import periodic
        from nova_saferaces.tools.status import service_count

        classes = loading.scheduler_classes()
        _require_tables()
    tasks = periodic.Auditor().run_if_due, service_count.Counter().run
    return manager.SchedulerManager(
        *classes, tasks, mending.mend, *args, **kwargs
    )


def conductor_manager(*args: Any, **kwargs: Any) -> object:
    with _starting('conductor'):
        from nova_saferaces.conductor import manager
        from nova_saferaces.db import engine

        if engine.is_configured():  # A cell's conductor may have none.
            _require_tables()
    return manager.ConductorManager(*args, **kwargs)


def api_router(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Protects the compute API. The metadata API builds no such router."""
    if 'api' not in patches.protected:  # /v2 and /v2.1 each build one.
        with _starting('api'):
            from nova_saferaces.api import admission
            from nova_saferaces.coordination import service_registry

            _require_tables()
        admission.forget_limits()
        service_registry.announce_api()
        metrics.start('api')
    stock(*args, **kwargs)


@contextlib.contextmanager
def _starting(service: str) -> Iterator[None]:
    """Check Nova and its settings, run the block, and patch Nova."""
    try:
        _check(service)
        yield
    except errors.StartupRefused as refusal:
        logs = CONF.log_file, CONF.log_dir, CONF.use_syslog, CONF.use_journal
        if any(logs):
            LOG.error('%s', refusal)
        if 'gunicorn.arbiter' not in sys.modules:
            raise
        print(refusal, file=sys.stderr)
        sys.exit(_GUNICORN_BOOT_ERROR)
    patches.install(service, conf.Switches.read())
    CONF.register_mutate_hook(mode.on_reload)
    _log_protections(service)


def _check(service: str) -> None:
    _warn_of_ignored_settings()
    conf.check(CONF)
    if problem := releases.too_old():
        raise errors.StartupRefused(problem)
    rows = table.rows_of(service)
    results = list(checks.compare(rows, conf.Switches.read()))
    if differences := checks.differences(results):
        raise errors.StartupRefused(
            f'the internals of Nova {metadata.version("nova")} differ from '
            f'what this release overrides: {differences}'
        )
    if unknown := checks.unknown_bodies(results):
        LOG.warning('nova-saferaces: %s', unknown)
    if releases.is_newer_than_tested():
        LOG.warning(
            'nova-saferaces is tested up to Nova %d. The internals that it '
            'relies on still match in Nova %s, so it starts.',
            releases.NEWEST_TESTED,
            metadata.version('nova'),
        )


def _warn_of_ignored_settings() -> None:
    # A file may have changed since Nova read it.
    with contextlib.suppress(OSError, ValueError, iniparser.ParseError):
        for _, text in ignored_settings.find(CONF):
            LOG.warning('nova-saferaces: %s', text)


def _require_tables() -> None:
    """And the right to write to them."""
    from nova.db.api import api as api_db

    from nova_saferaces.db import outages
    from nova_saferaces.db import schema
    from nova_saferaces.db import tables

    try:
        schema.ensure()
    except errors.SchemaNotReady as error:
        raise errors.StartupRefused(str(error)) from None
    try:
        with api_db.get_engine().connect() as conn:
            tables.try_writes(conn)
    except outages.ERRORS as error:
        cause = error_messages.of_database('the API database', error)
        if error_messages.is_denial(error):
            raise errors.StartupRefused(
                f'{cause}; its user needs SELECT, INSERT, UPDATE and DELETE '
                f'on the saferaces_* tables'
            ) from None
        # Nova starts on a database that is read-only or failing over.
        LOG.warning('nova-saferaces cannot check its rights: %s', cause)


def _log_protections(service: str) -> None:
    switches = conf.switches_of(service)
    if mode.is_shadow():
        text = 'nova-saferaces %s is in shadow mode, and protects nothing'
        LOG.warning(text, metadata.version('nova-saferaces'))
        return
    LOG.info(
        'nova-saferaces %s protects this %s. On: %s. Off: %s.',
        metadata.version('nova-saferaces'),
        service,
        ', '.join(name for name in switches if conf.is_on(name)) or 'none',
        ', '.join(name for name in switches if not conf.is_on(name)) or 'none',
    )
