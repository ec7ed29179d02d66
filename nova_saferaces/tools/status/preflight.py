"""Whether services that read this configuration could be protected."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import metadata

from nova.scheduler.client import report as placement_client
from oslo_config import cfg
from packaging import version

from nova_saferaces import conf
from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces.compat import checks
from nova_saferaces.compat import releases
from nova_saferaces.compat import table
from nova_saferaces.db import schema
from nova_saferaces.tools import connectivity
from nova_saferaces.tools.status import cluster
from nova_saferaces.tools.status import ignored_settings
from nova_saferaces.tools.status import report
from nova_saferaces.tools.status import rights

CONF = cfg.CONF

DATABASE = 'Database'


def local(needs_api_database: bool = False) -> dict[str, list[report.Row]]:
    """By subject, the checks that ask none of Nova's running services."""
    of_nova = nova()
    of_files = configuration(of_nova[0].state != report.PROBLEM)
    if not needs_api_database and _is_a_cells_configuration():
        detail = "no API database, which is right only for a cell's conductor"
        of_database = [report.check('database', report.WARNING, detail)]
    else:
        of_database = report.attempt('database', database)
    return {
        'Nova': of_nova,
        'Configuration': of_files,
        DATABASE: of_database,
        'Placement': report.attempt('placement', lambda: [placement()]),
    }


def _is_a_cells_configuration() -> bool:
    try:
        return bool(
            CONF.database.connection and not CONF.api_database.connection
        )
    except cfg.Error:
        return False  # The database check names the cause.


def nova() -> list[report.Row]:
    """One row on its names and signatures, and one if any code is unknown."""
    installed = metadata.version('nova')
    results: list[checks.Result] = []
    if not (differences := releases.too_old()):
        results += checks.compare(table.ROWS, _switches())
        differences = checks.differences(results)
    state, detail = report.OK, None
    if differences:
        state, detail = report.PROBLEM, f'its internals differ: {differences}'
    elif releases.is_newer_than_tested():
        state = report.WARNING
        detail = (
            f'newer than Nova {releases.NEWEST_TESTED}, the last one tested'
        )
    rows = [report.check('nova', state, detail, installed)]
    if unknown := checks.unknown_bodies(results):
        rows.append(report.check('patches', report.WARNING, unknown))
    return rows


def _switches() -> conf.Switches | None:
    try:
        return conf.Switches.read()
    except (cfg.Error, ValueError):
        return None  # `configuration` names the bad value.


def configuration(nova_fits: bool) -> list[report.Row]:
    findings = ignored_settings.find(CONF)
    try:
        conf.check(CONF)
        if nova_fits:  # Otherwise our subclasses may fail to import.
            from nova_saferaces.scheduler import loading

            loading.scheduler_classes()
        findings += _idle_switches()
    except errors.StartupRefused as refusal:
        findings.append(
            (report.PROBLEM, error_messages.one_line(refusal.cause))
        )
    if all(state != report.PROBLEM for state, _ in findings):
        verb = 'turns' if conf.is_enabled(CONF) else 'does not turn'
        findings.insert(0, (report.OK, f'{verb} the plugin on'))
    return [report.check('configuration', *finding) for finding in findings]


def _idle_switches() -> Iterator[ignored_settings.Finding]:
    for switches in conf.SWITCHES.values():
        for switch in switches:
            if CONF.saferaces[switch.name] and not conf.is_on(switch.name):
                yield (
                    report.WARNING,
                    f'{switch.name} is off, since a switch that it needs is',
                )


def database() -> list[report.Row]:
    connectivity.api_database()
    found = schema.version()
    lost = schema.missing()
    state, detail = report.OK, None
    if lost:
        state = report.PROBLEM
        detail = f'lacks {", ".join(lost)}: run "nova-saferaces db sync"'
    elif not found:
        detail = f'the first protected service creates version {schema.HEAD}'
    elif found < schema.HEAD:
        detail = (
            f'a service whose user may create tables upgrades it to '
            f'{schema.HEAD}; otherwise run "nova-saferaces db sync"'
        )
    return [
        rights.check(bool(found) and not lost),
        *report.attempt('galera', cluster.check),
        report.check('schema', state, detail, found),
    ]


def placement() -> report.Row:
    newest = connectivity.placement()['max_version']
    needed = placement_client.SAME_SUBTREE_VERSION
    if version.Version(newest) < version.Version(needed):
        detail = f'microversion {needed} is needed'
        return report.check('placement', report.PROBLEM, detail, newest)
    return report.check('placement', report.OK, version=newest)
