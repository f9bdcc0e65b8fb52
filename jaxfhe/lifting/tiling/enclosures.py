"""Tiles within a loop or a branch of the program's own.

Either the step is *opened*, so that its body's steps can share tiles with those around it, or it is
*enclosed*: its bodies are fitted one by one. An operand that is too large to hold, such as a stored
column or a broadcast, is then made within them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfhe.circuit import Plan
from jaxfhe.circuit.kinds.control import Scan, Switch, While
from jaxfhe.circuit.plan.plans import Instruction
from jaxfhe.lifting import steps, taint
from jaxfhe.lifting.regions import Slot, Slots
from jaxfhe.lifting.steps import Body, Step, Variable, loop_arity
from jaxfhe.lifting.taint import Taint
from jaxfhe.lifting.tiling.surveys import Survey
from jaxfhe.lifting.tiling.through import run

# Each turn may need a loop of its own, and the search for those takes long.
_MOST_UNROLLED_TURNS = 8


def fixed_operands(step: Step) -> tuple[Variable, ...]:
    """What every turn of a loop, or every branch, takes whole and unchanged."""
    if step.name == "cond":
        return step.inputs[1:]
    return step.inputs[: step.params.get("cond_nconsts", 0) + loop_arity(step)[0]]


def is_choice(survey: Survey, step: Step) -> bool:
    """Whether it is a branch that the server does not take while running, and so must be opened."""
    return step.name == "cond" and (
        survey.is_known(v := step.inputs[0]) or survey.slots[v].is_secret
    )


def opened(survey: Survey, step: Step) -> Body | None:
    """The survey's body with plain steps in place of this one, if there are such and few."""
    function: Callable[..., list[Any]]
    if is_choice(survey, step):
        function = functools.partial(_branch, survey.slots[step.inputs[0]].known)
    elif step.name != "scan" or not step.params["length"]:
        return None
    elif not loop_arity(step)[1] and len(step.inputs) > loop_arity(step)[0] and _may_map(step):
        function = _mapped
    elif step.params["length"] <= _MOST_UNROLLED_TURNS:
        function = _unrolled
    else:
        return None

    body, avals = survey.body, [v.plain_aval for v in step.inputs]
    is_needed = [v is not None for v in step.bodies[0].outputs]
    with step.in_its_line():
        own = steps.trace(lambda *xs: list(compress(function(step, *xs), is_needed)), avals)
    names: dict[Any, Any] = dict(zip(own.inputs, step.inputs))
    names.update(zip(compress(step.outputs, is_needed), [names.get(v, v) for v in own.outputs]))
    place = body.steps.index(step)
    inline = (*body.steps[:place], *own.steps, *body.steps[place + 1 :])
    return steps.pruned(_renamed(Body(body.inputs, inline, body.outputs), names))


def _renamed(body: Body, names: dict[Any, Any]) -> Body:
    """The body that reads other variables in place of some."""
    own = (
        dataclasses.replace(x, inputs=tuple(names.get(v, v) for v in x.inputs)) for x in body.steps
    )
    return Body(body.inputs, tuple(own), tuple(names.get(v, v) for v in body.outputs))


def _branch(known: Any, step: Step, index: Any, *operands: Any) -> list[Any]:
    if known is not None:
        return run(step.bodies[min(max(int(known), 0), len(step.bodies) - 1)], *operands)
    options = zip(*(run(branch, *operands) for branch in step.bodies))
    return [None if own[0] is None else lax.select_n(index, *own) for own in options]


def _may_map(step: Step) -> bool:
    """Whether `vmap` surely does what a loop over the step would.

    It runs both sides of a branch, so it may enter a `while_loop` that was guarded and never ends.
    It also gives some random generators other numbers, and calls a callback in another way.
    """
    if step.name in ("while", "pure_callback") or step.name.startswith(("random_", "rng_")):
        return False
    return all(_may_map(inner) for body in step.bodies for inner in body.steps)


def _mapped(step: Step, *operands: Any) -> list[Any]:
    fixed = loop_arity(step)[0]
    return jax.vmap(functools.partial(run, step.bodies[0], *operands[:fixed]))(*operands[fixed:])


def _unrolled(step: Step, *operands: Any) -> list[Any]:
    (fixed, count), direction = loop_arity(step), -1 if step.params["reverse"] else 1
    carry, made = list(operands[fixed : fixed + count]), []
    for turn in range(step.params["length"])[::direction]:
        rows = [lax.index_in_dim(x, turn, keepdims=False) for x in operands[fixed + count :]]
        results = run(step.bodies[0], *operands[:fixed], *carry, *rows)
        carry = [old if new is None else new for old, new in zip(carry, results)]
        made.append(results[count:])
    return [*carry, *(None if x[0] is None else jnp.stack(x) for x in zip(*made[::direction]))]


class Enclosure:
    """A loop, or a branch on a clear index, whose bodies make its large operands for themselves.

    Attributes:
        fixed: What the bodies take from outside, whole and unchanged.
        others: The index, or the first carry and the sequences, and how each enters.
        results: What it gives, and how.
    """

    def __init__(self, survey: Survey, step: Step, is_large: Callable[[Variable], bool]) -> None:
        self._survey, self.step, slots = survey, step, survey.slots
        self._operands = fixed_operands(step)
        small = {
            v for v, maker in survey.makers.items() if not is_large(v) and not survey.is_free(maker)
        }
        self._work = survey.needed(self._operands, small)
        made = {v for each in self._work for v in each.outputs}
        read = [*self._operands, *(v for each in self._work for v in each.inputs)]
        self.fixed = [v for v in dict.fromkeys(read) if v not in made and v.constant is None]

        taints = [Taint.SECRET if slots[v].is_secret else Taint.CLEAR for v in step.inputs]
        self._outputs = [
            Slot.for_any(own.aval, bool(found) or (v in slots and slots[v].is_secret))
            if own
            else None
            for v, own, found in zip(
                step.outputs, step.bodies[-1].outputs, taint.results(step, taints)
            )
        ]
        pairs = zip(step.outputs, self._outputs)
        self.results = [(v, slot.resized(v.aval.shape)) for v, slot in pairs if slot]

        is_loop = step.name != "cond"
        self._carry = self._outputs[: loop_arity(step)[1]] if is_loop else []
        rest = step.inputs[len(self._operands) :] if is_loop else step.inputs[:1]
        self._sequences = [
            dataclasses.replace(slots[v], known=None, crossing=None)
            for v in rest[len(self._carry) :]
        ]
        self.others = [(v, s) for v, s in zip(rest, [*self._carry, *self._sequences]) if s]

    def instruction(
        self, planner: Callable[..., Plan | None], fixed: Sequence[Slot], room: int
    ) -> Callable[..., Instruction] | None:
        """What runs it, given its registers; None if a body does not fit."""
        step, crossing = self.step, sum(slot.known is None for slot in fixed)

        def planned(body: Body, operands: Sequence[Variable], own: Slots, out: Slots) -> Any:
            inner = _renamed(body, dict(zip(body.inputs, operands)))
            inputs = *self.fixed, *body.inputs[len(operands) :]
            whole = Body(inputs, (*self._work, *inner.steps), inner.outputs)
            return planner(steps.pruned(whole), [*fixed, *own], out, room)

        if step.name == "cond":
            plans = tuple(planned(x, self._operands, [], self._outputs) for x in step.bodies)
            return functools.partial(Switch, branches=plans) if all(plans) else None
        tested = step.params.get("cond_nconsts", 0)
        rows = [slot.resized(slot.shape[1:]) for slot in self._sequences]
        body = planned(step.bodies[-1], self._operands[tested:], self._carry + rows, self._outputs)
        if body and step.name == "while":
            answer = [Slot.for_any(v.aval, is_secret=False) for v in step.bodies[0].outputs if v]
            test = planned(step.bodies[0], self._operands[:tested], self._carry, answer)
            return test and functools.partial(While, test=test, body=body, fixed=crossing)
        return body and functools.partial(
            Scan,
            body=body,
            fixed=crossing,
            carried=sum(map(bool, self._carry)),
            length=step.params["length"],
            reverse=step.params["reverse"],
        )
