"""`quantize`: from the trace of a float function to a `Model`.

The function is traced for a batch of one. Its steps are then taken in order, on `values` that say
which floats the integers so far stand for. The `rules` write integer operations into a listing, and
run them on the samples as they go. So each range is fitted to what the quantised layers before it
really give.
"""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfhe.errors import UnsupportedOperationError
from jaxfhe.lifting import clear_steps, locations, steps
from jaxfhe.lifting.steps import Body, Step, Variable
from jaxfhe.lifting.values import is_integer
from jaxfhe.ml import links, moves, ranges, results, rules, tokens
from jaxfhe.ml.arrays import Axes, column_names, pooled, real_array
from jaxfhe.ml.codec import InputGrid
from jaxfhe.ml.model import Model
from jaxfhe.ml.requantization import TableSizeError, is_narrow, narrowed
from jaxfhe.ml.tensors import Listing
from jaxfhe.ml.values import Affine, Quantity

_FEWEST_BITS, _MOST_BITS = 2, 16

# All samples set the range of the input, and so many of them the ranges after it.
_MOST_SAMPLES = 1024

_MOST_TOKENS = 1 << 24


def quantize(
    f: Callable[[Any], Any], samples: Any, *, bits: int = 8, weight_bits: int | None = None
) -> Model:
    """Turns a float JAX function into a model in integers.

    Args:
        f: Takes one array and gives one, each with the batch as its first axis. It must treat each
            example alone, so put batch normalisation and dropout in their inference mode.
        samples: A batch of typical inputs. They decide the range of the input and of every
            activation. A few hundred are enough, and a few outliers do no harm.
        bits: The width of inputs and activations, from 2 to 16. Tokens keep all of their bits.
        weight_bits: The width of weights, by default `bits`. With 2, they are -1, 0 or 1. A layer
            whose sums would not fit in an int32 gets fewer bits than were asked for.

    Raises:
        UnsupportedOperationError: For an operation that cannot be quantised, with its name, and
            your file and line.

    Warns:
        UserWarning: If the model's results on the samples are far from those of `f`.
    """
    if not callable(f):
        raise TypeError(
            f"quantize takes a function, but got {type(f).__name__}. For a scikit-learn estimator, "
            "use from_sklearn."
        )
    bits = checked_bits(bits, "bits")
    weight_bits = bits if weight_bits is None else checked_bits(weight_bits, "weight_bits")
    floats = checked_samples(samples)
    given = np.asarray(samples).dtype
    dtype = jax.dtypes.canonicalize_dtype(np.float64 if given.kind == "O" else given)
    body, expected = _traced(f, floats[: results.JUDGED_SAMPLES].astype(dtype))
    shape = expected.shape[1:]
    with clear_steps.on_cpu():
        body, varying = _simplified(body)
        vocabularies = tokens.vocabularies(body, varying).reshape(floats.shape[1:])
        if np.maximum(vocabularies, abs(floats).max(0) * (vocabularies > 0)).max() > _MOST_TOKENS:
            raise ValueError(f"The model reads tokens, which must be below {_MOST_TOKENS:,}.")
        (result,) = body.outputs
        assert result is not None
        link = links.find(body.steps, varying, result)
        if link and shape != result.aval.shape[1:] and "softmax" in link.name:
            link = None
        body = steps.pruned(Body(body.inputs, body.steps, (link.source,))) if link else body
        *finer, coarsest = _groupings(floats)
        for axes in (*finer, coarsest):
            grid = ranges.even_grid(floats, axes, bits, vocabularies)
            listing = Listing(bits, weight_bits)
            if x := _interpreted(body, listing, grid, floats, may_give_up=axes != coarsest):
                break
        assert x is not None
        kind = np.dtype(result.aval.dtype).kind
        name = link.name if link else {"b": "boolean", "i": "integer", "u": "integer"}.get(kind)
        line = moves.reshaped(x, shape)
        assert isinstance(line, Affine)
        if kind not in "biu" and (
            line.integers.role == "first sum" or not is_narrow(line.integers)
        ):
            line = results.shortened(results.centred(line))
    grid = dataclasses.replace(grid, columns=column_names(samples))
    axis = max(link.axis - 1, 0) if link else 0
    return results.model_of(grid, line, expected, name or "identity", axis)


def checked_bits(bits: Any, name: str) -> int:
    if isinstance(bits, bool) or not isinstance(bits, numbers.Integral):
        raise TypeError(f"{name} must be an integer, but is {bits!r}.")
    if not _FEWEST_BITS <= int(bits) <= _MOST_BITS:
        raise ValueError(f"{name} must be from {_FEWEST_BITS} to {_MOST_BITS}, but is {bits}.")
    return int(bits)


def checked_samples(samples: Any) -> np.ndarray:
    """The samples as float64, in an order that is random but always the same."""
    floats = real_array(samples, "samples")
    if np.isinf(floats).any():
        raise ValueError("The samples hold infinite values, which give no range. Leave those out.")
    if floats.ndim == 0 or floats.size == 0 or (floats == floats[0]).all():
        raise ValueError(
            "The samples must be a batch of inputs that differ, since they decide every range. "
            f"These have the shape {floats.shape}. Give a few hundred typical inputs."
        )
    return floats[np.random.default_rng(0).permutation(len(floats))]


def _traced(f: Callable[[Any], Any], samples: np.ndarray) -> tuple[Body, np.ndarray]:
    """The steps of `f` for one example without its batch axis, and its results for the samples."""
    few = samples[:4]

    def alone(example: jax.Array) -> Any:
        return f(example[None])

    try:
        closed = jax.make_jaxpr(alone)(few[0])
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        message = (
            "This needs the value of an array, so the model cannot be traced, or quantised. Write "
            "it in `jax.numpy`, as for `jax.jit`."
        )
        raise UnsupportedOperationError(locations.at_error(error, message)) from error
    compiled = jax.jit(lambda x: (f(x), alone(x[0])))
    together, first = compiled(few)
    if not isinstance(together, jax.Array):
        raise TypeError(
            f"The function must give one array, but gave a {type(together).__name__}. Pick one "
            "result, or concatenate them."
        )
    if together.shape[:1] != few.shape[:1] or together[0].size != first.size:
        raise ValueError(
            f"The first axis of the result must be the batch, but {len(few)} inputs gave the shape "
            f"{together.shape}, and one gave {first.shape}. For a function of one example, pass "
            "`jax.vmap(f)`."
        )
    if not jnp.iscomplexobj(together):  # which is refused at the step that makes it
        copies = compiled(np.broadcast_to(few[0], few.shape))[0]
        _check_independent(*(np.asarray(x, np.float64) for x in (together, copies, first)))
    parts = samples[: len(samples) // len(few) * len(few)].reshape(-1, *few.shape)
    expected = np.concatenate([compiled(part)[0] for part in parts])
    return steps.flatten(closed), expected.real.astype(np.float64)


def _check_independent(together: np.ndarray, copies: np.ndarray, alone: np.ndarray) -> None:
    """Compares the results of a batch with those of its first example in two other batches."""
    if not np.isfinite(together).all():
        raise ValueError("The function gives NaN or infinite results for some of the samples.")
    # A batch of another size may meet another kernel, which on a GPU rounds to as few as 8 bits.
    size = abs(together[0]).max()
    is_alike = np.allclose(together[0], copies[0], 0, 1e-4 * size)
    elsewhere = np.concatenate([copies, alone.reshape(copies[:1].shape)])
    if not is_alike or not np.allclose(together[0], elsewhere, 0, 0.05 * size + 1e-6):
        raise ValueError(
            "The function's result for one example depends on the others in the batch, or on its "
            "place there. Put batch normalisation and dropout in their inference mode, and keep "
            "the batch as axis 0."
        )


def _simplified(body: Body) -> tuple[Body, set[Variable]]:
    """The body without links that an `argmax` ignores, and the variables that follow the input."""
    varying, kept = set(body.inputs), list[Step]()
    for step in body.steps:
        if not varying.isdisjoint(step.inputs):
            varying.update(step.outputs)
            if step.name in ("argmax", "argmin"):
                link = links.find(kept, varying, step.inputs[0])
                is_alike = link and link.source.aval.shape == step.inputs[0].aval.shape
                if (
                    link
                    and is_alike
                    and ("softmax" not in link.name or link.axis in step.params["axes"])
                ):
                    step = dataclasses.replace(step, inputs=(link.source,))
        if step.outputs:
            kept.append(step)
    if body.outputs[0] not in varying:
        raise ValueError("The function's result does not depend on its input.")
    return steps.pruned(Body(body.inputs, tuple(kept), body.outputs)), varying


def _groupings(samples: np.ndarray) -> list[Axes]:
    """The axes along which the input's elements might share a range, the most promising first.

    Channels are on the last axis, unless ranges along the first one are a bit or more narrower.
    """

    def width(shared: Axes) -> float:
        spans = pooled(np.ptp, ranges.thinned(samples), shared)
        return float(np.log2(spans[spans > 0]).mean()) if spans.any() else 0

    axes = range(samples.ndim - 1)
    channels = [own for own in dict.fromkeys([*axes[-1:], *axes[:1]]) if samples.shape[own + 1] > 1]
    finer = [tuple(axis for axis in axes if axis != own) for own in channels]
    if len(finer) == 2 and width(finer[1]) + 1 <= width(finer[0]):
        finer.reverse()
    return [*finer, tuple(axes)]


def _interpreted(
    body: Body, listing: Listing, grid: InputGrid, samples: np.ndarray, may_give_up: bool
) -> Quantity | None:
    """The body's result. It may give up, with None, if the input's ranges prove to be too many."""
    integers = listing.input(grid, samples[:_MOST_SAMPLES])
    known: dict[Any, Any] = {body.inputs[0]: Affine(integers, grid.step, grid.knots[..., 0])}
    for index, step in enumerate(body.steps):
        operands = [known.get(variable, variable.constant) for variable in step.inputs]
        for variable in step.inputs:
            if body.last_reads[variable] == index:
                known.pop(variable, None)
        known.update(zip(step.outputs, _applied(step, operands, step.outputs == body.outputs)))
        if may_give_up and listing.is_input_uneven:
            return None
    result = known[body.outputs[0]]
    if not isinstance(result, Quantity):
        raise ValueError("The function's result does not depend on its input.")
    return result


def _applied(step: Step, operands: list[Any], is_last: bool) -> Any:
    if not any(isinstance(x, Quantity) for x in operands):
        typed = [
            np.asarray(x, v.aval.dtype) if isinstance(x, np.ndarray) else x
            for x, v in zip(operands, step.inputs)
        ]
        return step.bind(*typed)
    dtypes = [variable.aval.dtype for variable in step.inputs + step.outputs]
    if not all(is_integer(dtype) or jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        raise rules.refusal(step, "A model can compute only with real numbers.")
    operands = [
        x if isinstance(x, Quantity) else np.asarray(x, variable.aval.dtype)
        for x, variable in zip(operands, step.inputs)
    ]
    try:
        made = rules.apply(step, operands)
        if is_last and isinstance(made[0], Quantity) and not isinstance(made[0], Affine):
            return [narrowed(made[0])]
        return made
    except OverflowError:
        raise rules.refusal(step, "Its values are infinite, or too large for an int32.") from None
    except TableSizeError:
        raise rules.refusal(
            step,
            "The function before it needs too large a table. In place of `one_hot(i) @ table`, "
            "write `table[i]`.",
        ) from None
