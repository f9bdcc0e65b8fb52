"""Carry propagation: from columns that each hold the sum of two digits, to digits.

A column sum `s` stops an incoming carry if `s < 3`, passes it on if `s == 3`, and makes a carry of
its own if `s > 3`. Take `47 + 17`, whose digits from the lowest are `[3, 3, 2]` and `[1, 0, 1]`.
The sums are `[4, 3, 3]`: the first makes a carry and the others pass it on, which gives the digits
`[0, 0, 0]` and a carry out, or 64.

So the carry out of a *run* of neighbouring columns is decided by its highest non-zero `s - 3`, as
in a comparison. Three networks use that, and `cheapest` picks one by the price of a level:

| Network | Rotations, levels for 32 columns | Idea |
|---|---|---|
| Ripple | 32, 32 | One rotation gives a column's digit and its carry. |
| Skip | 56, 12 to 62, 9 | Runs ripple side by side, and a tree takes the carry over each. |
| Look-ahead | 84, 4 | A prefix network of radix 4, whose last step is also the digit's look-up. |

Skipping over runs of unequal lengths follows Lehman and Burla, "Skip techniques for high-speed
carry-propagation in binary arithmetic units", 1961.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jaxfhe.circuit import Block, lookup, lookups, noise_limit
from jaxfhe.radix import trees
from jaxfhe.radix.digits import ZERO, price, sign, split, total, weighted

# One look-up merges this many signs: with weights 1, 2, 4 and 8 their sum stays within -15 to 15.
_GROUP = 4

# About how many rotations a look-ahead spends on merging, for each column past the first group.
# That is on top of two for each column: one for its sign and one for its digit.
_MERGES_PER_COLUMN = 0.75


class CarryNetwork(NamedTuple):
    """One way to propagate carries, and what it costs.

    Attributes:
        runs: The lengths of the runs that ripple, after the first column. A ripple has one run, a
            skip network several, and a look-ahead none.
    """

    rotations: float
    levels: int
    runs: tuple[int, ...]

    def cost(self, level_price: float) -> float:
        """The rotations, plus the levels at their price."""
        return self.rotations + level_price * self.levels


@functools.lru_cache(maxsize=1 << 12)
def cheapest(count: int, level_price: float) -> CarryNetwork:
    """The cheapest network for `count` columns."""
    ripple = CarryNetwork(count, count, (count - 1,))
    if not level_price or count <= 2:
        return ripple
    levels = next(n for n in itertools.count(2) if _look_ahead_reach(n) >= count - 1)
    merges = _MERGES_PER_COLUMN * max(count - _GROUP, 0)
    look_ahead = CarryNetwork(2 * count - 1 + merges, levels, ())
    skips = filter(None, (_skip_network(count, n) for n in range(levels + 1, count)))
    return min([ripple, *skips, look_ahead], key=lambda option: option.cost(level_price))


def resolve(sums: Sequence[Block]) -> tuple[list[Block], Block]:
    """The digits and the carry out of columns from 0 to 6; the lowest may reach 7."""
    # Columns that are known before the others can ripple while those are still being computed.
    ready, limit = max(column.depth for column in sums), noise_limit(sums)
    digits, carry = _ripple(sums[:1], ZERO)
    for column in sums[1:]:
        if carry.depth > ready or column.noise + carry.noise > limit:
            break
        digit, carry = split(column + carry)
        digits.append(digit)
    rest = sums[len(digits) :]
    network = cheapest(len(rest) + 1, price(sums))
    if not network.runs:
        more, carry = _LookAhead(rest, carry, network.levels).resolve()
        return digits + more, carry
    for length in network.runs:
        run = sums[len(digits) :][:length]
        more, rippled = _ripple(run, carry)
        digits += more
        is_last = len(digits) == len(sums)
        carry = rippled if is_last or length == 1 else trees.skip(carry, [s - 3 for s in run])
    return digits, carry


def _ripple(sums: Sequence[Block], carry: Block) -> tuple[list[Block], Block]:
    digits = []
    for column in sums:
        digit, carry = split(weighted((1, column), (1, carry)))
        digits.append(digit)
    return digits, carry


def _skip_network(count: int, levels: int) -> CarryNetwork | None:
    """The skip network that finishes within `levels`, or None if there is none.

    Each run gets its carry one level after the run before. Its length is limited twice: it must
    finish rippling in the levels that are left, and its tree must be ready when the carry arrives.
    """
    runs: list[int] = []
    left = count - 1
    for arrival in range(1, levels):
        longest = levels - arrival
        if left <= longest:
            if runs:  # the last run needs no tree, so it is the one to make longest
                runs[-1] -= longest - left
                left = longest
            return CarryNetwork(count + sum(runs), levels, (*runs, left))
        runs.append(min(longest, 2 ** (arrival + 1) - 1))
        left -= runs[-1]
    return None


def _anchor(level: int) -> int:
    """The furthest column whose carry can be known at `level`: 0, 4, 20, 84, ..."""
    return (_GROUP**level - _GROUP) // (_GROUP - 1)


def _look_ahead_reach(levels: int) -> int:
    """How many columns after the first a look-ahead of this depth can finish."""
    return 3 if levels == 2 else _anchor(levels - 1) + _GROUP ** (levels - 2) + _GROUP


class _LookAhead:
    """The prefix network, for columns whose incoming carry is known at level 1.

    Level 1 takes the sign of each `s - 3`. Each further level merges four signs into the sign of a
    longer run, or a carry and four signs into a later carry. An *anchor* is the furthest column
    whose carry a level can reach in this way.

    The look-up that gives a digit has room for a carry and two signs beside the column's sum. So
    only every fourth carry is ever computed, and none past the last anchor. Nor is the one after
    the first anchor, so that four more digits are known a level sooner.
    """

    def __init__(self, sums: Sequence[Block], carry: Block, levels: int) -> None:
        self._sums = sums
        self._last_anchor = _anchor(levels - 1)
        self._carries = {0: carry}
        self._leaves = [self._leaf(column) for column in range(len(sums))]

    def resolve(self) -> tuple[list[Block], Block]:
        count = len(self._sums)
        return [self._digit(column) for column in range(count)], self._carry_into(count)

    def _leaf(self, column: int) -> list[Block]:
        """A column's sign and its sum modulo 4, each at the scale at which it will be used."""
        weight, scale = 1 << column % _GROUP, self._scale(column)
        return lookups(
            self._sums[column], lambda s: weight * sign(s - 3), lambda s: scale * (s & 3)
        )

    def _scale(self, column: int) -> int:
        """The greatest value of `_verdict(column)`."""
        group, offset = column - column % _GROUP, column % _GROUP
        return (1, 2, 4, 2)[offset] if self._known(group) == group else (2, 4, 4, 4)[offset]

    def _known(self, group: int) -> int:
        """The column whose carry the digits of a group start from."""
        return min(_GROUP if group == 2 * _GROUP else group, self._last_anchor)

    def _verdict(self, column: int) -> Block:
        """A sum that is positive if a carry enters `column`."""
        group, offset = column - column % _GROUP, column % _GROUP
        if (known := self._known(group)) == group:
            near = self._signs(group, column) if offset < 3 else self._sign(group, column, 1)
            return self._carry_into(group) + near
        near = 2 * self._signs(group, column) if offset < 2 else self._sign(group, column, 2)
        return self._carry_into(known) + self._sign(known, group, 1) + near

    def _digit(self, column: int) -> Block:
        scale = self._scale(column)
        argument = self._leaves[column][1] + self._verdict(column) + (scale - 1)
        # This reaches 19, which is allowed because the table is 0 on both 0..3 and 16..19.
        return lookup(argument, lambda value: value // scale & 3)

    def _carry_into(self, column: int) -> Block:
        if column not in self._carries:
            level = next(n for n in itertools.count(1) if _anchor(n + 1) >= column)
            verdict = self._carry_into(_anchor(level)) + self._signs(_anchor(level), column)
            self._carries[column] = lookup(verdict, lambda value: value > 0)
        return self._carries[column]

    def _sign(self, start: int, stop: int, weight: int) -> Block:
        return lookup(self._signs(start, stop), lambda value: weight * sign(value))

    def _signs(self, start: int, stop: int) -> Block:
        """A sum of at most four weighted signs, which has the sign of the run of columns."""
        if stop - start <= _GROUP:
            return total(leaf[0] for leaf in self._leaves[start:stop])
        unit = _GROUP ** (((stop - start - 1).bit_length() - 1) // 2)
        starts = enumerate(range(start, stop, unit))
        return total(self._sign(first, min(first + unit, stop), 1 << k) for k, first in starts)
