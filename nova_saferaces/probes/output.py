"""The plan and the report, as the user reads them."""

from __future__ import annotations

from collections.abc import Sequence
import dataclasses
import json
import textwrap

import prettytable

from nova_saferaces.probes import catalog
from nova_saferaces.probes import environment
from nova_saferaces.probes import runner

VERDICTS = {
    runner.HELD: 'held',
    runner.RACE: 'RACE SEEN',
    runner.UNKNOWN: 'could not tell',
}


def plan(
    env: environment.Environment, names: Sequence[str], trials: int
) -> str:
    size = env.small
    width = max(map(len, names))
    lines = [
        f'Cloud:  {env.cloud.name}',
        f'Hosts:  {", ".join(host.name for host in env.hosts)}',
        f'Image:  {env.image.name}',
        f'Trials: {trials} of each probe',
        '',
        textwrap.fill(
            f'Probes that boot servers share a temporary project, private '
            f'flavors and placement traits on those hosts, and first boot one '
            f'server on each host; Nova ranks a host last after a build fails '
            f'there. Unless stated, a server has 1 CPU, '
            f'{size["MEMORY_MB"]} MB, {size["DISK_GB"]} GB of disk and no '
            f'network. Each trial creates, then removes:',
            width=79,
        ),
        '',
        *(f'  {n:{width}}  {catalog.PROBES[n].creates}' for n in names),
        '',
        f'All of it is named {env.cleanup.prefix}-*.',
    ]
    return '\n'.join(lines)


def as_table(report: runner.Report) -> str:
    table = prettytable.PrettyTable(['Probe', 'Verdict', 'Wrong', 'Observed'])
    table.align = 'l'
    table.max_width['Observed'] = 50
    for result in report.results.values():
        table.add_row(
            [
                result.probe,
                VERDICTS[result.verdict],
                f'{result.wrong}/{result.trials}',
                result.detail,
            ]
        )
    return table.get_string()


def as_json(report: runner.Report) -> str:
    document = {
        'results': [dataclasses.asdict(r) for r in report.results.values()],
        'leftovers': list(report.leftovers),
    }
    return json.dumps(document, indent=2)
