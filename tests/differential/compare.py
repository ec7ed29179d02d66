"""Runs one history on both clouds, and judges it."""

import contextlib
import itertools

from tests.differential import allowed
from tests.differential import history
from tests.differential import process
from tests.differential import rules


class Difference(AssertionError):
    def __init__(self, layout, steps, lines):
        super().__init__('\n'.join([history.as_python(layout, steps), *lines]))
        self.layout = layout
        self.steps = steps


class Comparison:
    def __init__(self, stock, protected, tally):
        self._stock = stock
        self._protected = protected
        self._tally = tally
        #: That of both clouds, since a history ends where they part.
        self.state = None

    def run(self, layout, steps):
        self._layout, self._steps = layout, []
        self._tally.count_cloud(layout)
        with self._stock.copy(), self._protected.copy():
            self.state = self._stock.ask('build', layout)
            self._require(
                _unlike(self.state, self._protected.ask('build', layout))
            )
            for step in steps:
                self._steps.append(step)
                if isinstance(step, history.Overlap):
                    self._compare_overlap(step)
                elif not self._compare_call(step):
                    break

    def _require(self, problems):
        if problems:
            raise Difference(self._layout, self._steps, problems)

    def _is_promised(self, promises, *evidence):
        for promise, applies in promises:
            if applies(*evidence):
                self._tally.count('allowed', promise)
                return True
        return False

    def _compare_call(self, call):
        """Returns whether the clouds are still alike."""
        stock = self._stock.ask('run_call', call)
        ours = self._protected.ask('run_call', call)
        (status,) = stock.statuses
        refusal = rules.refusal(call, status, self.state, stock.state)
        self._tally.count('refused' if refusal else 'done', call.operation)
        self.state = stock.state
        if stock == ours:
            return True
        if not self._is_promised(allowed.DIFFERENCES, call, stock, ours):
            self._require(
                [
                    f'HTTP: stock {stock.statuses}, protected {ours.statuses}',
                    *_unlike(stock.state, ours.state),
                ]
            )
        return False

    def _compare_overlap(self, overlap):
        for call in overlap.calls:
            self._tally.count('overlapped', call.operation)
        refused, end = self._run_at_once(self._protected, overlap)
        ours = dict(refused)
        broken = rules.broken(end) - rules.broken(self.state)

        # What some serial order refuses or breaks is not held against us.
        # A call is likeliest to be refused when it comes last.
        calls = sorted(overlap.calls, key=refused.__contains__)
        for order in itertools.permutations(calls):
            if not (refused or broken):
                return
            refused_too, serial_end = self._run_in_turn(order)
            for call in refused_too:
                refused.pop(call, None)
            broken -= rules.broken(serial_end)

        problems = []
        if refused or broken:
            on_stock, stock_end = self._run_at_once(self._stock, overlap)
            # Nova's own hang is no matter of policy, quota or allocations.
            for hang in broken.intersection(rules.unfinished(stock_end)):
                self._tally.count('other', 'hangs that stock has too')
                broken.remove(hang)
            problems += sorted(broken)
            problems += [
                f'{call} is refused ({why}), but in no serial order on stock. '
                f'In this overlap, stock says: {on_stock.get(call, "yes")}'
                for call, why in refused.items()
                if not self._is_promised(
                    allowed.REFUSALS, call, overlap, ours, on_stock
                )
            ]
        if problems:
            changes = _unlike(self.state, end, 'before', 'after')
            self._require(problems + changes)

    def _run_at_once(self, cloud, overlap):
        """On a copy of the cloud: why calls are refused, and the end."""
        with cloud.copy():
            statuses, end = cloud.ask('run_overlap', overlap)
            if cloud is self._protected:
                for step in cloud.ask('steps_held'):
                    self._tally.count('held at', step)
        refused = {}
        for call, status in zip(overlap.calls, statuses):
            if why := rules.refusal(call, status, self.state, end):
                refused[call] = why
        return refused, end

    def _run_in_turn(self, calls):
        """On a copy of stock: the calls that are refused, and the end."""
        self._tally.count('other', 'serial orders')
        refused, state = [], self.state
        with self._stock.copy():
            for call in calls:
                before = state
                (status,), state = self._stock.ask('run_call', call)
                if rules.refusal(call, status, before, state):
                    refused.append(call)
        return refused, state

    def without_needless_steps(self, difference):
        """Hypothesis may run out of time before it has dropped them all."""
        for step in reversed(difference.steps[:-1]):
            fewer = [kept for kept in difference.steps if kept is not step]
            try:
                # A step may name a host or a group that no longer exists.
                with contextlib.suppress(process.CloudFailed):
                    self.run(difference.layout, fewer)
            except Difference as shorter:
                difference = shorter
        return difference


def _unlike(one, other, one_name='stock', other_name='protected'):
    lines = []
    for part, values in vars(one).items():
        others = getattr(other, part)
        for key in sorted({*values, *others}):
            if values.get(key) != others.get(key):
                lines += [
                    f'{part}[{key!r}]',
                    f'  {one_name:>9}: {values.get(key)}',
                    f'  {other_name:>9}: {others.get(key)}',
                ]
    return lines
