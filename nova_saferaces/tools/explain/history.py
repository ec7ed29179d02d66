"""Finds what was recorded of a server or a request, and puts it into rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
import datetime
import uuid

from oslo_utils import uuidutils
import sqlalchemy as sa

from nova_saferaces import errors
from nova_saferaces.cloud import servers
from nova_saferaces.cloud.cells import AllCells
from nova_saferaces.cloud.cells import Node
from nova_saferaces.db import decisions
from nova_saferaces.db import schema
from nova_saferaces.tools.explain.account import Row

_MOST = 20
_PATHS = {
    'index': 'from the provider index',
    'query': "from placement's query",
    'nova': "by Nova's own code",
}


def as_request_id(text: str) -> str | None:
    prefix, _, rest = text.strip().lower().partition('-')
    is_one = prefix == 'req' and uuidutils.is_uuid_like(rest)
    return f'req-{uuid.UUID(rest)}' if is_one else None


def as_uuid(text: str) -> str | None:
    text = text.strip()
    return str(uuid.UUID(text)) if uuidutils.is_uuid_like(text) else None


def server_named(cells: AllCells, name: str) -> str:
    """A deleted server counts only if no live one has the name."""
    table = servers.INSTANCES
    query = sa.select(table.c.uuid, table.c.display_name, table.c.deleted)
    rows = cells.rows(query.where(table.c.display_name == name))
    # MySQL's comparison ignores case.
    rows = [row for row in rows if row.display_name == name]
    found = {r.uuid for r in rows if not r.deleted} or {r.uuid for r in rows}
    if len(found) == 1:
        return found.pop()
    if found:
        raise errors.Failure(
            f'{len(found)} servers are named {name!r}; give a UUID, such as '
            f'{min(found)}'
        )
    doubt = ''.join(f', but {cause}' for cause in cells.down.values())
    raise errors.Failure(f'no server is named {name!r}{doubt}')


def records(**equal: str) -> list[decisions.Record]:
    return (
        decisions.newest(_MOST + 1, **equal) if schema.has_decisions() else []
    )


def was_placed(found: Sequence[decisions.Record]) -> bool:
    """By the last word on it."""
    for each in reversed(found):
        if each.kind in (decisions.DECISION, decisions.UNANSWERED):
            return bool(each.details.get('hosts'))
    return False


def rows(found: Sequence[decisions.Record], top: int) -> Iterator[Row]:
    if len(found) > _MOST:
        yield Row('warning', 'records', detail=f'only the last {_MOST} follow')
    for each in found[-_MOST:]:
        details = each.details
        at = datetime.datetime.fromtimestamp(
            each.created_at / 1000, datetime.timezone.utc
        )
        about = f'{at:%F %T} UTC on {details["service"]}'
        about += f'; server {each.instance_uuid}'
        if each.request_id:
            about += f'; request {each.request_id}'
        if each.kind == decisions.DECISION:
            yield from _of_decision(each, about, top)
        else:
            name, _, reason = (each.verdict or each.kind).partition(': ')
            parts = (about, reason, details['text'])
            yield Row(each.kind, name, detail='; '.join(filter(None, parts)))


def _of_decision(
    record: decisions.Record, about: str, top: int
) -> Iterator[Row]:
    details = record.details
    hosts = [_name(*each) for each in details['hosts']]
    ranking = details['ranking']
    how = _PATHS.get(details['path'], details['path'])
    parts = [about, f'{details["seconds"]} s', details['cause'] or how]
    if hosts and not ranking:
        parts[-1] = 'answered with the claim that was made before'
    yield Row(
        'decision',
        hosts[0] if hosts else details['outcome'],
        detail='; '.join(parts),
    )
    for setback in details['setbacks']:
        yield Row('conflict', 'setback', detail=setback)
    if not ranking:
        return
    for name, count in (*ranking['offered'].items(), *ranking['left']):
        is_partial = ranking['is_shortlist'] and name.startswith(
            ('NUMA', 'Pci')
        )
        detail = 'it tried only the best hosts' if is_partial else None
        yield Row('left', name, count, detail=detail)
    roles = {
        **dict.fromkeys(hosts, 'alternate'),
        **dict.fromkeys(hosts[:1], 'chosen'),
    }
    for place, (host, node, weight) in enumerate(ranking['best']):
        name = _name(host, node)
        if place < top or name in roles:
            yield Row('weighed', name, weight=weight, detail=roles.get(name))


def _name(host: str, node: str) -> str:
    return str(Node('', host, node))
