"""Choosing the size of a loop's tiles.

It follows from the cost of one unit and from the room, so a longer table takes no more memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from jaxfhe.circuit import Plan, Setting, Sizes
from jaxfhe.circuit.kinds.tiles import cut_bytes
from jaxfhe.lifting.regions import Slot, Slots
from jaxfhe.lifting.steps import Body
from jaxfhe.lifting.tiling.loops import Turn

# The last launch of each level leaves a device partly idle. A tile has work enough that this loses
# about one part in so many, and no more work than that, so that it is soon done.
_BUSY_TO_IDLE = 32
_LEAST_LEVELS = 16

# Unpacking takes a tenth longer than other rotations, so a tile of stored data must idle less to
# keep nine tenths of the device's rate.
_STORED_TILE_FACTOR = 2

TOLERATED = 0.05
"""A loop is good enough if it adds at most this share to the bootstraps of its steps."""


class TilePlanner(Protocol):
    """What a `Sizer` needs of a `Fitter`."""

    setting: Setting
    sizes: Sizes

    def whole(self, body: Body, inputs: Slots, outputs: Slots) -> Plan: ...

    def plan(
        self, body: Body, inputs: Slots, outputs: Slots, room: int, whole: Plan | None = None
    ) -> Plan | None: ...


class Tiling(NamedTuple):
    """The plans of a loop's tiles, with the fields of `Tiles`.

    Attributes:
        untiled: The bootstraps of the loop's steps on whole arrays.
        added: How many more all the tiles take.
    """

    untiled: int
    added: int
    runs: int
    size: int
    body: Plan
    rest: Plan | None

    @property
    def is_good(self) -> bool:
        return self.added <= TOLERATED * self.untiled


def tile_work(plan: Plan) -> float:
    """The bootstraps of a tile that has the levels of this plan, and keeps the devices busy.

    The levels are rounded, so that a longer total, with a few more digits, gets the same tiles.
    """
    levels, setting = 2 ** round(math.log2(max(plan.price.depth, _LEAST_LEVELS))), plan.setting
    return _BUSY_TO_IDLE * levels * setting.time_model.level_worth * setting.devices


class Sizer:
    """Finds the tiles of one loop that fit some room, and are as small as is efficient."""

    def __init__(
        self, planner: TilePlanner, turn: Turn, results: Sequence[Slot], room: int
    ) -> None:
        self._planner, self._room, self._cuts = planner, room, [x.axis for x in turn.crossing]
        runs = 1 if turn.is_ordered else math.gcd(turn.length, planner.setting.shards)
        self._runs = 1 if runs == turn.length else runs
        self._length = turn.length // self._runs
        self._tile = functools.cache(lambda size: turn.tile(size * self._runs, results))
        self._whole = functools.cache(lambda size: planner.whole(*self._tile(size)))

    @property
    def is_fine(self) -> bool:
        """Whether one unit has little more work than a tile needs."""
        return self._whole(1).price.bootstraps <= 2 * tile_work(self._whole(1))

    def tiling(self, nests: bool) -> Tiling | None:
        """The best tiles that it finds, if any.

        Args:
            nests: Whether a tile that is too large may be cut again, along another axis.
        """
        if not nests and self._taken(1) > self._room:
            return None
        half, untiled = -(-self._length // 2), self._whole(self._length).price.bootstraps
        wanted = tile_work(self._whole(1)) * self._length / max(untiled, 1)
        if any(slot.type.form for slot in self._tile(1).inputs):
            wanted *= _STORED_TILE_FACTOR
        best = self._of_size(self._most_that_fits(min(_rounded(wanted), half)), untiled)
        # Larger tiles repeat less of the work that does not depend on the tile.
        while best and not best.is_good and best.size < half:
            size = min(4 * best.size, half)
            if (most := self._most_that_fits(size)) > best.size:
                size = most
            elif not nests:
                break
            larger = self._of_size(size, untiled)
            if not larger or larger.added > best.added - TOLERATED / 4 * untiled:
                break
            best = larger
        return best

    def _spare(self, size: int) -> int:
        """The room that is left once a tile of each operand is cut out."""
        return self._room - cut_bytes(self._whole(size), self._cuts, self._planner.sizes)

    def _taken(self, size: int) -> int:
        return self._room - self._spare(size) + self._whole(size).peak_bytes(self._planner.sizes)

    def _most_that_fits(self, size: int) -> int:
        while size > 1 and self._taken(size) > self._room:
            size = _rounded(min(size * self._room / self._taken(size), size - 1))
        return size

    def _of_size(self, size: int, untiled: int) -> Tiling | None:
        def fitted(size: int) -> Plan | None:
            return self._planner.plan(*self._tile(size), self._spare(size), self._whole(size))

        count, left = divmod(self._length, size)
        body = fitted(size)
        rest = fitted(left) if body and left else None
        if not body or (left and not rest):
            return None
        total = count * body.price.bootstraps + (rest.price.bootstraps if rest else 0)
        return Tiling(untiled, total - untiled, self._runs, size, body, rest)


def _rounded(size: float) -> int:
    """A size rounded down to one that is likely to divide a length, and at least 1."""
    whole = max(int(size), 1)
    unit = 10 ** (len(str(whole)) - 1)
    return whole - whole % (unit // 2 if 3 * unit > whole >= 10 else unit)
