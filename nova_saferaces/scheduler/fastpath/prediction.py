"""Works out from the index what placement would answer to a query."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
import dataclasses
import itertools
import re
from typing import Dict
from urllib import parse

from nova_saferaces.scheduler.candidates import offers
from nova_saferaces.scheduler.fastpath import providers
from nova_saferaces.scheduler.fastpath.providers import Provider
from nova_saferaces.scheduler.fastpath.providers import Tree

# What one request group takes: {provider: {class: amount}}.
_Share = Dict[str, Dict[str, int]]


@dataclasses.dataclass
class _Group:
    resources: dict[str, int] = dataclasses.field(default_factory=dict)
    required: set[str] = dataclasses.field(default_factory=set)
    forbidden: set[str] = dataclasses.field(default_factory=set)
    #: A provider must be in one aggregate of each.
    member_of: list[set[str]] = dataclasses.field(default_factory=list)
    not_member_of: set[str] = dataclasses.field(default_factory=set)

    def add(self, kind: str, value: str) -> None:
        words = re.sub('^!?in:', '', value).split(',')
        if kind == 'resources':
            pairs = (word.partition(':') for word in words if word)
            self.resources = {name: int(n) for name, _, n in pairs}
        elif kind == 'required':
            for word in value.split(','):
                traits = self.forbidden if word[:1] == '!' else self.required
                traits.add(word[1:] if word[:1] == '!' else word)
        elif value.startswith('!'):
            self.not_member_of.update(words)
        else:
            self.member_of.append(set(words))

    def admits(self, provider: Provider, root: Provider) -> bool:
        """A root's aggregates count for its whole tree."""
        own, roots = provider['aggregates'], root['aggregates']
        return (
            self.forbidden.isdisjoint(provider['traits'])
            and self.not_member_of.isdisjoint(own)
            and self.not_member_of.isdisjoint(roots)
            and (
                not self.member_of
                or all(not each.isdisjoint(roots) for each in self.member_of)
                or all(not each.isdisjoint(own) for each in self.member_of)
            )
        )

    def shares(self, tree: Tree, root: Provider | None) -> Iterator[_Share]:
        """With no `root` it is a numbered group, which one provider serves."""
        able = {u: p for u, p in tree.items() if self.admits(p, root or p)}
        if not root or len(able) == 1:
            for uuid, each in able.items():
                if self.required.issubset(each['traits']) and _has_room(
                    each, self.resources.items()
                ):
                    yield {uuid: dict(self.resources)}
            return
        sources = [
            [uuid for uuid, each in able.items() if _has_room(each, [wanted])]
            for wanted in self.resources.items()
        ]
        for uuids in itertools.product(*sources):
            if not self.required.difference(
                *(able[uuid]['traits'] for uuid in uuids)
            ):
                share: _Share = {}
                for uuid, name in zip(uuids, self.resources):
                    share.setdefault(uuid, {})[name] = self.resources[name]
                yield share


def _has_room(provider: Provider, wanted: Iterable[tuple[str, int]]) -> bool:
    for name, amount in wanted:
        has = provider['resources'].get(name)
        if (
            not has
            or has['used'] + amount > has['capacity']
            or not has['min_unit'] <= amount <= has['max_unit']
            or amount % has['step_size']
        ):
            return False
    return True


class Query:
    def __init__(self, text: str) -> None:
        self._root, self._limit = _Group(), 0
        self._groups: dict[str, _Group] = collections.defaultdict(_Group)
        self._is_understood = True
        for key, value in parse.parse_qsl(text, keep_blank_values=True):
            if found := re.fullmatch(
                '(resources|required|member_of)(.*)', key
            ):
                self._groups[found[2]].add(found[1], value)
            elif key == 'root_required':
                self._root.add('required', value)
            elif key == 'limit':
                self._limit = int(value)
            elif key != 'group_policy':  # That is about two numbered groups.
                self._is_understood = False
        self._names: set[str] = set()
        for each in (self._root, *self._groups.values()):
            self._names.update(each.required, each.forbidden)
            self._names.update(each.not_member_of, *each.member_of)

    def is_modelled(self, index: providers.Index) -> bool:
        """Not if groups compete for a provider, or a class is shared."""
        classes = [n for each in self._groups.values() for n in each.resources]
        return (
            self._is_understood
            and len(self._groups.keys() - {''}) <= 1
            and '' in self._groups
            and all(each.resources for each in self._groups.values())
            and len(classes) == len(set(classes))
            and index.shared_classes.isdisjoint(classes)
            and index.names >= self._names
        )

    def answer(self, trees: Iterable[tuple[str, Tree]]) -> offers.Answer:
        """Each tree gives one candidate before any gives a second."""
        requests: list[offers.AllocationRequest] = []
        summaries: dict[str, offers.ProviderSummary] = {}
        left: Iterable = ((t, self._requests(t, t[root])) for root, t in trees)
        while left:
            this_round, left = left, []
            for tree, rest in this_round:
                if request := next(rest, None):
                    requests.append(request)
                    summaries.update(tree)
                    left.append((tree, rest))
                    if len(requests) == self._limit:
                        return requests, summaries, providers.VERSION
        return requests, summaries, providers.VERSION

    def has(self, request: offers.AllocationRequest, known: Tree) -> bool:
        """Whether it is a candidate. `known` has its providers and root."""
        tree = {uuid: known[uuid] for uuid in request['allocations']}
        root = known[next(iter(tree.values()))['root_provider_uuid']]
        return request in self._requests(tree, root)

    def _requests(
        self, tree: Tree, root: Provider
    ) -> Iterator[offers.AllocationRequest]:
        traits, groups = root['traits'], self._groups
        if not self._root.required.issubset(traits):
            return
        if not self._root.forbidden.isdisjoint(traits):
            return
        each = [g.shares(tree, None if s else root) for s, g in groups.items()]
        for shares in itertools.product(*each):
            request: offers.AllocationRequest
            request = {'allocations': {}, 'mappings': {}}
            for suffix, share in zip(groups, shares):
                request['mappings'][suffix] = list(share)
                for uuid, amounts in share.items():
                    has = request['allocations'].get(uuid)
                    both = {**has['resources'], **amounts} if has else amounts
                    request['allocations'][uuid] = {'resources': both}
            yield request
