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
from nova_saferaces.compat import patch_set
from nova_saferaces.db import schema
from nova_saferaces.scheduler import loading
from nova_saferaces.tools import connectivity
from nova_saferaces.tools.status import ignored_settings
from nova_saferaces.tools.status import report
from nova_saferaces.tools.status import rights

CONF = cfg.CONF


def nova() -> report.Row:
    differences = {
        difference: None
        for service in ('api', 'conductor', 'scheduler')
        for difference in patch_set.differences(service)
    }
    state, detail = report.OK, None
    if differences:
        state = report.PROBLEM
        detail = f'its internals differ: {"; ".join(differences)}'
    elif patch_set.is_newer_than_tested():
        state = report.WARNING
        detail = (
            f'newer than Nova {patch_set.NEWEST_TESTED}, the last one tested'
        )
    return report.check('nova', state, detail, metadata.version('nova'))


def configuration(nova_fits: bool) -> list[report.Row]:
    findings = ignored_settings.find(CONF)
    try:
        conf.check(CONF)
        if nova_fits:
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
    is_current = (found or '') >= schema.HEAD
    lost = schema.missing()
    state, detail = report.OK, None
    if lost:
        state = report.PROBLEM
        detail = f'lacks {", ".join(lost)}: run "nova-saferaces db sync"'
    elif not is_current:
        detail = f'the first protected service creates version {schema.HEAD}'
    return [
        rights.check(is_current and not lost),
        report.check('schema', state, detail, found),
    ]


def placement() -> report.Row:
    newest = connectivity.placement()['max_version']
    needed = placement_client.SAME_SUBTREE_VERSION
    if version.Version(newest) < version.Version(needed):
        detail = f'microversion {needed} is needed'
        return report.check('placement', report.PROBLEM, detail, newest)
    return report.check('placement', report.OK, version=newest)
