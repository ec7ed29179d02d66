"""Lays out an audit's findings for a person: by cause, and then a summary."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
import re
import shutil

from nova_saferaces.cmd import text
from nova_saferaces.error_messages import unquoted
from nova_saferaces.tools.audit import findings
from nova_saferaces.tools.audit.findings import Finding
from nova_saferaces.tools.audit.labels import UUID
from nova_saferaces.tools.audit.labels import Label

_WIDEST = 100
# Of one cause, unless the operator has asked for its kind.
_MOST_SHOWN = 10


def lines(
    found: Sequence[Finding],
    labels: Mapping[str, Label],
    kinds: Sequence[str],
    pasteable: Callable[[str], str],
) -> Iterator[str]:
    width = min(shutil.get_terminal_size().columns, _WIDEST)
    causes: dict[tuple[str, str], list[Finding]] = {}
    for each in found:
        causes.setdefault((each.kind, each.problem), []).append(each)
    for (kind, problem), some in causes.items():
        yield from text.lines(f'{problem} ({kind}: {len(some)})', width)
        shown = some if kinds else some[:_MOST_SHOWN]
        shared = len({each.remedy for each in some}) == 1
        for each in shown:
            yield from text.lines(_title(each, labels), width, '  ')
            yield from text.lines(
                _named(each.evidence, labels), width, ' ' * 6
            )
            if not shared:
                yield from text.lines(pasteable(_remedy(each)), width, ' ' * 6)
        if hidden := len(some) - len(shown):
            more = f'And {hidden} more, which --kind {kind} lists.'
            yield from text.lines(more, width, '  ')
        if shared:
            yield from text.lines(pasteable(_remedy(some[0])), width, '  ')
        yield ''
    yield from text.lines(
        pasteable(_summary(found, len(causes), labels, kinds)), width
    )


def _title(finding: Finding, labels: Mapping[str, Label]) -> str:
    if label := labels.get(finding.subject):
        name, project = map(unquoted, label)
        return f'{name} of project {project}, {finding.subject}'
    return finding.subject


def _named(evidence: str, labels: Mapping[str, Label]) -> str:
    def name(found: re.Match[str]) -> str:
        label = labels.get(found[0])
        return f'{unquoted(label.name)} ({found[0]})' if label else found[0]

    return UUID.sub(name, evidence)


def _remedy(finding: Finding) -> str:
    who = 'Repair will' if finding.repairable else 'For you'
    return f'{who}: {finding.remedy}'


def _summary(
    found: Sequence[Finding],
    causes: int,
    labels: Mapping[str, Label],
    kinds: Sequence[str],
) -> str:
    if not found:
        return 'No findings.'
    projects = {
        labels[f.subject].project for f in found if f.subject in labels
    }
    repairable = sum(each.repairable for each in found)
    summary = (
        f'Findings: {len(found)}. Causes: {causes}. '
        f'Projects: {len(projects)}. For you: {len(found) - repairable}. '
        f'For repair: {repairable}.'
    )
    only = ''.join(f' --kind {kind}' for kind in kinds)
    return summary + f' "{findings.REPAIR}{only}"' * bool(repairable)
