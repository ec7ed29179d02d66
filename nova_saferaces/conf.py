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
SHADOW, ENFORCE = MODES = ('shadow', 'enforce')


def _switch(name: str, help: str) -> cfg.Opt:
    return cfg.BoolOpt(name, default=True, help=help)


SWITCHES = {
    'api': [
        _switch(
            'serialize_aggregates',
            'API: make changes to aggregates one at a time across all '
            'workers, and update placement for every node of a host.',
        ),
        _switch(
            'admit_quota',
            'API: count requests that were accepted but are not yet finished '
            'against the quota.',
        ),
    ],
    'conductor': [
        _switch(
            'resend_requests',
            'Conductor: send a scheduling request again if it times out. Only '
            'schedulers that run this plugin with idempotent_claims on '
            'receive it.',
        ),
        _switch(
            'release_claims',
            'Conductor: delete the allocations of a build or move that '
            'failed, even if placement writes them after the failure.',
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
            "request, instead of trusting the API's messages.",
        ),
        _switch(
            'private_snapshots',
            "Scheduler: give each request its own copy of every host's "
            'instance list.',
        ),
        _switch(
            'spread_alternates',
            'Scheduler: give each server of a multi-create its own alternate '
            'hosts, which may be hosts chosen for the other servers. Needs '
            'idempotent_claims.',
        ),
        _switch(
            'count_claims_in_flight',
            'Scheduler: let filters and weighers count servers that have been '
            'scheduled but that their compute hosts have not yet reported. '
            'Needs idempotent_claims.',
        ),
        _switch(
            'exhaustive_search',
            'Scheduler: look beyond max_placement_results before answering '
            'NoValidHost, use new cells without a restart, and skip hosts '
            'that are mapped to no cell. Needs idempotent_claims.',
        ),
        _switch(
            'recover_operations',
            'Scheduler: finish or end the boots, deletes and moves that a '
            'dead service or a lost message has interrupted. When off, they '
            'are only reported.',
        ),
        _switch(
            'cache_hosts',
            "Scheduler: keep each host's state until its database rows "
            "change, and run Nova's own filters and weighers only once for "
            'hosts that are alike. This affects speed only. Needs '
            'private_snapshots.',
        ),
    ],
    'scheduler and conductor': [
        _switch(
            'idempotent_claims',
            "Scheduler and conductor: write a request's allocations once, all "
            "or nothing, however often the request arrives. When off, Nova's "
            'own code chooses hosts and claims them.',
        ),
        _switch(
            'check_groups',
            'Scheduler and conductor: place the members of a server group one '
            'at a time, and count members that are scheduled but not yet '
            'built. Needs idempotent_claims.',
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
    # With `choices`, a bad value would raise in the handler of SIGHUP.
    cfg.StrOpt(
        'mode',
        default=ENFORCE,
        mutable=True,
        help="enforce, or shadow: Nova's own code then handles every request, "
        'and the schedulers count what the plugin would have done. SIGHUP '
        'changes it.',
    ),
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
        'reads the state of the hosts.',
    ),
    cfg.FloatOpt(
        'lease_term',
        default=30,
        min=0.1,
        max=3600,
        help='A lease is a lock in the API database, on the aggregates, a '
        "project's quota or a server group, for example. This is the number "
        'of seconds after which the lease of a dead process expires. A live '
        'process renews its lease three times in that period.',
    ),
    cfg.FloatOpt(
        'lease_max_hold',
        default=600,
        min=0.1,
        max=86400,
        help='Seconds after which even a live process stops renewing a lease, '
        'so that a hung request cannot block others for ever. At least '
        'lease_term.',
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
        help='How many threads of a process may wait for a lease that has '
        'been held for over three seconds; the API answers 503 to further '
        "requests. Also how many threads may wait for one server group's "
        'lease; further ones go on without it.',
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
    cfg.BoolOpt(
        'causal_reads',
        default=True,
        help="On a Galera cluster, set wsrep_sync_wait on the service's "
        'connections, so that a read waits for a node that lags. Turn it off '
        'only if all reads go to a node that has every commit.',
    ),
    cfg.FloatOpt(
        'placement_timeout',
        default=30,
        min=0.1,
        max=3600,
        help='Seconds to wait for an answer from placement, unless '
        '[placement] timeout is set. With either, writing allocations may '
        'take one percent longer for each server, and a query for allocation '
        'candidates four times as long.',
    ),
    cfg.IntOpt(
        'claim_attempts',
        default=30,
        min=1,
        help='How many times the scheduler starts a request over, with fresh '
        'data, while it conflicts with other requests.',
    ),
    cfg.IntOpt(
        'max_search_results',
        default=50000,
        min=1,
        help='The most allocation candidates that exhaustive_search asks '
        'placement for.',
    ),
    cfg.FloatOpt(
        'candidate_reuse',
        default=60,
        min=0,
        max=60,
        help='On a cloud of 50 hosts or more, the scheduler predicts '
        "placement's allocation candidates from an index of providers. This "
        'is the greatest age, in seconds, at which it uses the index. A host '
        'that has just gained room or a trait may be overlooked for that '
        'long. While the index is older, placement is asked. 0 turns it off. '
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
        help='How many times the conductor sends a scheduling request again '
        'after a timeout.',
    ),
    cfg.IntOpt(
        'sweep_interval',
        default=30,
        min=1,
        help='Seconds between background checks for allocations that '
        'placement wrote after their request had failed, for aggregate '
        'changes that did not reach placement, and for interrupted '
        'operations.',
    ),
    cfg.IntOpt(
        'recovery_wait',
        default=120,
        min=1,
        help='Seconds for which an operation must stand still, while every '
        'service that could have it answers that it does not, before it is '
        'ended or sent again. An evacuation waits a quarter of this.',
    ),
    cfg.StrOpt(
        'periodic_audit',
        default='report',
        choices=[
            ('off', 'Never audit.'),
            ('report', 'Log what the audit finds.'),
            ('repair', 'Also repair what is certain to be wrong.'),
        ],
        help="Whether one of the schedulers compares Nova's records with "
        'placement every audit_interval, as "nova-saferaces audit" does.',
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
    cfg.IntOpt(
        'decision_days',
        default=14,
        min=0,
        max=3650,
        help='Days for which each scheduling decision is kept for '
        '"nova-saferaces explain", and each comparison of shadow mode for '
        '"nova-saferaces status". 0 records none.',
    ),
    cfg.IntOpt(
        'max_decisions',
        default=100000,
        min=1,
        help='The most decisions that are kept, at one for each server and '
        'about 1 KB each. As many comparisons are kept beside them.',
    ),
    cfg.PortOpt(
        'metrics_port',
        default=0,
        help='Port on which to serve Prometheus metrics; 0 for none.',
    ),
    cfg.IntOpt(
        'metrics_port_count',
        default=1,
        min=1,
        max=100,
        help='How many ports, from metrics_port up, to try. Services of one '
        'machine that do not share state_path, as in containers, each need '
        'one.',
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


def mode(conf: cfg.ConfigOpts) -> str:
    """As it is configured, which may be none of MODES."""
    try:
        return str(conf.saferaces.mode).strip().lower()
    except (cfg.Error, ValueError):
        return ''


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
    if mode(conf) not in MODES:
        raise refusal('[saferaces] mode must be shadow or enforce')
    if ours.lease_max_hold < ours.lease_term:
        raise refusal('[saferaces] lease_max_hold is less than lease_term')
    if ours.metrics_port + ours.metrics_port_count > 2**16:
        raise refusal('[saferaces] metrics_port_count goes past port 65535')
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
    recover_operations: bool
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
