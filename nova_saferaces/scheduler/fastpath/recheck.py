"""Has placement confirm a provider of a predicted candidate.

A change of traits or inventory raises a provider's generation. Reading that
costs far less than an `in_tree` query, on a cloud of any size.
"""

from __future__ import annotations

from nova.context import RequestContext

from nova_saferaces import errors
from nova_saferaces.scheduler.fastpath import providers


def current(
    context: RequestContext,
    uuid: str,
    last: providers.Provider,
    has_aggregates: bool,
    is_claimed: bool,
) -> providers.Provider:
    """Its aggregates are read only if the request `has_aggregates`.

    Raises ConcurrentChange if it is gone, or is in another tree.
    """
    reading, root = providers.Reading(context), last['root_provider_uuid']
    if uuid != root or not (has_aggregates or is_claimed):
        body = reading.about(uuid)
        generation = body['generation']
        if body['root_provider_uuid'] != root:
            raise errors.ConcurrentChange()
    if has_aggregates:  # Before microversion 1.19 they raise no generation.
        body = reading.about(uuid, '/aggregates')
        generation = body['resource_provider_generation']
        last = {**last, 'aggregates': body['aggregates']}
    if is_claimed:  # That raises it too. Its room is left to the next claim.
        return {**last, 'traits': reading.about(uuid, '/traits')['traits']}
    if generation == last['generation']:
        return last
    kept = {'aggregates': last['aggregates'], 'root_provider_uuid': root}
    return reading.provider(uuid, generation, kept)
