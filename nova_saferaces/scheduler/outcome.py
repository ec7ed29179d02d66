"""Counts, logs and records what became of a scheduling request."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
import contextlib
import dataclasses
import time

from nova import exception
from nova import objects
from nova.context import RequestContext
from oslo_config import cfg
from oslo_log import log as logging

from nova_saferaces import error_messages
from nova_saferaces import errors
from nova_saferaces import metrics
from nova_saferaces.claims import request as requests
from nova_saferaces.db import decisions
from nova_saferaces.db import outages
from nova_saferaces.scheduler import rankings
from nova_saferaces.scheduler.scheduling import Scheduling

CONF = cfg.CONF
LOG = logging.getLogger(__name__)

_MOST_SETBACKS = 10


@dataclasses.dataclass
class Outcome:
    context: RequestContext
    instance_uuids: Sequence[str]
    #: For each server, the chosen host and then the alternates.
    selections: Sequence[Sequence[objects.Selection]] = ()
    #: One of `metrics.OUTCOMES`.
    label: str = ''
    cause: str | None = None
    began: float = dataclasses.field(default_factory=time.monotonic)

    def record(
        self,
        path: str,
        made: Mapping[str, rankings.Ranking],
        setbacks: Sequence[str] = (),
    ) -> None:
        metrics.request_ended(self.label, path)
        shared = {
            'filters': CONF.filter_scheduler.enabled_filters,
            'outcome': metrics.OUTCOMES[self.label],
            'cause': self.cause,
            'path': path,
            'seconds': round(time.monotonic() - self.began, 3),
            'setbacks': setbacks[-_MOST_SETBACKS:],
        }
        answers = dict(zip(self.instance_uuids, self.selections))
        for uuid in self.instance_uuids:
            hosts = [
                (s.service_host, s.nodename) for s in answers.get(uuid, ())
            ]
            ranking = vars(made[uuid]) if uuid in made else None
            details = {**shared, 'hosts': hosts, 'ranking': ranking}
            decisions.add(
                decisions.DECISION, self.context.request_id, uuid, details
            )

    def note_error(self, error: Exception) -> None:
        self.label, self.cause = 'error', error_messages.describe(error)


@contextlib.contextmanager
def of_driver(scheduling: Scheduling) -> Iterator[Outcome]:
    """Raises NoValidHost, the one error that Nova's callers clean up after."""
    request = scheduling.request
    outcome = Outcome(request.context, request.instance_uuids)
    try:
        yield outcome
    except Exception as error:
        if not (refusal := _as_refusal(error)):
            outcome.note_error(error)
            raise
        outcome.label, outcome.cause = refusal.label, str(refusal)
        LOG.info(
            'No valid host for request %s (%d servers, first %s): %s',
            request.context.request_id,
            len(request.instance_uuids),
            request.instance_uuids[0],
            refusal,
        )
        if metrics.OUTCOMES[refusal.label] == metrics.REFUSED:
            raise exception.NoValidHost(reason=refusal.reason) from None
        raise requests.failure(refusal.reason) from None
    finally:
        path = 'index' if scheduling.is_predicted else 'query'
        outcome.record(path, scheduling.rankings, scheduling.setbacks)


def _as_refusal(error: Exception) -> errors.RequestRefused | None:
    if isinstance(error, errors.RequestRefused):
        return error
    if isinstance(error, errors.PlacementUnavailable):
        cause = f'placement is unavailable: {error_messages.one_line(error)}'
        return errors.RequestRefused(
            'placement_down', cause, errors.NO_PLACEMENT
        )
    if isinstance(error, errors.LeaseTimeout):
        return errors.RequestRefused(
            'lease_timeout',
            f'timed out waiting for lease {error}',
            'Timed out waiting for another request to finish.',
        )
    if isinstance(error, outages.ERRORS):
        cause = f'a database is unavailable: {error_messages.one_line(error)}'
        return errors.RequestRefused('database_down', cause, outages.MESSAGE)
    return None


@contextlib.contextmanager
def of_nova(
    context: RequestContext, uuids: Sequence[str]
) -> Iterator[Outcome]:
    """For a request that Nova's own code decides. It changes no error."""
    outcome = Outcome(context, uuids)
    with rankings.recording() as made:
        try:
            yield outcome
        except exception.NoValidHost as error:
            outcome.label = 'no_host_passes' if made else 'no_candidates'
            outcome.cause = error.format_message()
            raise
        except Exception as error:
            outcome.note_error(error)
            raise
        finally:
            outcome.record('nova', dict(zip(uuids, made)))
