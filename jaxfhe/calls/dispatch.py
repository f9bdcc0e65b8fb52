"""Running a program on a user's arrays.

Under a JAX transformation, a whole program is one primitive, which is planned only when JAX lowers
it. By then `vmap` has added its axes and the number of devices is known. So a mapped call costs
what the batched call costs, and the choice between lean and shallow algorithms sees the real batch.

Under `optimize_for("reproducibility")` the batch must not show in the circuit. So the program is
planned for one element, and `vmap` is applied to the finished plan.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxfhe._jax import compiled, primitives
from jaxfhe._jax.tracing import is_eager, is_staging, is_traced
from jaxfhe.backends import memory
from jaxfhe.calls import stepwise
from jaxfhe.calls.eager import Player
from jaxfhe.calls.limits import Fitted, Limit, fitted
from jaxfhe.calls.stepwise import contents_of
from jaxfhe.circuit import ArrayType, Operand, Program
from jaxfhe.circuit.run.evaluator import Evaluator
from jaxfhe.data import deferred
from jaxfhe.errors import UnsupportedOperationError, UnsupportedParametersError
from jaxfhe.keys import ServerKey

_LEAST_NOISE_LIMIT = 2


def run_program(
    server: ServerKey, program: Program, operands: Sequence[Operand], limit: Limit | None = None
) -> list[Operand]:
    """Runs a program. The caller has checked the operands with `server._admit`.

    Args:
        limit: What the program is to be cut into tiles for, if it can be.
    """
    if (noise := server.params.max_noise_level) < _LEAST_NOISE_LIMIT:
        raise UnsupportedParametersError(
            f"max_noise_level is {noise}, so no two blocks can be added before a bootstrap. "
            f"Integer operations need at least {_LEAST_NOISE_LIMIT}, and are cheapest from 5."
        )
    is_plain = limit is None or limit.is_default
    recorder = deferred.recorder.get() if is_plain else None
    if recorder and (results := recorder.call(server, program, operands, limit)) is not None:
        return results
    arguments = Evaluator.of(server, operands), list(operands)
    with memory.reporting(server._tag):
        if is_traced(arguments) or (limit and not is_eager() and not is_staging()):
            return _bind((program, limit), *arguments)
        player = Player.of(*arguments) if is_plain and is_eager() else None
        if player and (results := player.run(program, operands)) is not None:
            return results
        options = server._evaluation.backend.eager_options if is_eager() else ()
        whole = functools.partial(
            compiled.call, _bind, (program, limit), *arguments, owner=program.owner, options=options
        )
        if not limit or not is_eager():
            return whole()
        with jax.disable_jit(False):  # or `whole` would come to `_run_now`, and draw a second bar
            return stepwise.run(program, limit, *arguments, whole)


def fits(server: ServerKey, program: Program, operands: Sequence[Operand], limit: Limit) -> bool:
    """Whether a program would stay within the limit, on the devices that the key is on."""
    leaves, tree = jax.tree.flatten((Evaluator.of(server, operands), list(operands)))
    placed = list(server._mesh.devices.flat) if server._mesh else []
    target = primitives.Target(len(placed) or 1, (), placed)
    with primitives.without_mesh():
        found = Invocation(program, tree, (), limit).fitted(list(map(jax.typeof, leaves)), target)
    return found.peak_bytes() <= found.allowed


@dataclasses.dataclass(frozen=True, repr=False)
class Invocation:
    """The primitive's parameter: a program, and the pytree of its key and operands.

    Attributes:
        limit: What the program is cut into tiles for.
        mapped: For each leading axis that the plan is to be mapped over, from the first, which of
            the leaves have it.
    """

    program: Program
    tree: Any
    results: tuple[Any, ...]
    limit: Limit | None = None
    mapped: tuple[tuple[bool, ...], ...] = ()

    def fitted(self, avals: Sequence[Any], target: primitives.Target) -> Fitted:
        """The plan for leaves of these types, which have no `mapped` axes, and its memory."""
        with primitives.without_mesh():
            evaluator, operands = self.tree.unflatten(map(primitives.untyped, avals))
            types = tuple(map(ArrayType.of, operands))
        return fitted(self.program, types, evaluator, self.limit, target)

    def trace(self, target: primitives.Target, *leaves: jax.Array, copies: int = 1) -> Any:
        """The leaves of the results, in ordinary JAX code. It is one of `copies` mapped runs."""
        if self.mapped:
            flags, inner = self.mapped[0], dataclasses.replace(self, mapped=self.mapped[1:])
            copies *= len(leaves[flags.index(True)])
            run = functools.partial(inner.trace, target, copies=copies)
            return jax.vmap(run, [0 if flag else None for flag in flags])(*leaves)
        found = self.fitted([jax.typeof(leaf) for leaf in leaves], target)
        (evaluator, operands), plan = self.tree.unflatten(leaves), found.plan
        if target.platforms:  # `cost` asks about programs that cannot run, too.
            found.require(evaluator, target, copies)
        contents = list(map(contents_of, operands))
        with jax.disable_jit(False):  # which would unroll the loops
            results = plan.trace(found.evaluator(evaluator).on(target.devices), contents)
        return [jnp.asarray(leaf) for leaf in jax.tree.leaves(results)]

    def __repr__(self) -> str:
        return type(self.program).__name__


def _bind(
    static: tuple[Program, Limit | None], evaluator: Evaluator, operands: list[Operand]
) -> list[Operand]:
    program, limit = static
    leaves, tree = jax.tree.flatten((evaluator, primitives.vary_alike(operands, evaluator)))
    types = program.result_types([ArrayType.of(operand) for operand in operands])
    avals = tuple(aval for each in types for aval in each.leaves(evaluator.key.words))
    results = iter(program_p.bind(*leaves, call=Invocation(program, tree, avals, limit)))
    return [each.assemble(results) for each in types]


def _run_now(*leaves: jax.Array, call: Invocation) -> list[jax.Array]:
    """Runs a call that `vmap` has passed on outside `jit`, a tile at a time like any other."""
    whole = functools.partial(_run_whole, *leaves, call=call)
    if call.limit is None:
        return whole()
    if call.mapped:
        return jax.tree.leaves(stepwise.at_once(whole, call.limit))
    evaluator, operands = call.tree.unflatten(leaves)
    return jax.tree.leaves(stepwise.run(call.program, call.limit, evaluator, operands, whole))


def _expand(target: primitives.Target, *leaves: jax.Array, call: Invocation) -> list[jax.Array]:
    return call.trace(target, *leaves)


def _result_types(*avals: Any, call: Invocation) -> list[Any]:
    return [result.update(manual_axis_type=avals[-1].mat) for result in call.results]


def _batch(
    leaves: Sequence[jax.Array], axes: Sequence[int | None], *, call: Invocation
) -> tuple[Sequence[jax.Array], Sequence[int]]:
    key_tree, operand_tree = call.tree.children()
    start = key_tree.num_leaves
    if any(axis is not None for axis in axes[:start]):
        bind = functools.partial(program_p.bind, call=call)
        return primitives.map_one_by_one(bind, leaves, axes)
    operands, mapped = [], []
    for tree in operand_tree.children():
        own = slice(start, start := start + tree.num_leaves)
        mapped.append(any(axis is not None for axis in axes[own]))
        operands.append(
            tree.unflatten(
                primitives.mapped_first(leaves[own], axes[own]) if mapped[-1] else leaves[own]
            )
        )
    evaluator = key_tree.unflatten(leaves[: key_tree.num_leaves])
    if evaluator.key.rotation.is_reproducible:
        outputs = _bind_mapped(call, evaluator, operands, mapped)
    else:
        program, batch = call.program.batched(operands, mapped)
        outputs = jax.tree.leaves(_bind((program, call.limit), evaluator, list(batch)))
    return outputs, [0] * len(outputs)


def _bind_mapped(
    call: Invocation, evaluator: Evaluator, operands: list[Operand], mapped: Sequence[bool]
) -> list[jax.Array]:
    """The same call, to be mapped over one more axis, which the `mapped` operands lead with."""
    trees = zip((evaluator, *operands), (False, *mapped), strict=True)
    flags = tuple(flag for tree, flag in trees for _ in jax.tree.leaves(tree))
    leaves = jax.tree.leaves((evaluator, primitives.vary_alike(operands, evaluator)))
    model = jax.typeof(leaves[flags.index(True)])

    def with_axis(aval: Any) -> Any:
        spec = jax.P(model.sharding.spec[0], *aval.sharding.spec)
        return aval.update(
            shape=(model.shape[0], *aval.shape), sharding=model.sharding.update(spec=spec)
        )

    results = tuple(map(with_axis, call.results))
    outer = dataclasses.replace(call, results=results, mapped=(flags, *call.mapped))
    return program_p.bind(*leaves, call=outer)


def _refuse_derivative(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedOperationError(
        "JAX cannot differentiate a call on ciphertexts. Take the gradient inside the lifted "
        "function: write lift(jax.grad(f)), and not jax.grad(lift(f))."
    )


program_p = primitives.new_primitive(
    "jaxfhe_program",
    _expand,
    _result_types,
    _batch,
    x64=lambda call: call.program.x64,
    owner=lambda call: call.program.owner,
)
_run_whole = program_p.impl
program_p.def_impl(_run_now)
ad.primitive_jvps[program_p] = _refuse_derivative
