"""Small questions and settings for which JAX has no public call."""

import contextlib
from typing import Any

import jax
import jaxlib.version
from jax._src.config import explicit_x64_dtypes
from jax._src.mesh import empty_concrete_mesh
from jax._src.sharding_impls import _internal_use_concrete_mesh


def refusing_truncation() -> contextlib.AbstractContextManager[Any]:
    """A context in which asking for a 64-bit type with 64-bit mode off is an error."""
    return explicit_x64_dtypes("error")


def off_the_mesh() -> contextlib.AbstractContextManager[Any]:
    """A context in which work goes to the default device, and not to those of `jax.set_mesh`."""
    return _internal_use_concrete_mesh(empty_concrete_mesh)


def names_devices(sharding: Any) -> bool:
    """Whether a sharding is over real devices. One over an abstract mesh has no `device_set`."""
    return sharding._is_concrete


def passes_constants_as_arguments() -> bool:
    """Whether `jit` passes large arrays that a function closes over, and does not copy them in."""
    settings = jax.config.values
    is_able = settings.get("jax_use_simplified_jaxpr_constants", True)  # gone from JAX 0.12.2
    return is_able and settings.get("jax_embedded_constants_max_bytes", 0) >= 0


def inverts_divisors() -> bool:
    """Whether XLA's CPU multiplies by the reciprocal of a float divisor that broadcasts."""
    return jaxlib.version.__version_info__ < (0, 12, 1)


def callee(equation: Any) -> Any:
    """The jaxpr that an equation of a calling primitive, such as `jit`, runs."""
    params = equation.params
    if "_prim" not in params:
        return next(params[name] for name in ("jaxpr", "call_jaxpr", "call") if name in params)

    # One of JAX's high-level primitives holds Python code, which has yet to be traced.
    def expand(*arrays: Any) -> list[Any]:
        arguments = jax.tree.unflatten(params["_prim"].in_tree, arrays)
        return jax.tree.leaves(params["_prim"].expand(*arguments))

    with equation.ctx.manager:
        return jax.make_jaxpr(expand)(*(atom.aval for atom in equation.invars))
