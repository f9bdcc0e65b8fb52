"""Finding the steps of a body that can share one loop over tiles.

Take `(a[:, None] == b).any(1).sum()`, and cut the comparison along its first axis. Backwards, that
axis is the one of `a`, while every tile needs the whole of `b`. Forwards, it passes through `any`,
and `sum` folds it. So all the steps share a loop, and the comparison never exists whole.

A step joins the loop unless it needs the whole of something that the loop makes. Those that do are
*late*, and run after the loop. What a tile reads is made before the loop, unless it is too large to
hold. Each tile then makes its own part, and with it any edges that it shares with its neighbours.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfhe.circuit.kinds.tiles import Reach
from jaxfhe.lifting import steps
from jaxfhe.lifting.regions import Slot
from jaxfhe.lifting.steps import Body, Step, Variable
from jaxfhe.lifting.tiling import folds, splits, stored, through
from jaxfhe.lifting.tiling.splits import Split
from jaxfhe.lifting.tiling.surveys import Survey
from jaxfhe.lifting.values import Shape, unbroadcast

_PRODUCTS = "conv_general_dilated", "dot_general"


class AxisCut(NamedTuple):
    """A variable, and the axis along which a loop takes tiles of it; None for the whole."""

    variable: Variable
    axis: int | None
    reach: Reach | None = None


class Tile(NamedTuple):
    """The work of one turn. It takes the operands, the carry, and the number of its first unit."""

    body: Body
    inputs: list[Slot]
    outputs: list[Slot]


class Loop:
    """The steps that share a loop, in which `seed` or what leads up to it is cut by `split`.

    Args:
        folds_products: Whether it may go on into the summed axis of a later product. That keeps
            less in memory, but each tile must then finish its own part of the sums.

    Attributes:
        length: The number of units. It divides every axis that is cut.
        inside: The loop's steps in order, and how each is cut.
    """

    def __init__(self, survey: Survey, seed: Step, split: Split, folds_products: bool) -> None:
        self._survey, self.length = survey, splits.length(seed, split)
        chosen = self._spread(seed, split, folds_products)
        self.inside = self._sorted_out(chosen)
        if seed not in self.inside and not any(each.fold for each in self.inside.values()):
            # The seed needs the whole of something, as a table joined with itself does.
            for step in survey.needed(seed.inputs, ()):
                chosen.pop(step, None)
            self.inside = self._sorted_out(chosen)

    def _spread(self, seed: Step, split: Split, folds_products: bool) -> dict[Step, Split]:
        """Follows the axes of a split to the steps around it, the nearest first."""
        survey, chosen, pending = self._survey, {seed: split}, deque([seed])
        while pending:
            step = pending.popleft()
            for cut in _cuts(step, chosen[step]):
                for other in [survey.makers.get(cut.variable), *survey.readers[cut.variable]]:
                    if other is None or other in chosen or not survey.is_secret(other):
                        continue
                    for own in survey.splits(other):
                        common = math.gcd(self.length, splits.length(other, own))
                        is_barred = own.fold and other.name in _PRODUCTS and not folds_products
                        if common > 1 and not is_barred and cut in _cuts(other, own):
                            chosen[other], self.length = own, common
                            pending.append(other)
                            break
        return chosen

    def _sorted_out(self, chosen: dict[Step, Split]) -> dict[Step, Split]:
        """Those of the steps that are not late."""
        inside: dict[Step, Split] = {}
        made: dict[Variable, int | None] = {}  # None for what is known only after the loop
        for step in self._survey.body.steps:
            if self._survey.is_free(step) and made.keys().isdisjoint(step.inputs):
                continue  # Each reader gets it cut in its own way.
            split = chosen.get(step)
            is_late = any(
                v in made and (axis is None or reach or axis != made[v])
                for v, axis, reach in _operands(step, split or Split((None,) * len(step.inputs)))
            )
            if split and not is_late:
                inside[step] = split
                made.update(zip(step.outputs, split.outputs, strict=True))
            elif is_late:
                made.update(dict.fromkeys(step.outputs))
        return inside

    def axis_of(self, variable: Variable) -> int | None:
        """The axis along which the loop makes a variable; None if it folds it."""
        step = self._survey.makers[variable]
        return self.inside[step].outputs[step.outputs.index(variable)]

    def giving(self, results: Sequence[Variable], is_large: Callable[[Variable], bool]) -> Turn:
        """The part of the loop that these of its variables need."""
        return Turn(self._survey, self, results, is_large)


class Turn:
    """What one turn of a loop computes, for tiles of any size.

    Attributes:
        steps: The loop's own steps, and those that make its large operands.
        operands: What it reads from outside.
        folded: The steps that it folds, each with its carries.
        mapped: The other results.
    """

    def __init__(
        self,
        survey: Survey,
        loop: Loop,
        results: Sequence[Variable],
        is_large: Callable[[Variable], bool],
    ) -> None:
        self._survey, self._loop, self.length = survey, loop, loop.length
        self._is_large = is_large
        self.mapped = [AxisCut(v, axis) for v in results if (axis := loop.axis_of(v)) is not None]
        self._giving = {survey.makers[v] for v in results}

        self._work: list[tuple[Step, Split]] = []
        wanted: dict[Variable, dict[AxisCut, None]] = defaultdict(dict)
        for cut in self.mapped:
            wanted[cut.variable][cut] = None
        for step in reversed(survey.body.steps):
            for split in self._splits(step, wanted):
                self._work.append((step, split))
                for cut in _reads(step, split):
                    wanted[cut.variable][cut] = None
        self._work.reverse()
        made = {cut for step, split in self._work for cut in _writes(step, split)}
        self.operands = [cut for cuts in wanted.values() for cut in cuts if cut not in made]
        self.steps = [
            step for step, _ in self._work if step in loop.inside or not survey.is_free(step)
        ]
        self.folded = {s: folds.carries(s, x, survey.slots) for s, x in self._work if x.fold}
        self.carries = [carry for own in self.folded.values() for carry in own]

    def _splits(self, step: Step, wanted: dict[Variable, dict[AxisCut, None]]) -> list[Split]:
        """The ways in which the turn computes a step. A free one is done wherever it is needed."""
        survey = self._survey
        cuts = [cut for v in step.outputs if not survey.is_known(v) for cut in wanted.get(v, ())]
        if step in self._loop.inside:
            return [self._loop.inside[step]] if cuts or step in self._giving else []
        if survey.is_free(step):
            found = [self._making(step, x) if x.axis is not None else Split((None,)) for x in cuts]
        else:
            found = [self._making(step, cut) for cut in cuts if self._is_made_here(step, cut)]
        return list(dict.fromkeys(filter(None, found)))

    def _is_made_here(self, step: Step, cut: AxisCut) -> bool:
        is_unpacking = step.name == "copy" and stored.is_column(self._survey.slots[step.inputs[0]])
        is_alone = is_unpacking and len(self._survey.readers[cut.variable]) == 1
        return cut.axis is not None and (is_alone or self._is_large(cut.variable))

    def _making(self, step: Step, cut: AxisCut) -> Split | None:
        """The split by which a step gives these tiles of one of its results, if there is one."""
        for split in self._survey.splits(step):
            if split.fold or split.outputs[step.outputs.index(cut.variable)] != cut.axis:
                continue
            if not cut.reach and splits.length(step, split) % self.length == 0:
                return split
            lengths = {
                v.aval.shape[a] for v, a in zip(step.outputs, split.outputs) if a is not None
            }
            if cut.reach and lengths == {splits.length(step, split)}:
                return split._replace(ahead=cut.reach)
        return None

    @property
    def is_ordered(self) -> bool:
        """Whether each tile must be one run of units, and follow the one before it."""
        return any(x.reach or x.ahead or folds.is_ordered(step, x) for step, x in self._work)

    @property
    def crossing(self) -> list[AxisCut]:
        """The operands that the plan of a tile takes. It knows the others."""
        return [cut for cut in self.operands if self._operand_slot(cut, 1).known is None]

    def _operand_slot(self, cut: AxisCut, size: int) -> Slot:
        """How a tile of an operand enters. A known array stays so only if its tiles are alike."""
        slot = self._survey.slots[cut.variable]
        if cut.axis is None or (size == self.length and not cut.reach):
            return slot
        known = None
        if slot.known is not None and (small := unbroadcast(slot.known)).shape[cut.axis] == 1:
            known = np.broadcast_to(small, self._shape(cut, size))
        return dataclasses.replace(slot.resized(self._shape(cut, size)), known=known)

    def tile(self, size: int, results: Sequence[Slot]) -> Tile:
        """The turn for tiles of so many units, given the slots of the whole mapped results."""
        carry = [each.slot for each in self.carries]
        operands = [self._operand_slot(cut, size) for cut in self.operands]
        inputs = [*operands, *carry, Slot((), np.dtype(np.int32), (0, self.length - 1))]
        tiles = [slot.resized(self._shape(cut, size)) for slot, cut in zip(results, self.mapped)]
        avals = [jax.core.ShapedArray(slot.shape, _jax_type(slot)) for slot in inputs]
        body = steps.trace(functools.partial(self._compute, size), avals)
        return Tile(body, inputs, [*carry, *tiles])

    def _compute(self, size: int, *arrays: Any) -> list[Any]:
        values, rest = dict(zip(self.operands, arrays)), iter(arrays[len(self.operands) :])
        carry = {step: [next(rest) for _ in own] for step, own in self.folded.items()}
        start = next(rest)
        for step, split in self._work:
            operands, made = [values[cut] for cut in _reads(step, split)], _writes(step, split)
            with step.in_its_line():
                if split.reach:
                    operands[0] = self._padded(step, _reads(step, split)[0], operands, start)
                if split.fold:
                    unit = splits.length(step, split) // self.length
                    stretch = folds.Stretch(start * unit, size * unit)
                    carry[step], results = folds.folded(step, split, operands, carry[step], stretch)
                else:
                    first = next((cut for cut in made if cut.axis is not None), made[0])
                    results = through.on_tile(step, split, operands, self._shape(first, size))
            values.update(zip(made, results, strict=True))
        return [*(x for own in carry.values() for x in own), *(values[cut] for cut in self.mapped)]

    def _padded(self, step: Step, cut: AxisCut, operands: Sequence[Any], start: Any) -> Any:
        """A tile that may reach past the ends of its array, with the step's padding there."""
        assert cut.reach is not None and cut.axis is not None
        whole, (extent, before, extra) = cut.variable.aval.shape[cut.axis], cut.reach
        tile, name = operands[0], step.name.removeprefix("reduce_window_")
        if name == "slice" or (before <= 0 and extent + extra - before <= whole):
            return tile
        shape = [n if axis == cut.axis else 1 for axis, n in enumerate(tile.shape)]
        places = lax.broadcasted_iota(np.int32, shape, cut.axis)
        places += cut.reach.first(start, self.length)
        fill = operands[1] if name == "pad" else folds.identity(name, tile.dtype)
        return jnp.where((places >= 0) & (places < whole), tile, fill)

    def _shape(self, cut: AxisCut, size: int) -> Shape:
        shape = list(cut.variable.aval.shape)
        if cut.axis is not None:
            shape[cut.axis] = (cut.reach or Reach(shape[cut.axis])).size(size, self.length)
        return tuple(shape)


def _jax_type(slot: Slot) -> Any:
    return jnp.dtype(slot.dtype.name) if slot.is_secret else slot.dtype


def _operands(step: Step, split: Split) -> list[AxisCut]:
    def reach(variable: Variable, axis: int) -> Reach | None:
        if not split.ahead:
            return split.reach
        own = split.reach or Reach(variable.aval.shape[axis])
        return own.behind(split.ahead, splits.length(step, split))

    pairs = zip(step.inputs, split.inputs)
    return [AxisCut(v, axis, None if axis is None else reach(v, axis)) for v, axis in pairs]


def _reads(step: Step, split: Split) -> list[AxisCut]:
    return [cut for n, cut in enumerate(_operands(step, split)) if n not in split.started]


def _writes(step: Step, split: Split) -> list[AxisCut]:
    pairs = zip(step.outputs, split.outputs, strict=True)
    cuts = (AxisCut(v, axis, None if axis is None else split.ahead) for v, axis in pairs)
    return [cut for cut in cuts if cut.axis is not None or not split.fold]


def _cuts(step: Step, split: Split) -> Iterator[AxisCut]:
    """The tiles by which a loop may spread to other steps."""
    cuts = *_writes(step, split), *_reads(step, split)
    return (cut for cut in cuts if cut.axis is not None and not cut.reach)
