"""Deals out alternate hosts, so that failed builds do not all meet again."""

from __future__ import annotations

import collections
from collections.abc import Sequence
import dataclasses
from typing import Any

from nova_saferaces import conf
from nova_saferaces.scheduler.candidates import offers


@dataclasses.dataclass
class Choice:
    """One server's host and alternates, each with its candidate."""

    instance_uuid: str
    options: list[tuple[Any, Any]]
    demand: dict[str, Any]

    @property
    def host(self) -> Any:
        return self.options[0][0]

    @property
    def candidate(self) -> Any:
        return self.options[0][1]


def deal(
    choices: Sequence[Choice],
    ranked: Sequence[Any],
    room: offers.Room,
    count: int,
) -> None:
    """Give each choice up to `count` alternates in its own cell."""
    spread = conf.is_on('spread_alternates')
    chosen = {choice.host.uuid for choice in choices}
    decks: dict[str, collections.deque[tuple[Any, Any]]] = (
        collections.defaultdict(collections.deque)
    )
    enough = len(choices) * (count + 1)
    short = {choice.host.cell_uuid for choice in choices}
    for host in ranked:
        if host.cell_uuid in short and (spread or host.uuid not in chosen):
            deck = decks[host.cell_uuid]
            candidate = room.first_fit(host.allocation_candidates)
            if candidate:
                deck.append((host, candidate))
            if len(deck) == enough:
                short.remove(host.cell_uuid)
        if not short:
            break
    # All first alternates are dealt before any second one.
    for _ in range(count):
        for choice in choices:
            deck = decks[choice.host.cell_uuid]
            has = {host.uuid for host, _ in choice.options}
            option = next((o for o in deck if o[0].uuid not in has), None)
            if option:
                choice.options.append(option)
                if spread:
                    deck.remove(option)
                    deck.append(option)
