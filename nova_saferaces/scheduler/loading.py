"""Finds the driver and the host manager that nova.conf names."""

from __future__ import annotations

from typing import TypeVar

from oslo_config import cfg
from stevedore import named

from nova_saferaces import errors
from nova_saferaces.scheduler import driver
from nova_saferaces.scheduler import host_manager

T = TypeVar('T')


def scheduler_classes() -> tuple[
    type[driver.Driver], type[host_manager.HostManager]
]:
    return (
        _load('nova.scheduler.driver', 'scheduler_driver', driver.Driver),
        _load(
            'nova.scheduler.host_manager',
            'host_manager',
            host_manager.HostManager,
        ),
    )


def _load(namespace: str, option: str, base: type[T]) -> type[T]:
    name = cfg.CONF.saferaces[option]
    setting = f'[saferaces] {option} = {name!r}'

    def on_failure(manager: object, entry: object, error: Exception) -> None:
        raise errors.StartupRefused(f'{setting} cannot be imported: {error!r}')

    found = named.NamedExtensionManager(
        namespace,
        [name],
        on_load_failure_callback=on_failure,
        on_missing_entrypoints_callback=lambda names: None,
    )
    if name not in found.names():
        known = ', '.join(sorted(found.entry_points_names()))
        raise errors.StartupRefused(
            f'{setting} is not in {namespace} (installed: {known})'
        )
    loaded = found[name].plugin
    if not (isinstance(loaded, type) and issubclass(loaded, base)):
        raise errors.StartupRefused(
            f'{setting} is not a subclass of {base.__module__}.{base.__name__}'
        )
    return loaded
