"""A jaxpr as a flat list of steps: calls inlined, repeats merged and dead code dropped.

A jaxpr is JAX's record of a traced function. It nests, since most `jax.numpy` functions are calls
of jaxprs of their own. A `Body` holds the same computation as `Step`s, each of which applies one
primitive to `Variable`s. Only loops, branches and the functions of reductions and scatters stay
nested, as the `bodies` of their step.

This is the only module of `lifting` that knows how jaxprs differ between JAX versions.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jaxfhe._jax import internals
from jaxfhe._jax.on_host import scan_arity

CALLS = frozenset(
    """call call_hi_primitive closed_call composite custom_jvp_call custom_vjp_call
    custom_vmap_call eval_jaxpr jit remat2""".split()  # noqa: SIM905
)
"""The primitives that only call another jaxpr."""

WINDOW = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
"""The parameters of `reduce_window` and its kin that have an element for each axis."""

_BODY_PARAMETERS = {
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "reduce": ("jaxpr",),
    "reduce_window": ("jaxpr",),
    "scatter": ("update_jaxpr",),
}
_JAX_FOLDER = f"{Path(jax.__file__).parent}/"


@dataclass(frozen=True, eq=False, slots=True)
class Variable:
    """An array of the program. One that no step computes and no caller gives has a `constant`."""

    aval: Any
    constant: Any = None

    @property
    def plain_aval(self) -> Any:
        """Its shape and dtype alone, for tracing other steps that read it."""
        return jax.core.ShapedArray(self.aval.shape, self.aval.dtype)


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    """One application of a primitive.

    Attributes:
        bodies: The primitive's own jaxprs: branches, loop bodies or a combining function.
        written: The equation that the user's code made: this one, or the call of the `jax.numpy`
            function that holds it.
    """

    equation: JaxprEqn
    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    bodies: tuple[Body, ...]
    written: JaxprEqn

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def aval(self) -> Any:
        """The type of the first result."""
        return self.outputs[0].aval

    @property
    def has_floats(self) -> bool:
        """Whether any operand or result is a float."""
        variables = self.inputs + self.outputs
        return any(jax.dtypes.issubdtype(v.aval.dtype, np.floating) for v in variables)

    def in_its_line(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which JAX takes what it traces to be written where this step was."""
        return source_info_util.user_context(self.written.source_info.traceback)

    def bind(self, *arrays: Any, **replaced: Any) -> list[Any]:
        """Applies the primitive to JAX arrays, with some of its parameters replaced."""
        primitive = self.equation.primitive
        results = primitive.bind(*arrays, **primitive.get_bind_params(self.params | replaced))
        return list(results) if primitive.multiple_results else [results]


@dataclass(frozen=True, eq=False)
class Body:
    """A function as steps in order. An output that nothing needs is None."""

    inputs: tuple[Variable, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Variable | None, ...]
    analyses: dict[Hashable, Any] = field(default_factory=dict)

    @functools.cached_property
    def last_reads(self) -> dict[Variable, int]:
        """For each variable that is read, the last step to do so; `len(steps)` for an output."""
        reads = {v: index for index, step in enumerate(self.steps) for v in step.inputs}
        return reads | {v: len(self.steps) for v in self.outputs if v}

    @property
    def reads(self) -> list[bool]:
        """Which of the inputs matter."""
        return [variable in self.last_reads for variable in self.inputs]

    @functools.cached_property
    def identity(self) -> Hashable:
        """Equal for two bodies only if they compute the same, as two traces of one function may."""
        numbers = {variable: number for number, variable in enumerate(self.inputs)}

        def name(variable: Variable | None) -> Hashable:
            if variable is None or variable.constant is None:
                return variable and numbers.setdefault(variable, len(numbers))
            return variable.aval, _contents(variable)

        return (
            tuple(variable.aval for variable in self.inputs),
            *((_operation(step), *map(name, step.inputs + step.outputs)) for step in self.steps),
            tuple(map(name, self.outputs)),
        )

    def __call__(self, *arrays: Any) -> list[Any]:
        """Runs the steps in JAX, as the jaxpr would."""
        known: dict[Any, Any] = dict(zip(self.inputs, arrays, strict=True))
        for step in self.steps:
            with step.equation.ctx.manager, step.in_its_line():
                results = step.bind(*(known.get(v, v.constant) for v in step.inputs))
            known.update(zip(step.outputs, results))
        return [v and known.get(v, v.constant) for v in self.outputs]


def _operation(step: Step) -> Hashable:
    """A step without its operands. Its bodies stand for its jaxprs, which compare by identity."""
    jaxprs = ("branches", "consts", "update_consts", *_BODY_PARAMETERS.get(step.name, ()))
    params = [item for item in step.params.items() if not (step.bodies and item[0] in jaxprs)]
    return step.equation.primitive, *params, *(body.identity for body in step.bodies)


def _contents(variable: Variable) -> Hashable:
    value, dtype = variable.constant, variable.aval.dtype
    if not isinstance(dtype, np.dtype) or not getattr(value, "is_fully_addressable", True):
        return variable  # It cannot be read here, so it equals only itself.
    return hashlib.sha256(np.asarray(value, dtype).tobytes()).digest()


def closed_over(closed: Any) -> list[Any]:
    """The tracers that a closed jaxpr holds. They are the first inputs of its `Body`."""
    return [value for value in closed.consts if isinstance(value, jax.core.Tracer)]


def flatten(closed: Any) -> Body:
    """The steps of a closed jaxpr that its results, or its effects, depend on."""
    return pruned(_body(closed, closed.consts, None))


def trace(function: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> Body:
    """The steps of a function from arrays to a list of arrays, which closes over no tracer."""
    return flatten(jax.make_jaxpr(function)(*avals))


def loop_arity(step: Step) -> tuple[int, int]:
    """How many of the inputs of a `scan` or `while` body are fixed, and how many are carried."""
    if step.name == "while":
        return step.params["body_nconsts"], len(step.outputs)
    return scan_arity(step.params)


class _Builder:
    """Collects the steps of one body, giving equal computations the same variables."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._made: dict[Hashable, Any] = {}

    def constant(self, value: Any, aval: Any) -> Variable:
        is_number = aval.shape == () and isinstance(aval.dtype, np.dtype)
        key = (aval, np.asarray(value, aval.dtype).tobytes() if is_number else id(value))
        if key not in self._made:
            # The circuit may be built long after the call, when the user has changed the array.
            own = copy.copy(value) if isinstance(value, np.ndarray) else value
            self._made[key] = Variable(aval, own), value  # which keeps its `id` from being reused
        return self._made[key][0]

    def inline(
        self, jaxpr: Any, consts: Sequence[Variable], inputs: Sequence[Variable], written: Any
    ) -> list[Variable]:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

        def read(atom: Any) -> Variable:
            return self.constant(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            results = self._add(equation, tuple(map(read, equation.invars)), written)
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add(self, equation: Any, inputs: tuple[Variable, ...], written: Any) -> Sequence[Variable]:
        if equation.primitive.name in CALLS:
            jaxpr, values = _open(internals.callee(equation))
            # JAX keeps the traces of its own functions, with the line that first called them.
            if written is None and _JAX_FOLDER in (jaxpr.debug_info.func_src_info or ""):
                written = equation if equation.primitive.name != "remat2" else None
            consts = [self.constant(x, v.aval) for x, v in zip(values, jaxpr.constvars)]
            return self.inline(jaxpr, consts, inputs, written)
        key = equation.primitive, inputs, tuple(equation.params.items())
        if equation.effects or key not in self._made:
            outputs = self._made[key] = tuple(Variable(v.aval) for v in equation.outvars)
            bodies = tuple(_body(*_open(*inner), written) for inner in _inner_jaxprs(equation))
            self.steps.append(Step(equation, inputs, outputs, bodies, written or equation))
        return self._made[key]


def _body(jaxpr: Any, values: Sequence[Any], written: Any) -> Body:
    jaxpr, builder = getattr(jaxpr, "jaxpr", jaxpr), _Builder()
    consts = [
        Variable(v.aval) if isinstance(x, jax.core.Tracer) else builder.constant(x, v.aval)
        for x, v in zip(values, jaxpr.constvars, strict=True)
    ]
    inputs = [Variable(v.aval) for v in jaxpr.invars]
    outputs = builder.inline(jaxpr, consts, inputs, written)
    captured = [variable for variable in consts if variable.constant is None]
    return Body((*captured, *inputs), tuple(builder.steps), tuple(outputs))


def _open(jaxpr: Any, consts: Sequence[Any] = ()) -> tuple[Any, Sequence[Any]]:
    return getattr(jaxpr, "jaxpr", jaxpr), consts or getattr(jaxpr, "consts", ())


def _inner_jaxprs(equation: JaxprEqn) -> list[tuple[Any, Sequence[Any]]]:
    params, name = equation.params, equation.primitive.name
    if name == "cond":
        return [(branch, ()) for branch in params["branches"]]
    consts = params.get("consts") or params.get("update_consts") or ()
    found = [params[parameter] for parameter in _BODY_PARAMETERS.get(name, ())]
    return [(jaxpr, consts) for jaxpr in found if jaxpr is not None]


def pruned(body: Body, wanted: Iterable[bool] = itertools.repeat(True)) -> Body:
    """Only the steps that have effects or that the wanted outputs need, within loops too."""
    outputs = tuple(v if is_wanted else None for v, is_wanted in zip(body.outputs, wanted))
    live, steps = set(outputs), []
    for step in reversed(body.steps):
        used = [variable in live for variable in step.outputs]
        if any(used) or step.equation.effects:
            if step.bodies:
                step = dataclasses.replace(step, bodies=_pruned_bodies(step, used))
            steps.append(step)
            live.update(step.inputs)
    return Body(body.inputs, tuple(reversed(steps)), outputs)


def _pruned_bodies(step: Step, used: list[bool]) -> tuple[Body, ...]:
    if step.name == "cond":
        return tuple(pruned(branch, used) for branch in step.bodies)
    if step.name not in ("scan", "while"):
        return step.bodies
    fixed, carried = loop_arity(step)
    tests = [pruned(test) for test in step.bodies[:-1]]
    for test in tests:
        used = [a or b for a, b in zip(used, test.reads[step.params["cond_nconsts"] :])]
    while True:  # a carry is needed if a needed result reads it
        body = pruned(step.bodies[-1], used)
        needed = [a or b for a, b in zip(used[:carried], body.reads[fixed:])]
        if needed == used[:carried]:
            return (*tests, body)
        used = needed + used[carried:]
