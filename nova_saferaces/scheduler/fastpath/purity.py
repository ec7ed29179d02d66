"""What the answer of each filter and weigher depends on.

Those that `compat.table` assumes pure look only at the request and one host,
and change at most that host's limits and the list of its candidates. A site's
class may declare what it looks at, if it changes nothing. Any other is asked
about every host, every time.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Callable, Optional, Sequence, TypeVar

from nova import objects
from nova.scheduler import host_manager
from oslo_config import cfg

from nova_saferaces import errors
from nova_saferaces.claims.request import field
from nova_saferaces.compat import fingerprints
from nova_saferaces.compat import releases
from nova_saferaces.scheduler.fastpath import host_state
from nova_saferaces.scheduler.fastpath.host_state import HostState

CONF = cfg.CONF

#: The class attribute in which a site names the HostState attributes it reads.
DECLARATION = 'saferaces_depends_on'

#: One for each host. Hosts with equal keys get the same answer.
#: None: ask about each host.
Keys = Optional[Sequence[Hashable]]
_KeyMaker = Callable[['objects.RequestSpec', Sequence[HostState]], Keys]
S = TypeVar('S')
T = TypeVar('T')

_HINTS_THAT_NAME_SERVERS = ('different_host', 'same_host')


class Shortcuts:
    """Judges the enabled classes once, at start-up."""

    def __init__(self, plugins: Iterable[object]) -> None:
        self._novas: set[type] = set()
        self._makers: dict[type, _KeyMaker | None] = {}
        #: The names of the classes that are not Nova's own, unchanged.
        self.sites: list[str] = []
        #: Those of them that declare nothing.
        self.plain: list[str] = []
        for cls in map(type, plugins):
            if fingerprints.is_known_plugin(cls):
                self._novas.add(cls)
                self._makers[cls] = _KEYS.get(cls.__name__)
                continue
            self.sites.append(cls.__name__)
            if DECLARATION in vars(cls):  # A subclass may read more.
                self._makers[cls] = _by(*_declared(cls))
            else:
                self.plain.append(cls.__name__)

    def is_novas(self, plugin: object) -> bool:
        return type(plugin) in self._novas

    def are_all_novas(self, plugins: Iterable[object]) -> bool:
        """These, and all that were enabled at start-up."""
        return not self.sites and all(map(self.is_novas, plugins))

    def keys(
        self, plugin: object, spec: objects.RequestSpec, hosts: list[HostState]
    ) -> Keys:
        maker = self._makers.get(type(plugin))
        return maker(spec, hosts) if maker and are_cached(hosts) else None


def _declared(cls: type) -> Sequence[str]:
    names = vars(cls)[DECLARATION]
    known = [*vars(host_manager.HostState('', '', None)), 'service', 'stats']
    if not isinstance(names, (tuple, list)) or any(
        name not in known for name in names
    ):
        raise errors.StartupRefused(
            f'{cls.__name__}.{DECLARATION} is {names!r}; it must be a tuple '
            f'of names of HostState attributes'
        )
    return names


def are_cached(hosts: Iterable[object]) -> bool:
    """Only the cache's states have keys. Any caller may bring others."""
    return set(map(type, hosts)) <= {HostState}


def ask(
    question: Callable[[list[S]], Iterable[T]], hosts: list[S], keys: Keys
) -> list[T]:
    """Each host's answer, from asking about one host for each key."""
    if keys is None:
        return list(question(hosts))
    samples = dict(zip(keys, hosts))
    answers = dict(zip(samples, question(list(samples.values()))))
    return list(map(answers.__getitem__, keys))


def is_costly(plugin: object, spec: objects.RequestSpec) -> bool:
    """Whether it is a filter that takes a millisecond or so for each host."""
    reason = _COSTLY.get(type(plugin).__name__)
    return bool(reason and reason(spec))


def multiplier_keys(hosts: list[HostState]) -> Keys:
    """Equal for hosts on which Nova's weighers have the same multipliers."""
    lists = [host._peek('aggregates') for host in hosts]
    matter = {
        number
        for number, each in {id(a): a for some in lists for a in some}.items()
        if any(name.endswith('_multiplier') for name in each.metadata)
    }
    if not matter:
        return [None] * len(hosts)
    return [frozenset(matter.intersection(map(id, some))) for some in lists]


def servers_of_interest(spec: objects.RequestSpec) -> frozenset[str] | None:
    """The only instances that Nova's would look for; None if any matters."""
    hints = field(spec, 'scheduler_hints') or {}
    specs = field(spec.flavor, 'extra_specs') or ()
    if (
        'query' in hints
        or releases.weighs_images()
        or any('instances' in name.split(':') for name in specs)
    ):
        return None
    members = field(field(spec, 'instance_group'), 'members') or ()
    named = (hints.get(name, ()) for name in _HINTS_THAT_NAME_SERVERS)
    return frozenset(members).union(*named)


def _by(*names: str, unless: Callable[..., object] | None = None) -> _KeyMaker:
    def keys(spec: objects.RequestSpec, hosts: Sequence[HostState]) -> Keys:
        if unless and unless(spec):
            return None
        columns = [host_state.identify(hosts, name) for name in names]
        return list(zip(*columns)) if names else [None] * len(hosts)

    return keys


def _asks_for_capabilities(spec: objects.RequestSpec) -> bool:
    return any(
        ':' not in name or name.startswith(('capabilities:', 'hw:maxphysaddr'))
        for name in field(spec.flavor, 'extra_specs') or ()
    )


def _by_threads(spec: objects.RequestSpec, hosts: Sequence[HostState]) -> Keys:
    if field(spec, 'numa_topology'):
        return None
    found = (host._peek('numa_topology') for host in hosts)
    return [each.has_threads if each else None for each in found]


def _by_devices(spec: objects.RequestSpec, hosts: Sequence[HostState]) -> Keys:
    found = (host._peek('pci_stats') for host in hosts)
    return [sum(p['count'] for p in s.pools) if s else 0 for s in found]


_COSTLY: dict[str, Callable[[objects.RequestSpec], object]] = {
    'NUMATopologyFilter': lambda spec: field(spec, 'numa_topology'),
    'PciPassthroughFilter': lambda spec: field(
        field(spec, 'pci_requests'), 'requests'
    ),
}
_AGGREGATES = _by('aggregates')
_GROUP = _by(unless=lambda spec: field(spec, 'instance_group'))

# A class of Nova's that is not here is asked about each host.
_KEYS: dict[str, _KeyMaker] = {
    'AggregateImagePropertiesIsolation': _AGGREGATES,
    'AggregateInstanceExtraSpecsFilter': _AGGREGATES,
    'AggregateMultiTenancyIsolation': _AGGREGATES,
    'AggregateTypeAffinityFilter': _AGGREGATES,
    'ComputeCapabilitiesFilter': _by(unless=_asks_for_capabilities),
    'ImagePropertiesFilter': _by(
        'hypervisor_version', 'cpu_info', 'supported_instances'
    ),
    'NUMATopologyFilter': _by_threads,
    'PciPassthroughFilter': _by(unless=_COSTLY['PciPassthroughFilter']),
    'ServerGroupAffinityFilter': _GROUP,
    'ServerGroupAntiAffinityFilter': _GROUP,
    'CrossCellWeigher': _by('cell_uuid'),
    'ImagePropertiesWeigher': _by(unless=lambda _: releases.weighs_images()),
    'MetricsWeigher': _by(unless=lambda _: CONF.metrics.weight_setting),
    'PCIWeigher': _by_devices,
    'ServerGroupSoftAffinityWeigher': _GROUP,
    'ServerGroupSoftAntiAffinityWeigher': _GROUP,
}
