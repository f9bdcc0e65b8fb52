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

import jax
from jax import lax

from jaxfhe import circuit
from jaxfhe.circuit import Plan, Setting, Sizes
from jaxfhe.circuit.assembly import with_unpacking
from jaxfhe.lifting import regions, steps
from jaxfhe.lifting.interpreter import CONTROL_FLOW, Interpreter
from jaxfhe.lifting.regions import Region, Slots, bytes_of
from jaxfhe.lifting.steps import Body, Step
from jaxfhe.lifting.tiling.divisions import Division
from jaxfhe.lifting.tiling.loops import Loop
from jaxfhe.lifting.tiling.sizing import TOLERATED, Sizer, Tiling, tile_work
from jaxfhe.lifting.tiling.surveys import Survey, outputs_of, surveyed

# What one part hands to another may take the first share of the room. Failing that, arrays that
# take more than the second share are computed again where they are needed.
_HELD_SHARES = 0.9, 1 / 16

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
        whole = whole or self.whole(body, inputs, outputs)
        fits = whole.peak_bytes(self.sizes, is_call=is_call) <= room
        bootstraps = whole.price.bootstraps
        if fits and not (self.streams and bootstraps > tile_work(whole)):
            return whole
        best = whole if fits else None
        has_effects = any(step.equation.effects for step in body.steps)
        if bytes_of(outputs, self.sizes) <= room and not has_effects:
            survey = surveyed(_with_copies(body, inputs), inputs, self.setting)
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

    def _attempts(
        self, survey: Survey, outputs: Slots, room: int, bootstraps: int, briefly: bool
    ) -> Iterator[Plan | None]:
        """Plans in tiles, the most promising first; `briefly`, only the first."""
        costly = [step for step in survey.body.steps if survey.weight(step)]
        if not costly:
            return
        seed, tried = max(costly, key=survey.weight), set[Any]()
        for share in _HELD_SHARES[: 1 if briefly else None]:
            divisions = {}
            for split in survey.splits(seed):
                for folds_products in (False, True):
                    loop = Loop(survey, seed, split, folds_products)
                    division = Division(survey, outputs, self.sizes, loop, share * room)
                    divisions[(*loop.inside.items(), None, *division.identity)] = division
            new = [division for key, division in divisions.items() if key not in tried]
            tried.update(divisions)
            if found := self._best_loop(survey, new, room, bootstraps, briefly):
                yield found[0].plan(self.plan, self.setting, room, found[1])
        if len(costly) > 1 and not briefly:
            yield self._in_halves(survey, outputs, room, costly)
        elif seed.name in CONTROL_FLOW and not briefly:
            yield self._with_fitted_bodies(survey, seed, outputs, room)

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

    def _with_fitted_bodies(self, survey: Survey, step: Step, outputs: Slots, room: int) -> Plan:
        """The plan in which the bodies of a loop or a branch are themselves in tiles."""
        inputs = [survey.slots.get(v) for v in survey.body.inputs]
        # A loop holds copies of its operands, and its results as they are and as they will be.
        room -= 2 * bytes_of([survey.slots.get(v) for v in step.inputs + step.outputs], self.sizes)

        def apart(body: Body, interpreter: Interpreter, values: Sequence[Any]) -> list[Any]:
            values = [x if is_read else None for x, is_read in zip(values, body.reads)]
            given = regions.slots_of(values)
            results = outputs_of(body, given, self.setting)
            if (plan := self.plan(body, given, results, room)) is None:
                return interpreter.run(body, values)
            operands, types = regions.pack(values, given), regions.types_of(results)
            return regions.unpack(circuit.call(interpreter.graph, plan, operands, types), results)

        bodies = [dataclasses.replace(x, apart=functools.partial(apart, x)) for x in step.bodies]
        fitted = dataclasses.replace(step, bodies=tuple(bodies))
        own = tuple(fitted if each is step else each for each in survey.body.steps)
        return self.whole(Body(survey.body.inputs, own, survey.body.outputs), inputs, outputs)


def _with_copies(body: Body, inputs: Slots) -> Body:
    """The body with a step for the unpacking of each column, which can then be placed like any.

    A slice of a column's rows reads the column itself, so that only those rows are unpacked.
    """
    variables, copies, own = list(body.inputs), [], list(body.steps)
    for index, (variable, slot) in enumerate(zip(body.inputs, inputs, strict=True)):
        readers = [step.name for step in body.steps if variable in step.inputs]
        if not slot or not slot.type.form or readers == ["copy"]:
            continue
        aval = jax.core.ShapedArray(variable.aval.shape, variable.aval.dtype)
        (copy,) = steps.trace(lambda x: [lax.copy_p.bind(x)], [aval]).steps
        (variables[index],) = copy.inputs
        for place, step in enumerate(own):
            is_slice = step.name == "slice" and step.inputs == (variable,)
            if is_slice and step.aval.shape[:1] != aval.shape[:1]:
                own[place] = dataclasses.replace(step, inputs=copy.inputs)
        if variable in body.outputs or any(variable in step.inputs for step in own):
            copies.append(dataclasses.replace(copy, outputs=(variable,)))
    return Body(tuple(variables), (*copies, *own), body.outputs)
