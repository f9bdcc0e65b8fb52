"""A body in three parts: what a loop needs, the loop, and the rest."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from jaxfhe.circuit import Plan, Setting, Sizes
from jaxfhe.circuit.assembly import Assembly
from jaxfhe.circuit.kinds.tiles import Tiles
from jaxfhe.circuit.plan.plans import Register
from jaxfhe.lifting.regions import Slot, Slots, bytes_of, types_of
from jaxfhe.lifting.steps import Body, Step, Variable
from jaxfhe.lifting.tiling.enclosures import Enclosure
from jaxfhe.lifting.tiling.loops import Loop, Turn
from jaxfhe.lifting.tiling.sizing import Tiling
from jaxfhe.lifting.tiling.surveys import Survey

Planner = Callable[[Body, Slots, Slots, int], Plan | None]
"""Plans a body, for the slots of its inputs and outputs, within so many bytes."""


class Division:
    """What the parts of a body hand to one another.

    Args:
        outputs: The slots of the body's results.
        middle: The loop. Without one, these are the steps of the first part.
        most: An array of more bytes than this is not handed on, but computed again.
        most_taken: The same for an array of which the loop takes tiles.

    Attributes:
        handed: What the first part computes for the others.
        turn: The work of the loop, if there is one.
        outside: The weight of the steps that run outside the loop.
        repeated: The weight of the steps that run twice.
    """

    def __init__(
        self,
        survey: Survey,
        outputs: Slots,
        sizes: Sizes,
        middle: Loop | Enclosure | Sequence[Step],
        most: float,
        most_taken: float = math.inf,
    ) -> None:
        self._survey, self._outputs, self._sizes, self._most = survey, outputs, sizes, most
        self.turn: Turn | None = None
        self._enclosure = middle if isinstance(middle, Enclosure) else None
        taken: list[Variable] = []
        results: list[Variable] = []
        if isinstance(middle, Loop):
            folded = {
                v for step, split in middle.inside.items() if split.fold for v in step.outputs
            }
            folded = {v for v in folded if v in survey.slots and middle.axis_of(v) is None}
            _, results = self._after(self._worth_handing(list(middle.inside)) | folded)
            self.turn = middle.giving(results, functools.partial(survey.exceeds, sizes, most_taken))
            taken = [cut.variable for cut in self.turn.operands]
            taken += [carry.first for carry in self.turn.carries]
            taken = [v for v in taken if v in survey.makers and not survey.is_known(v)]
            middle = survey.needed(taken, ())
        elif isinstance(middle, Enclosure):
            results = [v for v, _ in middle.results]
            taken = [v for v in middle.fixed if v in survey.makers and not survey.is_known(v)]
            middle = survey.needed([*taken, *(v for v, _ in middle.others)], ())
        last, read = self._after(self._worth_handing(middle) | {*results})
        self.handed = list(dict.fromkeys([*taken, *(v for v in read if v not in results)]))
        work, inside = (
            [*survey.needed(self.handed, ()), *last],
            self.turn.steps if self.turn else [],
        )
        self.outside = sum(map(survey.weight, work))
        once = sum(map(survey.weight, {*work, *inside}))
        self.repeated = self.outside + sum(map(survey.weight, inside)) - once

    def _worth_handing(self, part: Sequence[Step]) -> set[Variable]:
        """Those of the variables that some steps make which need not be made again."""
        survey = self._survey
        return {
            v
            for step in part
            for v in step.outputs
            if v in survey.slots
            if v in survey.body.outputs
            or not (survey.is_free(step) or survey.exceeds(self._sizes, self._most, v))
        }

    def _after(self, given: set[Variable]) -> tuple[list[Step], list[Variable]]:
        """The steps that are left once these variables are known, and those that they read."""
        wanted = [v for v in self._survey.body.outputs if v]
        last = self._survey.needed(wanted, given)
        read = dict.fromkeys([*wanted, *(v for step in last for v in step.inputs)])
        return last, [v for v in read if v in given and not self._survey.is_known(v)]

    @property
    def identity(self) -> tuple[Variable, ...]:
        """Equal for two divisions around one loop only if they are the same."""
        return (*self.handed, *(cut.variable for cut in (self.turn.mapped if self.turn else ())))

    @property
    def mapped(self) -> list[Slot]:
        """The slots of the arrays that the loop puts together."""
        return [self._slot(cut.variable) for cut in self.turn.mapped] if self.turn else []

    @property
    def held_bytes(self) -> int:
        """What the first part and the loop hand on. A carry is held as it is and as it will be."""
        carried = [carry.slot for carry in self.turn.carries] if self.turn else []
        return bytes_of([*map(self._slot, self.handed), *self.mapped, *2 * carried], self._sizes)

    def _slot(self, variable: Variable) -> Slot:
        """How a variable is handed on. A result of the body takes its final form at once."""
        slot = self._survey.slots[variable]
        for output, final in zip(self._survey.body.outputs, self._outputs):
            if output is variable and final and final.is_secret and slot.is_secret:
                # A carry's type may be too narrow for the values, which then wrap.
                fits = final.type.dtype.bits >= slot.type.dtype.bits and not final.bounds
                return dataclasses.replace(slot, crossing=final.type) if fits else slot
        return slot

    def plan(
        self, planner: Planner, setting: Setting, room: int, tiling: Tiling | None = None
    ) -> Plan | None:
        """The plan that runs the parts one after another; None if one of them does not fit."""
        survey, turn = self._survey, self.turn
        parts = _Parts(survey, planner, setting, self._sizes, room)
        handed = [(v, self._slot(v)) for v in self.handed]
        carries = [(carry.first, carry.slot) for carry in turn.carries] if turn else []
        carries += self._enclosure.others if self._enclosure else []
        if (registers := parts.compute([*handed, *carries], ())) is None:
            return None
        parts.held.update((v, (slot, register)) for (v, slot), register in zip(handed, registers))
        if turn and tiling:
            parts.loop(turn, tiling, registers[len(handed) :], self.mapped)
        if self._enclosure and not parts.enclose(self._enclosure, registers[len(handed) :]):
            return None

        pairs = zip(survey.body.outputs, self._outputs)
        wanted = [(v, slot) for v, slot in pairs if v and slot and slot.known is None]
        ready = [parts.made(*pair) for pair in wanted]
        missing = [pair for pair, register in zip(wanted, ready) if not register]
        if (last := parts.compute(missing, [*filter(None, ready)])) is None:
            return None
        rest = iter(last)
        return parts.assembly.plan([register or next(rest) for register in ready])


class _Parts:
    """A plan that is put together part by part.

    Attributes:
        held: The variables that have a register so far, and the slot that each is held in.
    """

    def __init__(
        self, survey: Survey, planner: Planner, setting: Setting, sizes: Sizes, room: int
    ) -> None:
        self._survey, self._planner, self._sizes, self._room = survey, planner, sizes, room
        inputs = [v for v in survey.body.inputs if v in survey.slots and not survey.is_known(v)]
        self.assembly = Assembly(setting, [survey.slots[v].type for v in inputs])
        self.held = {v: (survey.slots[v], r) for v, r in zip(inputs, self.assembly.inputs)}

    def made(self, variable: Variable, slot: Slot) -> Register | None:
        """The register in which an earlier part left a variable in this form, if one did."""
        if variable not in self.held or variable in self._survey.body.inputs:
            return None
        own, register = self.held[variable]
        return register if own.type == slot.type else None

    def compute(
        self, wanted: Sequence[tuple[Variable, Slot]], kept: Sequence[Register]
    ) -> Sequence[Register] | None:
        """Appends a part, and gives its registers; None if it does not fit beside `kept`."""
        if not wanted:
            return []
        survey, held, (variables, slots) = self._survey, self.held, zip(*wanted)
        steps = survey.needed([v for v in variables if v in survey.slots], held)
        made = {v for step in steps for v in step.outputs}
        read = dict.fromkeys([*variables, *(v for step in steps for v in step.inputs)])
        given = [v for v in read if v.constant is None and v not in made]
        registers = [held[v][1] for v in given if v in held]
        live = {*kept, *registers} - {*self.assembly.inputs}
        plan = self._planner(
            Body(tuple(given), tuple(steps), variables),
            [held[v][0] if v in held else survey.slots[v] for v in given],
            slots,
            self._room - sum(register.share(self._sizes) for register in live),
        )
        return self.assembly.call(plan, registers) if plan else None

    def enclose(self, enclosure: Enclosure, others: Sequence[Register]) -> bool:
        """Appends a loop or a branch of the program's own, if its bodies fit."""
        survey, held = self._survey, self.held
        fixed = [held[v][0] if v in held else survey.slots[v] for v in enclosure.fixed]
        registers = [held[v][1] for v in enclosure.fixed if v in held]
        slots = [slot for _, slot in enclosure.results]
        live = {*others, *(register for _, register in held.values())} - {*self.assembly.inputs}
        room = self._room - sum(x.share(self._sizes) for x in live) - bytes_of(slots, self._sizes)
        instruction = enclosure.instruction(self._planner, fixed, room)
        if not instruction:
            return False
        reads = [*others, *registers] if enclosure.step.name == "cond" else [*registers, *others]
        made = self.assembly.run(instruction, reads, types_of(slots))
        for (result, slot), register in zip(enclosure.results, made, strict=True):
            if result in survey.slots and not survey.is_known(result):
                held[result] = (
                    dataclasses.replace(survey.slots[result], crossing=slot.type),
                    register,
                )
        return True

    def loop(
        self, turn: Turn, tiling: Tiling, carried: Sequence[Register], mapped: Sequence[Slot]
    ) -> None:
        """Appends the loop, given the first values of its carries."""
        slots, assembly = self._survey.slots, self.assembly
        cuts = turn.crossing
        operands = [
            self.held[v][1] if v in self.held else assembly.constant(slots[v].known)
            for v, *_ in cuts
        ]
        last = [assembly.register(carry.slot.type) for carry in turn.carries]
        filled = [assembly.register(slot.type) for slot in mapped]
        assembly.instructions.append(
            Tiles(
                reads=(*operands, *carried),
                writes=(*last, *filled),
                cuts=tuple(cut.axis for cut in cuts),
                reaches=tuple(cut.reach for cut in cuts),
                places=tuple(int(cut.axis or 0) for cut in turn.mapped),
                length=turn.length,
                runs=tiling.runs,
                size=tiling.size,
                body=tiling.body,
                rest=tiling.rest,
            )
        )
        for (_, slot, result), register in zip(turn.carries, last, strict=True):
            if result and not self._survey.is_known(result):
                self.held[result] = dataclasses.replace(slots[result], crossing=slot.type), register
        self.held.update(zip((cut.variable for cut in turn.mapped), zip(mapped, filled)))
