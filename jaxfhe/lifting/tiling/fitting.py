"""Planning a body so that it stays within some room, in bytes.

A body that is too large becomes three parts: what a loop needs, the loop over tiles, and the rest.
The first and the last are bodies again, and are fitted in the same way. So is a tile that is too
large even with one unit, which gives a loop within a loop.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxfhe import circuit
from jaxfhe.circuit import Plan, Setting, Sizes
from jaxfhe.circuit.assembly import Assembly, with_unpacking
from jaxfhe.circuit.kinds.columns import Rearrange
from jaxfhe.lifting import regions
from jaxfhe.lifting.interpreter import CONTROL_FLOW
from jaxfhe.lifting.regions import Region, Slot, Slots, bytes_of
from jaxfhe.lifting.steps import Body, Step, Variable
from jaxfhe.lifting.tiling import enclosures, stored
from jaxfhe.lifting.tiling.divisions import Division
from jaxfhe.lifting.tiling.loops import Loop
from jaxfhe.lifting.tiling.sizing import TOLERATED, Sizer, Tiling, tile_work
from jaxfhe.lifting.tiling.surveys import Survey, surveyed

# What one part hands to another may take the first share of the room. Failing that, arrays that
# take more than the second share are computed again where they are needed: at first only after a
# loop, and then within it too.
_HELD_SHARES = (0.9, 0.9), (1 / 16, 0.9), (1 / 16, 1 / 16)

# The same for an array that a selection, or a loop of the program's own, takes whole.
_WHOLE_SHARES = 1 / 2, 1 / 16

# The most steps around which loops are sought, if those around the heaviest give nothing to hold.
_MOST_SEEDS = 6

# Every part that does not fit sends the search down another path. This many end it.
_MOST_FAILURES = 24


@dataclass
class Fitter:
    """Makes plans that fit. `Budget` explains its fields."""

    setting: Setting
    sizes: Sizes
    streams: bool
    is_optional: bool
    _failures: list[Body] = field(default_factory=list)

    def whole(self, body: Body, inputs: Slots, outputs: Slots) -> Plan:
        """The plan without tiles."""
        region = Region(lambda interpreter, values: interpreter.run(body, values), inputs, outputs)
        plan = functools.partial(circuit.quickest, region, setting=self.setting)
        return with_unpacking(plan, regions.types_of(inputs))

    def plan(
        self,
        body: Body,
        inputs: Slots,
        outputs: Slots,
        room: int,
        whole: Plan | None = None,
        *,
        is_call: bool = False,
    ) -> Plan | None:
        """A plan that takes at most `room` beside its operands; None if none is found.

        Args:
            whole: The plan without tiles, if the caller has it.
            is_call: Whether the body is the whole lifted function.
        """
        if found := stored.selected(body, inputs, self.sizes, _WHOLE_SHARES[0] * room):
            plan = self._after_selecting(found, inputs, outputs, room, is_call)
            if plan and not (whole and whole.price.bootstraps < plan.price.bootstraps):
                return plan
            whole = whole or self.whole(body, inputs, outputs)
            return whole if whole.peak_bytes(self.sizes, is_call=is_call) <= room else plan
        whole = whole or self.whole(body, inputs, outputs)
        fits = whole.peak_bytes(self.sizes, is_call=is_call) <= room
        bootstraps = whole.price.bootstraps
        if fits and not (self.streams and bootstraps > tile_work(whole)):
            return whole
        best = whole if fits else None
        has_effects = any(step.equation.effects for step in body.steps)
        if bytes_of(outputs, self.sizes) <= room and not has_effects:
            survey = surveyed(stored.with_copies(body, inputs), inputs, self.setting)
            for plan in self._attempts(survey, outputs, room, bootstraps, fits or self.is_optional):
                if plan and plan.peak_bytes(self.sizes, is_call=is_call) <= room:
                    if plan.price.bootstraps <= (1 + TOLERATED) * bootstraps:
                        return plan
                    best = min(best or plan, plan, key=lambda each: each.price.bootstraps)
                    self._failures.append(body)
                if len(self._failures) > _MOST_FAILURES:
                    break
        if not best:
            self._failures.append(body)
        return best

    def _after_selecting(
        self, found: stored.Narrowed, inputs: Slots, outputs: Slots, room: int, is_call: bool
    ) -> Plan | None:
        """The plan that first makes new columns of the elements of the old."""
        numbered = [
            Slot(x.shape, np.dtype(np.int32)) if x and stored.is_column(x) else x for x in inputs
        ]
        needed = [x if x and not x.is_secret else None for x in numbered]
        numbers = [Slot(slot.shape, np.dtype(np.int32)) for slot in found.slots]
        crossing = [n for n, slot in enumerate(inputs) if slot and slot.known is None]
        read = [n for n in crossing if needed[n]]
        instruction = functools.partial(
            Rearrange,
            positions=self.whole(found.positions, needed, numbers),
            sources=tuple(tuple(map(read.index, own)) for own in found.sources),
        )
        assembly = Assembly(self.setting, regions.types_of(inputs))
        operands = [assembly.inputs[crossing.index(n)] for n in read]
        columns = assembly.run(instruction, operands, regions.types_of(found.slots))
        spare = room - bytes_of(found.slots, self.sizes)
        rest = self.plan(found.body, [*inputs, *found.slots], outputs, spare, is_call=is_call)
        plan = rest and assembly.plan(assembly.call(rest, [*assembly.inputs, *columns]))
        return plan if plan and plan.peak_bytes(self.sizes, is_call=is_call) <= room else None

    def _attempts(
        self, survey: Survey, outputs: Slots, room: int, bootstraps: int, briefly: bool
    ) -> Iterator[Plan | None]:
        """Plans in tiles, the most promising first; `briefly`, only the first."""
        costly = [step for step in survey.body.steps if survey.weight(step)]
        if not costly:
            return
        tried = set[Any]()
        for shares in _HELD_SHARES[: 1 if briefly else None]:
            divisions = self._divisions(survey, outputs, costly, *(x * room for x in shares))
            new = [division for key, division in divisions.items() if key not in tried]
            tried.update(divisions)
            if found := self._best_loop(survey, new, room, bootstraps, briefly):
                yield found[0].plan(self.plan, self.setting, room, found[1])
        if self.streams and max(costly, key=survey.weight).name in CONTROL_FLOW:
            briefly = False  # The tiles of a branch or a loop may have to lie within it.
        if not briefly:
            yield from self._around_control(survey, outputs, room, costly)
        if len(costly) > 1 and not briefly:
            yield self._in_halves(survey, outputs, room, costly)

    def _divisions(
        self, survey: Survey, outputs: Slots, costly: Sequence[Step], most: float, most_taken: float
    ) -> dict[Any, Division]:
        """The loops around the heaviest step that gives some, each under a key of its own."""
        divisions, seeds = {}, sorted(costly, key=survey.weight, reverse=True)
        for _ in range(_MOST_SEEDS):
            seed, seen = seeds[0], set(seeds[:1])
            for split in survey.splits(seed):
                for folds_products in (False, True):
                    loop = Loop(survey, seed, split, folds_products)
                    division = Division(survey, outputs, self.sizes, loop, most, most_taken)
                    divisions[(*loop.inside.items(), None, *division.identity)] = division
                    seen.update(loop.inside)
            seeds = [step for step in seeds if step not in seen]
            if (
                not divisions
                or not seeds
                or any(x.turn and x.turn.steps for x in divisions.values())
            ):
                break
        return divisions

    def _around_control(
        self, survey: Survey, outputs: Slots, room: int, costly: Sequence[Step]
    ) -> Iterator[Plan | None]:
        """Plans with tiles within a loop or a branch that has a large operand, or all the work."""

        def large(step: Step, share: float) -> frozenset[Variable]:
            made = (v for v in enclosures.fixed_operands(step) if v in survey.makers)
            return frozenset(v for v in made if survey.exceeds(self.sizes, share * room, v))

        def opened(step: Step) -> Iterator[Plan | None]:
            if body := enclosures.opened(survey, step):
                yield self.plan(body, [survey.slots.get(v) for v in body.inputs], outputs, room)

        def enclosed(step: Step) -> Iterator[Plan | None]:
            shares = {large(step, share): share for share in _WHOLE_SHARES[::-1]}
            for share in sorted(shares.values(), reverse=True):
                is_large = functools.partial(survey.exceeds, self.sizes, share * room)
                middle = enclosures.Enclosure(survey, step, is_large)
                division = Division(survey, outputs, self.sizes, middle, share * room)
                yield division.plan(self.plan, self.setting, room)

        for step in (each for each in survey.body.steps if each.name in CONTROL_FLOW):
            # Opened, a loop makes a large operand once. Enclosed, it does so in every turn.
            is_large = bool(large(step, _WHOLE_SHARES[-1]))
            if is_large or costly == [step]:
                ways = [opened] if enclosures.is_choice(survey, step) else [enclosed, opened]
                for way in ways[:: -1 if is_large else 1]:
                    yield from way(step)
                return

    def _best_loop(
        self,
        survey: Survey,
        divisions: Sequence[Division],
        room: int,
        bootstraps: int,
        briefly: bool,
    ) -> tuple[Division, Tiling] | None:
        """The first loop that adds few bootstraps, or else the one that adds the fewest.

        A loop within a loop takes long to plan, and is not tried `briefly`.
        """
        # A tile fills the device, and a shallow circuit would only add bootstraps to every one.
        goal = "throughput" if self.setting.goal == "auto" else self.setting.goal
        setting = dataclasses.replace(self.setting, goal=goal)
        inner = dataclasses.replace(self, setting=setting, streams=False)
        per_weight = bootstraps / sum(map(survey.weight, survey.body.steps))

        def rank(division: Division) -> tuple[bool, int]:
            """A loop that takes its units in order cannot leave them on their own devices."""
            is_ordered = division.turn is not None and division.turn.is_ordered
            return is_ordered and setting.shards > 1, division.outside

        sizers = {
            division: Sizer(inner, division.turn, division.mapped, room - division.held_bytes)
            for division in sorted(divisions, key=rank)
            if division.turn and division.turn.steps and division.held_bytes < room
        }
        if self.streams and briefly:  # A short axis, such as that of `vmap`, gives long tiles.
            fine = next((division for division in sizers if sizers[division].is_fine), None)
            sizers = dict(sorted(sizers.items(), key=lambda item: item[0] is not fine))
        best, least = None, math.inf
        for nests in (False,) if briefly else (False, True):
            for division, sizer in sizers.items():
                if len(self._failures) <= _MOST_FAILURES and (tiling := sizer.tiling(nests)):
                    added = tiling.added + per_weight * division.repeated
                    if added <= TOLERATED * tiling.untiled:
                        return division, tiling
                    if added < least:
                        best, least = (division, tiling), added
            if least <= TOLERATED * bootstraps:
                break
        return best

    def _in_halves(
        self, survey: Survey, outputs: Slots, room: int, costly: Sequence[Step]
    ) -> Plan | None:
        """Runs some steps after the others. It cuts near the middle, where little is handed on."""
        count = len(costly)
        places = range(max(count // 4, 1), count - count // 4, max(count // 32, 1))
        divisions = [Division(survey, outputs, self.sizes, costly[:n], math.inf) for n in places]
        return min(divisions, key=lambda each: each.held_bytes).plan(self.plan, self.setting, room)
