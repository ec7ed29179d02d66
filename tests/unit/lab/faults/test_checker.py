"""The checker, on clouds and histories small enough to read."""

import ddt
import testtools

from lab.faults.checker import finding as rules
from lab.faults.checker import last_row
from lab.faults.checker import verdict
from lab.faults.history import Cast
from lab.faults.history import Fault
from lab.faults.history import Fence
from lab.faults.history import GuestStart
from lab.faults.history import History
from lab.faults.history import Operation
from lab.faults.history import Phase
from lab.faults.history import Refusal
from lab.faults.history import Room
from lab.faults.snapshot import Aggregate
from lab.faults.snapshot import Allocation
from lab.faults.snapshot import Answer
from lab.faults.snapshot import Event
from lab.faults.snapshot import Host
from lab.faults.snapshot import Migration
from lab.faults.snapshot import Server
from lab.faults.snapshot import Snapshot

FIELDS = {
    Aggregate: 'aggregates',
    Allocation: 'allocations',
    Answer: 'answers',
    Host: 'hosts',
    Migration: 'migrations',
    Server: 'servers',
    Event: 'events',
    str: 'audited',
    Cast: 'casts',
    Fence: 'fences',
    GuestStart: 'guest_starts',
    Refusal: 'refusals',
    Fault: 'faults',
    Operation: 'operations',
    Phase: 'phases',
    Room: 'room',
}


def server(state='active', host='a', **fields):
    return Server('s', state, host, {'VCPU': 1}, **fields)


def holds(host, consumer='s', vcpus=1, **fields):
    return Allocation(consumer, host, {'VCPU': vcpus}, **fields)


def move(kind, status, source):
    return Migration('m', 's', kind, status, source)


def op(kind, started, ended, server='s', outcome='succeeded', **fields):
    return Operation(kind, started, server, ended, outcome=outcome, **fields)


def member(policy, name, host, started=0):
    return op(
        'boot', started, started + 5, name, host=host, group='g', policy=policy
    )


def zone(name, *hosts):
    return Aggregate(name, name, list(hosts), {'availability_zone': name})


def mirrored(*aggregates):
    return Host('x', {}, placement_aggregates=list(aggregates))


def judge(facts):
    snapshot = Snapshot(500, [Host(name, {'VCPU': 4}) for name in 'abc'])
    history = History(rolling=any(isinstance(f, Phase) for f in facts))
    snapshot.recovering = not {'stock', 'mixed'} & {
        f.name for f in facts if isinstance(f, Phase)
    }
    for fact in facts:
        name = FIELDS[type(fact)]
        owner = snapshot if hasattr(snapshot, name) else history
        getattr(owner, name).append(fact)
    return verdict.check([snapshot], history)


def cases(**table):
    """Each row is the expected rule or None, and then the facts."""
    return ddt.named_data(
        *([name, row[0], row[1:]] for name, row in table.items())
    )


RED = (Aggregate('red', 'red', ['x'], {'k': 'v'}), mirrored('red'))
BURIED = server('error', None, buried=True)
STUCK = server('building', None, task_state='scheduling')
REFUSED = op('boot', 100, 105, outcome='failed', reason='No valid host')
FENCE = Fence(100, 's', 'r', 'create')
REFUSAL = Refusal('compute_prep_resize', 's', 'r')


def spawn(at, server='s', request='r'):
    return GuestStart(at, 'spawn', 'a', server, request)


@ddt.ddt
class ViolationTest(testtools.TestCase):
    def expect(self, rule, facts):
        judged = judge(facts)
        self.assertEqual(
            [rule] if rule else [], [each.rule for each in judged.violations]
        )
        self.assertEqual(({}, []), (judged.for_a_person, judged.stock_races))

    @cases(
        running=(None, server(), holds('a')),
        in_error_on_a_host=(None, server('error'), holds('a')),
        soft_deleted=(None, server('soft-delete'), holds('a')),
        offloaded=(None, server('shelved_offloaded', None)),
        buried=(None, BURIED),
        unconfirmed_resize=(
            None,
            server('resized', 'b'),
            move('resize', 'finished', 'a'),
            holds('b'),
            holds('a', 'm'),
        ),
        evacuated_twice=(
            None,
            server(host='c'),
            move('evacuation', 'done', 'a'),
            move('evacuation', 'done', 'b'),
            *map(holds, 'abc'),
        ),
        evacuated_and_source_restarted=(
            rules.HOLDS_OWN,
            server(host='b'),
            move('evacuation', 'completed', 'a'),
            *map(holds, 'ab'),
        ),
        nothing_held=(rules.HOLDS_OWN, server()),
        wrong_host=(rules.HOLDS_OWN, server(), holds('b')),
        wrong_amount=(rules.HOLDS_OWN, server(), holds('a', vcpus=3)),
        two_hosts=(rules.DOUBLED, server(), holds('a'), holds('b')),
        one_host_twice=(rules.DOUBLED, server(), holds('a', vcpus=2)),
        buried_and_holding=(rules.NEVER_BUILT, BURIED, holds('a')),
        offloaded_and_holding=(
            rules.LEFT_BEHIND,
            server('shelved_offloaded', None),
            holds('a'),
        ),
        deleted_and_holding=(rules.LEFT_BEHIND, holds('a')),
        confirmed_resize_holding=(
            rules.LEFT_BEHIND,
            server(host='b'),
            move('resize', 'confirmed', 'a'),
            holds('b'),
            holds('a', 'm'),
        ),
        unconfirmed_resize_without_source=(
            rules.HOLDS_OWN,
            server('resized', 'b'),
            move('resize', 'finished', 'a'),
            holds('b'),
        ),
        no_consumer=(
            rules.NO_CONSUMER,
            server(),
            holds('a', consumer_exists=False),
        ),
        exactly_full=(
            None,
            Host('x', {'VCPU': 1}),
            server(host='x'),
            holds('x'),
        ),
        overcommitted=(
            rules.OVERCOMMIT,
            Host('x', {'VCPU': 0}),
            server(host='x'),
            holds('x'),
        ),
        half_deleted=(rules.FINISHES, server('deleted')),
        half_offloaded=(rules.FINISHES, server('shelved_offloaded')),
        half_confirmed=(rules.FINISHES, server('resized'), holds('a')),
        stuck=(rules.FINISHES, STUCK, holds('a')),
    )
    def test_allocations(self, rule, facts):
        self.expect(rule, facts)

    @cases(
        member_offered=(None, *RED, Answer('1', 'k', 'v', ['x'], 'x')),
        others_refused=(None, *RED, Answer('1', 'k', 'v', ['a'], None)),
        member_missed=(rules.VIEW, *RED, Answer('1', 'k', 'v', ['x'], None)),
        other_offered=(rules.VIEW, *RED, Answer('1', 'k', 'v', ['a'], 'a')),
        old_value_seen=(rules.VIEW, *RED, Answer('1', 'k', 'o', ['x'], 'x')),
        only_in_nova=(rules.MIRROR, RED[0], mirrored()),
        only_in_placement=(rules.MIRROR, zone('east'), mirrored('east')),
        one_zone=(None, zone('east', 'x'), zone('west'), mirrored('east')),
        two_zones=(
            rules.ZONES,
            zone('east', 'x'),
            zone('west', 'x'),
            mirrored('east', 'west'),
        ),
        two_zones_for_a_while=(
            rules.ZONES,
            op('join-zone', 0, 1, None, host='x', aggregate='east'),
            op('join-zone', 0, 2, None, host='x', aggregate='west'),
            op('leave-zone', 3, 4, None, host='x', aggregate='west'),
        ),
        one_zone_after_the_other=(
            None,
            op('join-zone', 0, 1, None, host='x', aggregate='east'),
            op('leave-zone', 2, 3, None, 'rejected', host='x'),
            op('join-zone', 4, 5, None, host='x', aggregate='west'),
        ),
    )
    def test_aggregates(self, rule, facts):
        self.expect(rule, facts)

    @cases(
        apart=(
            None,
            member('anti-affinity', '1', 'a'),
            member('anti-affinity', '2', 'b'),
        ),
        not_apart=(
            rules.GROUP,
            member('anti-affinity', '1', 'a'),
            member('anti-affinity', '2', 'a'),
        ),
        one_after_the_other=(
            None,
            member('anti-affinity', '1', 'a'),
            op('delete', 6, 20, '1'),
            member('anti-affinity', '2', 'a', started=7),
        ),
        moved_together=(
            rules.GROUP,
            member('anti-affinity', '1', 'a'),
            member('anti-affinity', '2', 'b'),
            op('live-migrate', 6, 9, '2', host='a'),
        ),
        together=(
            None,
            member('affinity', '1', 'a'),
            member('affinity', '2', 'a'),
        ),
        split=(
            rules.GROUP,
            member('affinity', '1', 'a'),
            member('affinity', '2', 'b'),
        ),
        over_quota=(
            rules.QUOTA,
            op('boot', 0, 1, '1', quota=1),
            op('boot', 0, 2, '2', quota=1),
            op('delete', 3, 4, '1'),
        ),
        two_quotas=(
            None,
            op('boot', 0, 1, '1', quota=1, project='oak'),
            op('boot', 0, 2, '2', quota=1, project='elm'),
        ),
        quota_freed=(
            None,
            op('boot', 0, 1, '1', quota=1),
            op('delete', 2, 9, '1'),
            op('boot', 3, 4, '2', quota=1),
            op('boot', 3, 4, '3', 'failed', quota=1),
        ),
    )
    def test_groups_and_quota(self, rule, facts):
        self.expect(rule, facts)

    @cases(
        with_room=(rules.PLACED, REFUSED, Room(0, 5)),
        room_ran_out_meanwhile=(None, REFUSED, Room(0, 5), Room(102, 1)),
        room_came_later=(None, REFUSED, Room(0, 0), Room(106, 5)),
        during_a_fault=(None, REFUSED, Room(0, 5), Fault('down', 104, 110)),
        just_after_a_fault=(None, REFUSED, Room(0, 5), Fault('down', 90, 95)),
        long_after_a_fault=(
            rules.PLACED,
            REFUSED,
            Room(0, 5),
            Fault('down', 50, 55),
        ),
        before_a_fault=(rules.PLACED, REFUSED, Room(0, 5), Fault('down', 106)),
    )
    def test_refusals(self, rule, facts):
        self.expect(rule, facts)

    @cases(
        spawned_after=(rules.FENCE, FENCE, spawn(102)),
        spawned_before=(None, FENCE, spawn(99)),
        spawned_within_its_second=(None, FENCE, spawn(100.5)),
        spawned_for_a_new_request=(None, FENCE, spawn(102, request='new')),
        a_sibling_spawned=(None, FENCE, spawn(102, server='t')),
    )
    def test_a_fence_holds(self, rule, facts):
        self.expect(rule, facts)

    @cases(
        held_back=(None, REFUSAL, Cast(0, 'late', '', 'r')),
        not_held_back=(rules.LIVE_ENDED, REFUSAL),
        only_delayed=(rules.LIVE_ENDED, REFUSAL, Cast(0, 'delay', '', 'r')),
        another_was_late=(rules.LIVE_ENDED, REFUSAL, Cast(0, 'late', '', 'x')),
    )
    def test_no_live_operation_is_ended(self, rule, facts):
        self.expect(rule, facts)


def switch(role, at):
    return Fault('switch', at, at + 2, role)


def event(name, finished=True):
    return Event('s', name, finished)


def moving(task_state, kind, status):
    return server(task_state=task_state), move(kind, status, 'a')


AUDITED = 's'
OPEN = event('compute_terminate_instance', finished=False)
HUNG = (STUCK, op('boot', 100, None, outcome='unfinished', progressed=101))
LEAK = (holds('a'), op('delete', 100, 105, migrations=['m']))
STOCK, MIXED, PROTECTED = (
    Phase(0, 'stock'),
    Phase(0, 'mixed'),
    Phase(0, 'protected'),
)
SPLIT = (member('affinity', '1', 'a'), member('affinity', '2', 'b'))
LOSER = op('boot', 0, 5, outcome='failed', quota=1, reason='Quota exceeded')


@ddt.ddt
class CountedApartTest(testtools.TestCase):
    def expect(self, column, facts):
        judged = judge(facts)
        counts = {name: len(found) for name, found in vars(judged).items()}
        self.assertEqual({**dict.fromkeys(counts, 0), column: 1}, counts)

    @cases(
        open_handler=(last_row.OPEN_HANDLER, STUCK, OPEN),
        its_missing_allocation=(last_row.OPEN_HANDLER, server('error'), OPEN),
        finished_handler=(None, STUCK, event('compute_terminate_instance')),
        open_in_a_conductor=(None, STUCK, event('conductor_x', False)),
        open_for_another=(None, STUCK, Event('t', 'compute_x', False)),
        a_double_claim=(None, server(), *map(holds, 'ab'), OPEN),
        resize_prep=(None, *moving('resize_prep', 'resize', 'pre-migrating')),
        resize_migrated=(
            last_row.RESIZE,
            *moving('resize_migrated', 'resize', 'post-migrating'),
        ),
        resize_put_back=(None, *moving(None, 'resize', 'migrating'), OPEN),
        confirm_not_begun=(None, *moving(None, 'resize', 'confirming')),
        confirm_begun=(
            last_row.RESIZE,
            *moving(None, 'resize', 'confirming'),
            event('compute_confirm_resize'),
        ),
        confirmed_and_holding=(
            None,
            *moving(None, 'resize', 'confirmed'),
            event('compute_confirm_resize'),
            holds('a'),
            holds('b', 'm'),
        ),
        live_accepted=(
            None,
            *moving('migrating', 'live-migration', 'accepted'),
        ),
        live_queued=(
            last_row.LIVE,
            *moving('migrating', 'live-migration', 'queued'),
        ),
        live_failed_on_its_host=(
            last_row.FAILED_LIVE,
            *moving(None, 'live-migration', 'error'),
            event('compute_live_migration'),
        ),
        live_failed_before_that=(
            None,
            *moving(None, 'live-migration', 'error'),
        ),
        evacuation_accepted=(
            None,
            *moving('rebuilding', 'evacuation', 'accepted'),
        ),
        evacuation_begun=(
            last_row.EVACUATION,
            *moving('rebuilding', 'evacuation', 'pre-migrating'),
        ),
    )
    def test_left_to_a_person(self, case, facts):
        judged = judge([*facts, AUDITED])
        self.assertEqual(
            ([case], 0) if case else ([], 1),
            (list(judged.for_a_person.values()), len(judged.violations)),
        )

    def test_what_the_audit_misses_is_a_violation(self):
        self.expect('violations', [STUCK, OPEN])

    def test_no_fault_excuses_anything(self):
        killed = Fault('kill', 101, 103, 'conductor')
        self.expect('violations', [*HUNG, killed, AUDITED])

    @cases(
        on_stock=('cut', STOCK, *HUNG, switch('conductor', 101)),
        protected=('violations', PROTECTED, *HUNG, switch('conductor', 101)),
        before=('violations', STOCK, *HUNG, switch('conductor', 90)),
        long_after=('violations', STOCK, *HUNG, switch('conductor', 200)),
        a_scheduler=('violations', STOCK, *HUNG, switch('scheduler', 101)),
        the_api=('cut', STOCK, *HUNG, switch('api', 100)),
        the_api_leaks_nothing=('violations', STOCK, *LEAK, switch('api', 101)),
    )
    def test_cut_by_a_rolling_restart(self, column, facts):
        self.expect(column, facts)

    @cases(
        split_while_mixed=('stock_races', MIXED, *SPLIT),
        split_while_protected=('violations', PROTECTED, *SPLIT),
        split_as_the_mix_began=(
            'stock_races',
            PROTECTED,
            Phase(3, 'mixed'),
            *SPLIT,
        ),
        quota_loser_leaks=('stock_races', STOCK, BURIED, holds('a'), LOSER),
        other_leak=('violations', MIXED, BURIED, holds('a'), REFUSED),
        doubled=('violations', MIXED, server(), *map(holds, 'ab')),
        plain_boot_refused=('violations', MIXED, REFUSED, Room(0, 5)),
    )
    def test_rolling(self, column, facts):
        self.expect(column, facts)
