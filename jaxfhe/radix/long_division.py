"""Long division of unsigned rows of digits, in a lean form and two shallow ones.

All bring down one digit of the dividend at a time, and work only on as many digits as the
remainder can have by then. A multiple of the divisor that has more digits than that is *too long*,
and cannot fit; `_reaches` makes the flags that say so. A divisor of 0 always fits, so the quotient
comes out as all ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from jaxfhe.circuit import Block, lookup, lookups, refresh
from jaxfhe.radix import carries, columns, trees
from jaxfhe.radix.digits import DIGIT, ZERO, doubled, masked, padded, pair, price, total, weighted

_Form = Callable[[Sequence[Block], Sequence[Block]], tuple[list[Block], list[Block]]]

# The modes of a step. They are multiples of 4, so that a mode and a digit share one look-up.
_SKIP, _SUBTRACT, _ADD = 0, 4, 8

# About how many rotations a step of `_mirroring` spends on flags, whatever its length.
_MIRROR_FLAGS = 4


def long_division(
    dividend: Sequence[Block], divisor: Sequence[Block]
) -> tuple[list[Block], list[Block]]:
    """The quotient, as long as the dividend, and the remainder, as long as the shorter operand.

    For a divisor of 0, the remainder is the dividend cut to that length.
    """
    method = _cheapest(len(dividend), len(divisor), price([*dividend, *divisor]))
    quotient, remainder = method(dividend, [refresh(digit) for digit in divisor])
    return quotient, remainder[: len(divisor)]


def _cheapest(steps: int, length: int, worth: float) -> _Form:
    """The form that brings down `steps` digits the quickest, for a divisor of `length` digits."""

    def cost(rotations: float, levels: int) -> float:
        # A level's price covers its first rotations, so the larger of the two nearly decides.
        return math.hypot(rotations, worth * levels)

    lean = restoring = mirroring = 0.0
    for count in (min(step, length) + 1 for step in range(steps)):
        # For each digit brought down, the lean form masks a row and adds it, twice in turn. The
        # others run three adders side by side, and about four look-ups a digit to choose.
        rotations, levels, _ = carries.cheapest(count, worth)
        lean += 2 * cost(count + rotations, levels + 1)
        restoring += cost(4 * count + 3 * rotations, levels + 1)
        # Mirrors save one of the four, and those of one adder's rotations that give only digits.
        saved = count + min(count, rotations - count) - _MIRROR_FLAGS
        mirroring += cost(4 * count + 3 * rotations - saved, levels + 1)
    rotations, levels, _ = carries.cheapest(count := min(steps, length), worth)
    mirroring += cost(2 * count + rotations, levels + 1)
    costs: dict[_Form, float] = {_non_restoring: lean, _restoring: restoring, _mirroring: mirroring}
    return min(costs, key=costs.__getitem__)


def _non_restoring(
    dividend: Sequence[Block], divisor: Sequence[Block]
) -> tuple[list[Block], list[Block]]:
    """The lean form: one bit of the quotient a step, by twice the divisor and then the divisor.

    A step subtracts, and its carry out is the quotient's bit. If the remainder goes negative it is
    not restored; the next step adds instead. For `13 / 3`, whose dividend has the digits 3 and 1:

    | Bring down | Step | Remainder | Bit |
    |---|---|---|---|
    | 3 | skip 6, which is too long | 3 | 0 |
    | | subtract 3 | 0 | 1 |
    | 1 | subtract 6 | -5 | 0 |
    | | add 3 | -2 | 0 |

    The quotient is binary 0100. Adding the divisor to the negative last remainder gives 1.
    """
    twice, reaches = doubled(divisor), _reaches(divisor, len(dividend))
    remainder: list[Block] = []
    bits, was_too_long, bit = [], ZERO + 1, ZERO
    for place, digit in enumerate(reversed(dividend)):
        remainder = [digit, *remainder[: len(divisor)]]
        own = divisor[place] if place < len(divisor) else ZERO
        twice_too_long = pair(own, reaches[place + 1], lambda d, above: d > 1 or above)
        for row, too_long in ((twice, twice_too_long), (divisor, reaches[place + 1])):
            mode, carry = lookups(
                weighted((1, bit), (2, too_long), (2, was_too_long)),
                _mode,
                lambda state: _mode(state) == _SUBTRACT,
            )
            addend = [lookup(block + mode, _addend) for block in padded(row, len(remainder))]
            sums = [weighted((1, r), (1, block)) for r, block in zip(remainder, addend)]
            remainder, bit = carries.resolve([weighted((1, sums[0]), (1, carry)), *sums[1:]])
            bits.append(bit)
            was_too_long = too_long
    is_negative = pair(bit, was_too_long, lambda fitted, skipped: not (fitted or skipped))
    restored = [[r, masked(is_negative, d)] for r, d in zip(remainder, divisor)]
    quotient = [weighted((2, high), (1, low)) for high, low in zip(bits[::2], bits[1::2])]
    return quotient[::-1], columns.propagate(restored)


def _mode(state: int) -> int:
    """What a step does, from `last bit + 2 * (too long now) + 2 * (too long a step ago)`."""
    return _SKIP if state >= 4 else _SUBTRACT if state else _ADD


def _addend(value: int) -> int:
    """What a digit of the divisor adds in a mode: nothing, its complement, or itself."""
    mode, digit = value & 12, value & 3
    return 0 if mode == _SKIP else 3 - digit if mode == _SUBTRACT else digit


class _Trials:
    """Subtracts one, two and three times a divisor side by side."""

    def __init__(self, divisor: Sequence[Block], steps: int) -> None:
        once = [*divisor, ZERO]
        thrice = columns.propagate([[above, -own] for above, own in zip([ZERO, *divisor], once)])
        self._multiples = [once, doubled(divisor), [refresh(digit) for digit in thrice]]
        self._reaches = _reaches(divisor, steps + 1, is_shallow=True)

    def __call__(self, remainder: Sequence[Block]) -> tuple[list[list[Block]], list[Block]]:
        """The three differences, as long as `remainder`, and whether each multiple fits."""
        count, differences, fits = len(remainder), [], []
        for row in self._multiples:
            sums = [weighted((1, r), (-1, m)) + 3 for r, m in zip(remainder, row)]
            # Unless the divisor itself is too long, a multiple has at most one digit more.
            too_long = trees.any_nonzero([*row[count : count + 1], self._reaches[count]])
            # One more column passes the carry on, unless the multiple is too long.
            guard = [] if too_long == ZERO else [3 - too_long]
            difference, fit = carries.resolve([sums[0] + 1, *sums[1:], *guard])
            differences.append([refresh(block) for block in difference[:count]])
            fits.append(fit)
        return differences, fits


def _restoring(
    dividend: Sequence[Block], divisor: Sequence[Block]
) -> tuple[list[Block], list[Block]]:
    """The shallow form: one digit of the quotient a step.

    The number of multiples that fit is the quotient's digit, and the last difference that fits is
    the next remainder.
    """
    trials = _Trials(divisor, len(dividend))
    remainder: list[Block] = []
    quotient = []
    for digit in reversed(dividend):
        remainder = [refresh(digit), *remainder[: len(divisor)]]
        differences, fits = trials(remainder)
        chosen = previous = [refresh(block) for block in remainder]
        for difference, fit in zip(differences, fits, strict=True):
            steps = [masked(fit, new - old) for new, old in zip(difference, previous)]
            chosen, previous = [block + step for block, step in zip(chosen, steps)], difference
        remainder = [block.within(DIGIT) for block in chosen]
        quotient.append(total(fits))
    return quotient[::-1], remainder


def _mirroring(
    dividend: Sequence[Block], divisor: Sequence[Block]
) -> tuple[list[Block], list[Block]]:
    """The shallow form with a fifth less work, and one more addition at the end.

    The *mirror* of a remainder `r` is `divisor - 1 - r`. When two multiples fit, the third
    difference is negative, and its complement is the mirror of the remainder. So that is kept, and
    the second difference is never needed, only whether it fits.

    Division goes on from a mirror in the same way, with the digits of the dividend and of the
    quotient complemented, and its remainder is again a mirror. Two mirrors cancel. For `23 / 2`,
    whose dividend has the digits 1, 1 and 3:

    | Bring down | Value | Multiples that fit | Keep | Quotient's digit |
    |---|---|---|---|---|
    | 1 | 1 | 0 | 1 | 0 |
    | 1 | 5 | 2 | 0, a mirror | 2 |
    | 3, complemented | 0 | 0 | 0, a mirror | 0, complemented |

    The quotient has the digits 0, 2 and 3, which is 11. The remainder is the mirror of 0, or 1.
    """
    trials = _Trials(divisor, len(dividend))
    remainder: list[Block] = []
    # Flags are 0 or 4 here, so that each shares a look-up with a digit.
    quotient, mirrors = [], ZERO
    for digit in reversed(dividend):
        remainder = [_complemented(digit, mirrors), *remainder[: len(divisor)]]
        (less_once, _, less_thrice), fits = trials(remainder)
        once, twice, thrice = (lookup(fit, lambda bit: 4 * bit) for fit in fits)
        just_once, just_twice = (once - twice).within([0, 4]), (twice - thrice).within([0, 4])
        remainder = [
            (
                _kept(own, 4 - once)
                + _kept(first, just_once)
                + lookup(weighted((1, third), (1, twice + thrice)), _addend)
            ).within(DIGIT)
            for own, first, third in zip(remainder, less_once, less_thrice, strict=True)
        ]
        bit, flag = lookups(mirrors, lambda value: value == 4, lambda value: value & 4)
        count = weighted((1, once + twice + thrice), (1, bit))
        quotient.append(lookup(count, lambda value: value >> 2 ^ 3 * (value & 1)))
        mirrors = weighted((1, flag), (1, just_twice))
    flag = lookup(mirrors, lambda value: value & 4)
    terms = [[_complemented(r, flag), _kept(d, flag)] for r, d in zip(remainder, divisor)]
    return quotient[::-1], columns.propagate(terms)


def _complemented(digit: Block, flags: Block) -> Block:
    """The digit, complemented if just one of up to two flags is set."""
    return lookup(weighted((1, digit), (1, flags)), lambda value: value & 3 ^ 3 * (value >> 2 & 1))


def _kept(digit: Block, flag: Block) -> Block:
    """The digit where the flag is set, and otherwise 0."""
    return lookup(weighted((1, digit), (1, flag)), lambda value: max(value - 4, 0))


def _reaches(row: Sequence[Block], count: int, *, is_shallow: bool = False) -> list[Block]:
    """For each `i` up to `count`, whether the row is at least `4**i`. The first flag is left 0.

    Each flag takes the digits up to the next multiple of 4, and the flag there. Those flags form a
    chain, or in the shallow form are found in the same way from a flag for each four digits.
    """
    flags = [ZERO] * (max(len(row), count) + 1)
    is_tree = is_shallow and len(row) > 8
    if is_tree:
        fours = [trees.any_nonzero(row[start : start + 4]) for start in range(0, len(row), 4)]
        flags[: len(row) : 4] = _reaches(fours, 0, is_shallow=True)[:-1]
    for place in reversed(range(1, len(row))):
        if place % 4 or not is_tree:
            known = min(place - place % 4 + 4, len(row))
            flags[place] = trees.any_nonzero([*row[place:known], flags[known]])
    return flags
