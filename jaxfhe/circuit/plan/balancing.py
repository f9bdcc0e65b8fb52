"""Moving rotations that can wait into later levels, where those have lanes to spare.

A device rotates in waves, so the time of a level rises in steps. If a wave holds 64 rows, levels of
65 and 14 take three waves. If one of the 65 is not read until later, levels of 64 and 15 take two.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TypeVar

from jaxfhe.circuit.graph.nodes import Setting

_Work = TypeVar("_Work", bound=Hashable)

# A level puts off no more pieces of work than this, which bounds the time spent on choosing.
_MOST_PUT_OFF = 128

# Times that differ by less than this many rotations are a tie. Otherwise rounding errors would
# settle it, and a CPU's plan would change with each measurement of its speed.
_TIE = 1e-6


def balanced(
    levels: Sequence[Sequence[_Work]],
    sources: Mapping[_Work, Collection[_Work]],
    rows: Callable[[_Work], int],
    setting: Setting,
) -> Sequence[Sequence[_Work]]:
    """The same work in no more levels, which take no longer.

    Each level in turn takes the most urgent work that is ready: all that cannot wait, and then as
    much more as leaves the device least idle.

    Args:
        levels: The work, each piece as early as it can be.
        sources: For each piece, those that must run before it.
        rows: Gives the rotations of a piece on one device.
    """
    model = setting.time_model

    @functools.cache
    def idle(count: int) -> float:
        """The time of a level beyond its share of a busy device's, in rotations."""
        return (
            model.level_seconds(count, setting.spread) / model.row_seconds - count / setting.spread
        )

    due = dict.fromkeys(itertools.chain(*levels), len(levels) - 1)
    readers: dict[_Work, list[_Work]] = {work: [] for work in due}
    for work in reversed(readers):
        for source in sources[work]:
            due[source] = min(due[source], due[work] - 1)
            readers[source].append(work)

    missing = {work: len(sources[work]) for work in due}
    ready, result = [work for work in due if not missing[work]], []
    for level in range(len(levels)):
        ready.sort(key=due.__getitem__)
        totals = [0, *itertools.accumulate(map(rows, ready))]
        least = max(sum(due[work] == level for work in ready), len(ready) - _MOST_PUT_OFF)
        options = {count: idle(totals[count]) for count in range(least, len(totals))}
        enough = min(options.values()) + _TIE
        count = max(count for count, lost in options.items() if lost <= enough)
        result.append(ready[:count])
        del ready[:count]
        for reader in itertools.chain(*map(readers.__getitem__, result[-1])):
            missing[reader] -= 1
            if not missing[reader]:
                ready.append(reader)

    before, after = (sum(idle(sum(map(rows, x))) for x in each) for each in (levels, result))
    return list(filter(None, result)) if after < before - _TIE else levels
