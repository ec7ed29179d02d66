"""Builds each protected service, or stops it with one message.

Nova calls these functions where it would call its own classes. Our
subclasses are imported only once the checks have passed, so a Nova that
differs gets a message and not a traceback.
"""

from __future__ import annotations

from importlib import metadata
import sys
from typing import Any, NoReturn

from oslo_config import cfg
from oslo_config import iniparser
from oslo_log import log as logging
from oslo_utils import importutils
from stevedore import named

from nova_saferaces import conf
from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces import metrics
from nova_saferaces import plugin
from nova_saferaces.compat import patch_set
from nova_saferaces.scheduler.fastpath import memory
from nova_saferaces.tools.status import ignored_settings

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

# For any other status, gunicorn would start new workers for ever.
_GUNICORN_BOOT_ERROR = 3


def scheduler_manager(*args: Any, **kwargs: Any) -> Any:
    memory.share_one_arena()  # Nova starts threads before it forks.
    _check('scheduler')
    from nova_saferaces.scheduler import manager

    classes = scheduler_classes()
    _require_tables()
    _log_protections('scheduler')
    return manager.SchedulerManager(*classes, *args, **kwargs)


def scheduler_classes() -> tuple[type, type]:
    """The driver and the host manager that nova.conf names."""
    from nova_saferaces.scheduler import driver
    from nova_saferaces.scheduler import host_manager

    driver_class = _load(
        'nova.scheduler.driver', 'scheduler_driver', driver.Driver
    )
    host_manager_class = _load(
        'nova.scheduler.host_manager', 'host_manager', host_manager.HostManager
    )
    return driver_class, host_manager_class


def conductor_manager(*args: Any, **kwargs: Any) -> Any:
    _check('conductor')
    from nova_saferaces.cloud import cell_list
    from nova_saferaces.conductor import manager
    from nova_saferaces.db import engine

    if engine.is_configured():  # A cell's conductor may have no API database.
        _require_tables()
        cell_list.install(plugin.current_patch)
    _log_protections('conductor')
    return manager.ConductorManager(*args, **kwargs)


def install_api(patch: plugin.Patch) -> None:
    """Have the compute API's router protect itself when it is built.

    The metadata API starts from the same module but builds no such router,
    so it is left alone.
    """
    routes = importutils.import_module('nova.api.openstack.compute.routes')
    router = routes.APIRouterV21
    stock_init = getattr(router.__init__, 'stock', router.__init__)

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            _protect_api(patch)
        except errors.StartupRefused as refusal:
            if 'gunicorn.arbiter' not in sys.modules:
                raise
            print(refusal, file=sys.stderr)
            sys.exit(_GUNICORN_BOOT_ERROR)
        stock_init(self, *args, **kwargs)

    init.stock = stock_init  # type: ignore[attr-defined]
    patch(router, '__init__', init)


def _protect_api(patch: plugin.Patch) -> None:
    from nova.compute import api as compute_api

    if compute_api.AggregateAPI.__module__.startswith('nova_saferaces'):
        return  # /v2 and /v2.1 each build a router.
    _check('api')
    from nova_saferaces.api import aggregates
    from nova_saferaces.api import quota
    from nova_saferaces.cloud import cell_list
    from nova_saferaces.coordination import service_registry

    _require_tables()
    patch(compute_api, 'AggregateAPI', aggregates.AggregateAPI)
    quota.install(patch)
    cell_list.install(patch)
    service_registry.announce_api()
    metrics.start('api')
    _log_protections('api')


def _refuse(cause: str) -> NoReturn:
    # An indented line becomes part of the value above, and may be a secret.
    refusal = errors.StartupRefused(
        cause.partition('\n')[0].partition('\\n')[0]
    )
    if CONF.log_file or CONF.log_dir or CONF.use_syslog or CONF.use_journal:
        LOG.error('%s', refusal)
    raise refusal


def check_settings() -> None:
    if plugin.driver_is_wrong:
        _refuse(
            'config_source lists saferaces, but the [saferaces] section '
            'does not say "driver = saferaces"'
        )
    conf.register(CONF)
    for option in conf.OPTIONS:
        try:
            value = CONF.saferaces[option.dest]
        except (cfg.Error, ValueError) as error:
            _refuse(f'bad value for [saferaces] {option.name}: {error}')
        if value is None or value != value:  # Left empty, or NaN.
            _refuse(f'[saferaces] {option.name} needs a value')
    if CONF.saferaces.lease_max_hold < CONF.saferaces.lease_term:
        _refuse('[saferaces] lease_max_hold is less than lease_term')
    if problem := metrics.problem():
        _refuse(problem)


def _check(service: str) -> None:
    _warn_of_ignored_settings()
    check_settings()
    if problem := patch_set.too_old():
        _refuse(problem)
    differences = patch_set.differences(service)
    if differences:
        _refuse(
            f'the internals of Nova {metadata.version("nova")} differ from '
            f'what this release overrides: {"; ".join(differences)}'
        )
    if patch_set.is_newer_than_tested():
        LOG.warning(
            'nova-saferaces is tested up to Nova %d. The internals that it '
            'relies on still match in Nova %s, so it starts.',
            patch_set.NEWEST_TESTED,
            metadata.version('nova'),
        )


def _warn_of_ignored_settings() -> None:
    try:
        findings = ignored_settings.find(CONF)
    except (OSError, ValueError, iniparser.ParseError):
        return  # A file has changed since Nova read it.
    for _, text in findings:
        LOG.warning('nova-saferaces: %s', text)


def _load(namespace: str, option: str, base: type) -> type:
    name = CONF.saferaces[option]
    setting = f'[saferaces] {option} = {name!r}'

    def on_failure(manager: Any, entry_point: Any, error: Any) -> None:
        _refuse(f'{setting} cannot be imported: {error!r}')

    found = named.NamedExtensionManager(
        namespace,
        [name],
        on_load_failure_callback=on_failure,
        on_missing_entrypoints_callback=lambda names: None,
    )
    if name not in found.names():
        known = ', '.join(sorted(found.entry_points_names()))
        _refuse(f'{setting} is not in {namespace} (installed: {known})')
    loaded = found[name].plugin
    if not (isinstance(loaded, type) and issubclass(loaded, base)):
        _refuse(
            f'{setting} is not a subclass of {base.__module__}.{base.__name__}'
        )
    return loaded


def _require_tables() -> None:
    from nova_saferaces.db import schema

    try:
        schema.ensure()
    except errors.SchemaNotReady as error:
        _refuse(str(error))
    _require_rights()


def _require_rights() -> None:
    from nova.db.api import api as api_db

    from nova_saferaces.db import access
    from nova_saferaces.db import outages

    try:
        with api_db.get_engine().connect() as conn:
            access.try_writes(conn)
    except outages.ERRORS as error:
        cause = error_messages.of_database('the API database', error)
        if error_messages.is_denial(error):
            _refuse(
                f'{cause}; its user needs SELECT, INSERT, UPDATE and DELETE '
                f'on the saferaces_* tables'
            )
        # Nova starts on a database that is read-only or failing over.
        LOG.warning('nova-saferaces cannot check its rights: %s', cause)


def _log_protections(service: str) -> None:
    switches = conf.switches_of(service)
    LOG.info(
        'nova-saferaces %s protects this %s. On: %s. Off: %s.',
        metadata.version('nova-saferaces'),
        service,
        ', '.join(name for name in switches if conf.is_on(name)) or 'none',
        ', '.join(name for name in switches if not conf.is_on(name)) or 'none',
    )
