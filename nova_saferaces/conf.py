"""The [saferaces] options.

This module imports nothing of Nova's: it is loaded while nova.conf is
parsed, and by oslo-config-generator.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util

from oslo_config import cfg

from nova_saferaces import errors

#: Of the section, the configuration source and its driver.
NAME = 'saferaces'
GROUP = cfg.OptGroup(
    NAME,
    title='nova-saferaces',
    help='Read once "config_source = saferaces" is in [DEFAULT] and '
    '"driver = saferaces" is in this section.',
)


def _switch(name: str, help: str) -> cfg.Opt:
    return cfg.BoolOpt(name, default=True, help=help)


SWITCHES = {
    'api': [
        _switch(
            'serialize_aggregates',
            'API: make aggregate changes one at a time across all workers, '
            "and keep placement's copy of the membership in step.",
        ),
        _switch(
            'admit_quota',
            'API: count requests that are admitted but not yet done against '
            'the quota.',
        ),
    ],
    'conductor': [
        _switch(
            'resend_requests',
            'Conductor: send a timed-out scheduling request again, when only '
            'protected schedulers can receive it. They take it only with '
            'idempotent_claims on.',
        ),
        _switch(
            'release_claims',
            'Conductor: free what a failed build or move had claimed, also '
            'if the claim lands late.',
        ),
        _switch(
            'ensure_retry',
            'Conductor: make sure that every build carries the retry '
            'information a compute host needs to reschedule it.',
        ),
    ],
    'scheduler': [
        _switch(
            'verify_aggregates',
            'Scheduler: check aggregates against the database for every '
            'request, instead of trusting fanout messages.',
        ),
        _switch(
            'private_snapshots',
            "Scheduler: give each request its own copy of every host's "
            'instance list.',
        ),
        _switch(
            'spread_alternates',
            'Scheduler: give each server of a multi-create its own '
            "alternates, its siblings' hosts included. Needs "
            'idempotent_claims.',
        ),
        _switch(
            'count_claims_in_flight',
            'Scheduler: show filters and weighers the claims that compute '
            'hosts have not yet reported. Needs idempotent_claims.',
        ),
        _switch(
            'exhaustive_search',
            'Scheduler: before refusing, look beyond max_placement_results; '
            'notice new cells; pass over unmapped hosts. Needs '
            'idempotent_claims.',
        ),
        _switch(
            'cache_hosts',
            "Scheduler: rebuild a host's state only when its rows change, "
            "and run Nova's own filters and weighers again only for a host "
            'that changed. Needs private_snapshots.',
        ),
    ],
    'scheduler and conductor': [
        _switch(
            'idempotent_claims',
            "Scheduler and conductor: write a request's claims once, all or "
            "nothing, however often it arrives. When off, Nova's own code "
            'chooses hosts and claims them.',
        ),
        _switch(
            'check_groups',
            'Scheduler and conductor: decide for one member of a server '
            'group at a time, counting members that are only claimed. Needs '
            'idempotent_claims.',
        ),
    ],
}

_NEEDS = {
    'cache_hosts': 'private_snapshots',
    'check_groups': 'idempotent_claims',
    'count_claims_in_flight': 'idempotent_claims',
    'exhaustive_search': 'idempotent_claims',
    'spread_alternates': 'idempotent_claims',
}

SETTINGS = [
    cfg.StrOpt(
        'scheduler_driver',
        default='saferaces',
        help='Entry point in the nova.scheduler.driver namespace that '
        'chooses and claims hosts.',
    ),
    cfg.StrOpt(
        'host_manager',
        default='saferaces',
        help='Entry point in the nova.scheduler.host_manager namespace that '
        'keeps the view of the hosts.',
    ),
    cfg.FloatOpt(
        'lease_term',
        default=30,
        min=0.1,
        max=3600,
        help='Seconds after which the lease of a dead process is free. A '
        'live holder renews it three times a term.',
    ),
    cfg.FloatOpt(
        'lease_max_hold',
        default=600,
        min=0.1,
        max=86400,
        help='Seconds after which a live holder stops renewing its lease. '
        'At least lease_term.',
    ),
    cfg.FloatOpt(
        'lease_wait',
        default=120,
        min=0,
        max=86400,
        help='Seconds to wait for a lease. The API then answers 503, and the '
        'scheduler NoValidHost.',
    ),
    cfg.IntOpt(
        'lease_waiters',
        default=4,
        min=1,
        help='How many threads of a process may wait for a lease that one '
        'holder has kept for three seconds; the API answers 503 to further '
        "ones. Also how many may wait for a server group's lease at all; "
        'further ones go on without it.',
    ),
    cfg.FloatOpt(
        'database_wait',
        default=60,
        min=0,
        max=3600,
        help='Seconds for which conductors and schedulers wait for a '
        'database that is unreachable or read-only, before they fail '
        'requests. The API and the commands wait 10 at most.',
    ),
    cfg.FloatOpt(
        'placement_timeout',
        default=30,
        min=0.1,
        max=3600,
        help='Seconds to wait for an answer from placement, unless '
        '[placement] timeout is set. With either, a claim gets one percent '
        'more for each of its servers, and a search for candidates four times '
        'as long.',
    ),
    cfg.IntOpt(
        'claim_attempts',
        default=30,
        min=1,
        help='How often a request starts over on fresh data after a conflict.',
    ),
    cfg.IntOpt(
        'max_search_results',
        default=50000,
        min=1,
        help='The most allocation candidates that a widened search asks '
        'placement for.',
    ),
    cfg.FloatOpt(
        'candidate_reuse',
        default=5,
        min=0,
        max=60,
        help="Seconds after placement's answer for which it serves further "
        'requests of the same shape, on clouds where 50 or more hosts match. '
        'A host that has just gained room or a trait may be overlooked for '
        'that long. On Nova 34, and a cloud of any size, the finding that '
        'all hosts report OWNER_NOVA is kept as long. 0 turns reuse off. '
        'Needs verify_aggregates and count_claims_in_flight.',
    ),
    cfg.BoolOpt(
        'tune_memory',
        default=True,
        help='Scheduler: collect garbage less often and use one malloc arena. '
        "Off leaves Python's garbage collector and glibc's malloc as they "
        'are.',
    ),
    cfg.IntOpt(
        'resend_attempts',
        default=2,
        min=0,
        help='How often the conductor sends a timed-out request again.',
    ),
    cfg.IntOpt(
        'sweep_interval',
        default=30,
        min=1,
        help='Seconds between looks for claims that landed late and for '
        'aggregate changes that did not reach placement.',
    ),
    cfg.StrOpt(
        'periodic_audit',
        default='report',
        choices=[
            ('off', 'Never audit.'),
            ('report', 'Log what the audit finds.'),
            ('repair', 'Also mend what is provable.'),
        ],
        help='What one scheduler at a time does every audit_interval.',
    ),
    cfg.IntOpt(
        'audit_interval',
        default=3600,
        min=1,
        help='Seconds from the end of one periodic audit to the next.',
    ),
    cfg.IntOpt(
        'audit_grace',
        default=3600,
        min=0,
        help='Seconds for which audit and repair leave a recently changed '
        'server, migration or allocation alone.',
    ),
    cfg.PortOpt(
        'metrics_port',
        default=0,
        help='Port on which to serve Prometheus metrics; 0 for none.',
    ),
    cfg.HostAddressOpt(
        'metrics_listen',
        default='127.0.0.1',
        help='Address on which to serve metrics.',
    ),
]

OPTIONS = [
    *(switch for switches in SWITCHES.values() for switch in switches),
    *SETTINGS,
]


def register(conf: cfg.ConfigOpts) -> None:
    conf.register_group(GROUP)
    conf.register_opts(OPTIONS, group=GROUP)


def list_opts() -> list[tuple[cfg.OptGroup, list[cfg.Opt]]]:
    return [(GROUP, OPTIONS)]


def is_enabled(conf: cfg.ConfigOpts) -> bool:
    """Whether a service that reads these files loads the plugin."""
    for source in conf.config_source:
        with contextlib.suppress(cfg.Error, ValueError):
            if conf[source].driver == NAME:
                return True
    return False


def check(conf: cfg.ConfigOpts) -> None:
    """Register the options, and refuse to start on a bad setting."""
    refusal = errors.StartupRefused
    if NAME in conf.config_source and not is_enabled(conf):
        raise refusal(
            'config_source lists saferaces, but the [saferaces] section '
            'does not say "driver = saferaces"'
        )
    register(conf)
    ours = conf.saferaces
    for option in OPTIONS:
        name = f'[saferaces] {option.name}'
        try:
            value = ours[option.dest]
        except (cfg.Error, ValueError) as error:
            raise refusal(f'bad value for {name}: {error}') from None
        if value is None or value != value:  # Left empty, or NaN.
            raise refusal(f'{name} needs a value')
    if ours.lease_max_hold < ours.lease_term:
        raise refusal('[saferaces] lease_max_hold is less than lease_term')
    if ours.metrics_port and not importlib.util.find_spec('prometheus_client'):
        raise refusal(
            '[saferaces] metrics_port needs prometheus-client; install '
            "'nova-saferaces[metrics]'"
        )


@dataclasses.dataclass(frozen=True)
class Switches:
    """The protections that are on, and whose prerequisites are on."""

    admit_quota: bool
    cache_hosts: bool
    check_groups: bool
    count_claims_in_flight: bool
    ensure_retry: bool
    exhaustive_search: bool
    idempotent_claims: bool
    private_snapshots: bool
    release_claims: bool
    resend_requests: bool
    serialize_aggregates: bool
    spread_alternates: bool
    verify_aggregates: bool

    @classmethod
    def read(cls) -> Switches:
        """Call it when a service is built, and not for each request."""
        return cls(**{f.name: is_on(f.name) for f in dataclasses.fields(cls)})


def is_on(switch: str) -> bool:
    """Whether a protection, and what it builds on, is switched on."""
    if switch in _NEEDS and not is_on(_NEEDS[switch]):
        return False
    return bool(cfg.CONF.saferaces[switch])


def switches_of(service: str) -> list[str]:
    return [
        switch.name
        for services, switches in SWITCHES.items()
        if service in services.split()
        for switch in switches
    ]
