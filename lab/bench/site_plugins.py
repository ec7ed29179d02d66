"""A site's own filter and weigher, which declare nothing."""

from __future__ import annotations

from typing import Any

from nova.scheduler import filters
from nova.scheduler import weights


class SiteFilter(filters.BaseHostFilter):
    def host_passes(self, host_state: Any, spec_obj: Any) -> bool:
        return not host_state.host.endswith('99')


class SiteWeigher(weights.BaseHostWeigher):
    def _weigh_object(self, host_state: Any, weight_properties: Any) -> float:
        return -host_state.num_instances


def all_filters() -> list[type]:
    return [*filters.all_filters(), SiteFilter]
