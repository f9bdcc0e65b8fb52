"""What the tiler knows of a body: who makes and reads each variable, and the range of its values.

The ranges come from interpreting the body once, into a graph that is then dropped. They hold for
any tile too, so a value that passes from one part of a program to another keeps its few digits.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import jax
import numpy as np

from jaxfhe.circuit import BlockArray, Graph, Setting, Sizes
from jaxfhe.lifting import regions, taint
from jaxfhe.lifting.interpreter import CONTROL_FLOW, Interpreter
from jaxfhe.lifting.regions import Slot, Slots
from jaxfhe.lifting.steps import Body, Step, Variable
from jaxfhe.lifting.taint import Taint
from jaxfhe.lifting.tiling import through
from jaxfhe.lifting.tiling.splits import Split
from jaxfhe.lifting.values import is_integer

_MOVES = ("broadcast_in_dim", "reshape", "squeeze", "transpose")


class Survey:
    """A body, with a slot that says what is known of each of its variables."""

    def __init__(self, body: Body, slots: dict[Variable, Slot]) -> None:
        self.body, self.slots = body, slots
        self.makers = {v: step for step in body.steps for v in step.outputs}
        self.readers: dict[Variable, list[Step]] = defaultdict(list)
        for step in body.steps:
            for variable in step.inputs:
                self.readers[variable].append(step)
        self._splits: dict[Step, list[Split]] = {}

    def is_secret(self, step: Step) -> bool:
        return any(v in self.slots and self.slots[v].is_secret for v in step.outputs)

    def is_free(self, step: Step) -> bool:
        """Whether it is better done again wherever its result is needed, than handed on.

        A broadcast would grow on the way, whole numbers would have to become true floats, and a
        widened value would have to be given digits if it was sent wide.
        """
        if step.name == "convert_element_type":
            old, new = step.inputs[0].aval.dtype, step.aval.dtype
            return is_integer(old) and (not is_integer(new) or np.can_cast(old, new))
        return step.name in _MOVES

    def splits(self, step: Step) -> list[Split]:
        """The ways to cut a step. A loop over tiles puts together only encrypted results."""
        if step not in self._splits:
            results = self.body.outputs
            self._splits[step] = [
                split
                for split in through.splits_of(step)
                if all(
                    self.slots[v].is_secret if axis is not None else split.fold
                    for v, axis in zip(step.outputs, split.outputs)
                    if v in self.slots and (axis is not None or self.readers[v] or v in results)
                )
            ]
        return self._splits[step]

    def weight(self, step: Step) -> int:
        """About how many blocks the step holds when it runs whole."""
        if self.is_free(step) or not self.is_secret(step):
            return 0
        own = [self.slots[v] for v in step.inputs + step.outputs if v in self.slots]
        return _elements(step) * max(x.type.dtype.blocks for x in own if x.is_secret)

    def exceeds(self, sizes: Sizes, most: float, variable: Variable) -> bool:
        """Whether a variable would take more than so many bytes if it were held."""
        return regions.bytes_of([self.slots.get(variable)], sizes) > most

    def needed(self, wanted: Iterable[Variable], given: Collection[Variable]) -> list[Step]:
        """The steps that compute some variables from others and from the inputs, in order."""
        live, found = set(wanted), []
        for step in reversed(self.body.steps):
            if any(v in live and v not in given and not self.is_known(v) for v in step.outputs):
                found.append(step)
                live.update(step.inputs)
        return found[::-1]

    def is_known(self, variable: Variable) -> bool:
        """Whether its value is known while planning. One that nothing needs has no slot."""
        return variable in self.slots and self.slots[variable].known is not None


def _elements(step: Step) -> int:
    """The most elements that a step's rule works on at once."""
    sizes = [v.aval.size for v in step.inputs + step.outputs]
    if step.name in CONTROL_FLOW:
        sizes += [_elements(each) for body in step.bodies for each in body.steps]
    elif step.name == "dot_general":
        summed = step.params["dimension_numbers"][0][0]
        sizes.append(sizes[-1] * math.prod(step.inputs[0].aval.shape[axis] for axis in summed))
    elif step.name == "conv_general_dilated" and sizes[-1]:
        features = step.inputs[1].aval.shape[step.params["dimension_numbers"].rhs_spec[0]]
        sizes.append(sizes[-1] * sizes[1] // features)
    elif step.name.startswith("reduce_window"):
        sizes.append(sizes[-1] * math.prod(step.params["window_dimensions"]))
    elif step.name.startswith(("gather", "scatter")):
        sizes.append(sizes[0] * math.prod(step.inputs[1].aval.shape[:-1]))
    return max(sizes)


def surveyed(body: Body, inputs: Slots, setting: Setting) -> Survey:
    """The survey of a body whose inputs have these slots."""
    given = {v: slot for v, slot in zip(body.inputs, inputs, strict=True) if slot}
    used = [*(v for step in body.steps for v in step.inputs), *filter(None, body.outputs)]
    made = [v for step in body.steps for v in step.outputs]
    variables = tuple(v for v in dict.fromkeys([*used, *made]) if v not in given)
    found = _outputs_of(Body(body.inputs, body.steps, variables), inputs, setting)
    return Survey(body, given | {v: slot for v, slot in zip(variables, found) if slot})


def _outputs_of(body: Body, inputs: Slots, setting: Setting) -> list[Slot | None]:
    """The slots of a body's outputs."""
    types, found = regions.types_of(inputs), []

    def interpret(*tracers: Any) -> None:
        graph, clear = Graph(setting), iter(tracers)
        arrays = [
            BlockArray.given(graph, x.shape, x.dtype)
            if x.kind == "encrypted"
            else x.assemble(clear)
            for x in types
        ]
        found.extend(regions.slots_of(Interpreter(graph).run(body, regions.unpack(arrays, inputs))))
        graph.nodes.clear()

    jax.make_jaxpr(interpret)(*(a for x in types if x.kind != "encrypted" for a in x.leaves(0)))
    taints = [Taint.SECRET if slot and slot.is_secret else Taint.CLEAR for slot in inputs]

    # A rule may find that a result is clear after all. In a part of the body, it might not.
    def cautious(slot: Slot | None, variable: Any, found: Taint) -> Slot | None:
        if slot is None or slot.is_secret or slot.known is not None or found != Taint.SECRET:
            return slot
        return Slot.for_any(variable.aval, is_secret=True)

    return list(map(cautious, found, body.outputs, taint.check(body, taints)))
