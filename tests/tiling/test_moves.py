"""A body with its moves taken first computes what it did, as JAX runs both."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfhe.lifting import steps
from jaxfhe.lifting.regions import Slot
from jaxfhe.lifting.tiling.moves import with_moves_first
from tests.sweeps import exhaustive


def random_program(seed):
    def program(a, b, full):
        rng = np.random.default_rng(seed)
        x = a[:, None, None] - b[None]
        for _ in range(6):
            axis, ends = int(rng.integers(3)), [np.array([0, n - 1]) for n in x.shape]
            x = [
                lambda x=x: x[tuple(slice(int(n > 2), None, rng.integers(1, 3)) for n in x.shape)],
                lambda x=x, axis=axis: jnp.flip(x, (axis, (axis + 1) % 3)),
                lambda x=x: x.transpose(rng.permutation(3)),
                lambda x=x, axis=axis: jnp.where(x > 0, x.sum(axis, keepdims=True), 3 * x),
                lambda x=x: x ^ full[tuple(map(slice, x.shape))] ^ x[::-1],
                lambda x=x, ends=ends: x.at[ends[0], ends[1]].set(7),
                lambda x=x, ends=ends: x[:, np.array([-1, 0, 0, *ends[1]])],
                lambda x=x, axis=axis: jnp.roll(x, 2, axis),
            ][rng.integers(8)]()
        return [x[::-1], x.max(0)]

    return program


@pytest.mark.parametrize("seed", [0, 1, 2, *map(exhaustive, range(3, 100))])
def test_random_moves_give_the_same_results(seed):
    rng = np.random.default_rng(seed)
    arrays = [rng.integers(-99, 99, shape, np.int32) for shape in [(7,), (6, 5), (7, 7, 7)]]
    body = steps.trace(random_program(seed), [jax.typeof(x) for x in arrays])
    other = with_moves_first(body, [Slot.for_any(v.aval, is_secret=True) for v in body.inputs])
    assert other is not body
    # A step whose operands are known is folded by its equation, so that must have its shapes.
    assert all(step.equation.outvars[0].aval.shape == step.aval.shape for step in other.steps)
    for got, expected in zip(jax.jit(other)(*arrays), jax.jit(body)(*arrays), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
