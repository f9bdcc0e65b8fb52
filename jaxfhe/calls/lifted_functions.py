"""`lift`: from a call with trees of arguments to one circuit program."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfhe import circuit
from jaxfhe._jax import compiled, runtime
from jaxfhe.calls.dispatch import run_program
from jaxfhe.calls.limits import Limit
from jaxfhe.calls.skeletons import Skeleton, is_argument, is_wrapped
from jaxfhe.calls.traces import Traces
from jaxfhe.data import host_values, opaque
from jaxfhe.data.cleartext import ClearFloats, clear
from jaxfhe.data.columns import Column
from jaxfhe.data.dtypes import DType
from jaxfhe.data.lists import CompactList
from jaxfhe.data.packed import PackedArray
from jaxfhe.errors import UnsupportedOperationError
from jaxfhe.keys import ServerKey
from jaxfhe.keys.parts.compression import COMPRESSION

_JAX_WIDTHS = (1, 2, 4, 8, 16, 32, 64)


def lift(
    f: Callable[..., Any],
    *,
    x64: bool | None = None,
    memory_bytes: int | None = None,
    progress: bool = False,
) -> Callable[..., Any]:
    """Makes a function of integer, boolean and float arrays run on ciphertexts.

    The whole of `f` becomes one circuit, so independent work shares its levels, repeated work is
    done once, and each value pays only for the bits that it can have. As with `jax.jit`, `f` is
    traced once for each combination of argument types and constants. If a constant is an object
    that can change, `f` is traced on every call, and compiled again only if the trace differs.

    Args:
        f: Any function that `jax.jit` can trace.
        x64: Whether to trace `f` in 64-bit mode. By default that is so when `jax_enable_x64` is
            on, or an encrypted or `clear` argument is over 32 bits wide.
        memory_bytes: The most memory that a call may take on each device, with the key, the
            arguments and the results. By default, all that JAX may use there. A program that needs
            more runs in *tiles*: a part of its arrays at a time.
        progress: Draw a bar with the time left, for a call outside `jit`. Long work is then cut
            into tiles even if it fits, and Ctrl-C stops it within one. With a loop of unknown
            length, the bar shows only the work done.

    Returns:
        `g(server, *args, **kwargs)`, which takes trees of encrypted and clear arrays. Any other
        leaf, such as a Python int or a string, is a constant of the circuit. A `PackedArray` stands
        for its array and a `CompactList` for its tree, and both are unpacked a tile at a time. `f`
        sees a width that JAX lacks, such as 12 bits, as the next wider type.

        The results are those of `f` on the clear values, bit for bit and type for type, and are
        encrypted where they depend on an encrypted input. Only sums, products and functions such
        as `exp` of encrypted floats may differ, in their last bits. While tracing, `g` raises
        `UnsupportedOperationError`, with the file and line, for what has no encrypted counterpart.
        Before any work, it raises `OutOfMemoryError` if no tiles are small enough.
    """
    if not callable(f):
        raise TypeError(
            f"lift takes a function, but got {type(f).__name__}. Write lift(f)(server, *args)."
        )
    traces, asked = Traces(f), Limit.asked(memory_bytes, progress)

    @functools.wraps(f, updated=())
    def lifted(server: ServerKey, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(server, ServerKey):
            raise TypeError(
                f"A lifted function takes the ServerKey first, but got {type(server).__name__}. "
                "Call it as g(server, *args), or call the original function on clear arrays."
            )
        try:
            return _call(traces, x64, asked, server, (args, kwargs))
        except (TypeError, UnsupportedOperationError):
            opaque.refuse_hidden((args, kwargs), "lift")  # which would be the real cause
            raise

    # Or `jit` would count `static_argnums` in the signature of `f`, which lacks the key.
    signature = _signature(f) or inspect.signature(lifted, follow_wrapped=False)
    lifted.__signature__ = signature  # type: ignore[attr-defined]
    return lifted


def _call(traces: Traces, x64: bool | None, asked: Limit, server: ServerKey, arguments: Any) -> Any:
    arrays, skeleton = Skeleton.split(_with_columns(server, arguments), is_leaf=is_argument)
    arrays = [host_values.as_native(x) if isinstance(x, np.ndarray) else x for x in arrays]
    wrapped = [x._bits if isinstance(x, ClearFloats) else x for x in arrays if is_wrapped(x)]
    if x64 is None:
        x64 = jax.enable_x64.value or any(array.dtype.bits > 32 for array in wrapped)
    mode = bool(x64)
    if not wrapped and mode == jax.enable_x64.value:
        runtime.refuse_fork()
        return _call_in_the_clear(traces.function, skeleton, arrays)
    server._admit(arrays)
    operands = [_operand(array, mode) for array in arrays]
    avals = list(map(_stand_in, arrays, operands))
    program, operands, results = traces.program(skeleton, avals, operands, mode)
    operands, limit = list(program.with_prelude(operands)), asked.for_call(server, operands)
    return results.filled(run_program(server, program, operands, limit))


def _with_columns(server: ServerKey, arguments: Any) -> Any:
    """The arguments with a `Column` for each packed array, and a tree of them for each list."""

    def is_stored(node: Any) -> bool:
        return isinstance(node, PackedArray | CompactList)

    def opened(leaf: Any) -> Any:
        if not is_stored(leaf):
            return leaf
        if isinstance(leaf, PackedArray):
            server._require(COMPRESSION, "A lifted function that takes a PackedArray")
        leaf._check_key(server._tag, server.params, server._simulated)
        if isinstance(leaf, PackedArray):
            return Column.of_packed(leaf)
        runtime.refuse_fork()
        return leaf._layout.tree.unflatten(compiled.call(_columns_of, None, leaf))

    leaves, tree = jax.tree.flatten(arguments, lambda node: is_stored(node) or is_wrapped(node))
    return (
        jax.tree.unflatten(tree, map(opened, leaves)) if any(map(is_stored, leaves)) else arguments
    )


def _columns_of(_: None, given: CompactList) -> list[Column]:
    return Column.of_list(given)


def _call_in_the_clear(f: Callable[..., Any], skeleton: Skeleton, arrays: Sequence[Any]) -> Any:
    """Calls `f` on JAX arrays, as when one lifted function calls another.

    NumPy arrays would give NumPy's types and values, and not those of a call with ciphertexts.
    """
    with jax.enable_x64(jax.enable_x64.value or any(map(_needs_64_bits, arrays))):
        args, kwargs = skeleton.filled([_as_jax_array(array) for array in arrays])
        return f(*args, **kwargs)


def _needs_64_bits(array: Any) -> bool:
    """Whether these are NumPy integers that 32 bits do not hold."""
    if isinstance(array, jax.Array) or array.dtype not in (np.int64, np.uint64):
        return False
    return bool(np.any(array.astype(f"{array.dtype.kind}4") != array))


def _as_jax_array(array: Any) -> Any:
    is_number = array.dtype == bool or jnp.issubdtype(array.dtype, np.number)
    if isinstance(array, jax.Array) or not is_number:
        return array
    with jax.ensure_compile_time_eval():
        return jnp.asarray(array.copy())


def _operand(array: Any, x64: bool) -> Any:
    """An argument in a form that crosses `jit` whole, whatever the mode around the call."""
    if is_wrapped(array):
        operand = array._bits if isinstance(array, ClearFloats) else array
        if operand.dtype.bits > _JAX_WIDTHS[-1]:
            raise UnsupportedOperationError(
                f"JAX has no type {array.dtype}, so a lifted function cannot take it. Use the "
                "functions of jaxfhe.integer, which take any width, or its `cast` first."
            )
        if operand.dtype.bits > 32 and not x64:
            raise UnsupportedOperationError(
                f"An argument is {array.dtype}, which JAX would cut to 32 bits under x64=False. "
                "Use lift(f, x64=True), or narrow it first with jaxfhe.integer.cast."
            )
        return operand
    if isinstance(array, jax.Array) and (x64 or array.dtype.itemsize < 8):
        return array
    kind = getattr(array.dtype, "kind", None)
    if kind not in ("i", "u", "f") or array.dtype.itemsize < 8:
        return array
    narrow = np.dtype(f"{kind}4")
    if x64:
        return _operand(clear(array), x64)
    if kind != "f" and (isinstance(array, jax.core.Tracer) or _needs_64_bits(np.asarray(array))):
        raise UnsupportedOperationError(
            f"A clear argument is {array.dtype}, and JAX would cut it to {narrow}, which may not "
            "hold its values. Use lift(f, x64=True), or pass it as jaxfhe.clear(values)."
        )
    return array.astype(narrow)


def _stand_in(argument: Any, operand: Any) -> Any:
    """The type that the user's function sees, with any sharding and varying axes."""
    aval = circuit.ArrayType.of(operand).aval
    if not is_wrapped(operand):
        return aval
    dtype = argument.dtype
    if isinstance(dtype, DType) and dtype.bits not in _JAX_WIDTHS:
        dtype = dtype.numpy
    return aval.update(dtype=jnp.dtype(dtype.name), weak_type=False)


def _signature(f: Callable[..., Any]) -> inspect.Signature | None:
    try:
        parameters = inspect.signature(f).parameters.values()
        server = inspect.Parameter("server", inspect.Parameter.POSITIONAL_ONLY)
        return inspect.Signature([server, *parameters])
    except ValueError:  # it has no signature, or a parameter of that name
        return None
