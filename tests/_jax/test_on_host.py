"""Each primitive that NumPy computes, against JAX on the CPU."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_array_equal

from jaxfhe._jax import on_host
from jaxfhe._jax.equations import Equations

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
TABLE = {*on_host.ELEMENTWISE, *on_host._OTHERS}
MODES = ["clip", "fill"]
CUBE = np.random.default_rng(0).integers(-128, 128, (3, 4, 5), np.int8)


def edges(dtype):
    bits, least = 8 * dtype.itemsize, int(np.iinfo(dtype).min)
    values = [0, 1, 2, 3, 7, -1, -2, -7, bits - 1, bits, bits + 1, least, least + 1, least - 1]
    return np.array([value % 2**bits for value in values], np.uint64).astype(dtype)


def pairs(values):
    return tuple(np.array(list(itertools.product(values, repeat=2)), values.dtype).T)


def in_any_type(a, b):
    functions = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.min, lax.max]
    functions += [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge]
    return [
        [function(a, b) for function in functions],
        [lax.reduce_max(a[:0], (0,)), lax.reduce_min(a, (0,))],
        [~a, lax.select(a < b, a, b), lax.max(a, b[1])],
        [lax.convert_element_type(a, dtype) for dtype in (*INTEGERS, bool)],
    ]


def arithmetic(a, b):
    functions = [lax.add, lax.sub, lax.mul, lax.div, lax.rem]
    functions += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
    return [
        in_any_type(a, b),
        [function(a, b) for function in functions],
        [-a, jnp.abs(a), lax.sign(a), lax.square(a), lax.population_count(a)],
        [lax.integer_pow(a, 5), lax.clamp(a, b, a[::-1]), lax.clamp(a[30], a, b[4])],
        lax.select_n((a & 1) + (b & 1), a, b, ~a),
        [lax.bitcast_convert_type(a[:16].reshape(2, -1, k), t) for k, t in widenings(a.dtype)],
        [lax.bitcast_convert_type(b, t) for t in INTEGERS if t.itemsize <= a.dtype.itemsize],
    ]


def widenings(dtype):
    return [(t.itemsize // dtype.itemsize, t) for t in INTEGERS if t.itemsize > dtype.itemsize]


def reductions(x):
    functions = [lax.reduce_and, lax.reduce_or, lax.reduce_xor, lax.reduce_sum, lax.reduce_prod]
    functions += [lax.reduce_max, lax.reduce_min]
    running = [lax.cumsum, lax.cumprod, lax.cummax, lax.cummin]
    return [
        [function(x, (1,)) for function in functions],
        [function(x[:0], (0, 1)) for function in functions],
        [function(x, axis, reverse=not axis) for function in running for axis in (0, 1)],
        [lax.argmax(x & 1, 1, np.int32), lax.argmin(x, 0, np.int8)],
        lax.sort((x & 1, x & 6, x), 1, num_keys=2),
        lax.sort(x, 0),
    ]


def products(x):
    batched = ((2,), (0,)), ((0,), (2,))
    return [
        lax.dot_general(x, x.T, batched),
        lax.dot_general(x, x, (((2, 1), (2, 1)), ((), ())), preferred_element_type=np.int32),
        lax.dot_general(x[0], x[1, 0], (((), ()), ((), ()))),
        x[..., :0] @ x[0, :0],
    ]


def shapes(x):
    return [
        lax.broadcast_in_dim(x[:, :1], (3, 2, 4, 5), (0, 2, 3)),
        [lax.reshape(x, (5, 12), (2, 0, 1)), x.reshape(-1), lax.squeeze(x[:1], (0,))],
        [lax.transpose(x, (1, 2, 0)), lax.rev(x, (0, 2)), jnp.tile(x, (2, 1, 2))],
        [lax.slice(x, (0, 1, 1), (3, 4, 5), (2, 1, 3)), lax.split(x, (1, 0, 3), 1)],
        [jnp.concatenate([x, x[:, :0], ~x], 1), jnp.stack([x, ~x], 2), jnp.unstack(x, axis=1)],
        [lax.broadcasted_iota(np.uint8, (2, 300), 1), lax.iota(np.int32, 0)],
        [jnp.copy(x), jax.device_put(x), lax.optimization_barrier((x, x[0]))],
        lax.pad(x, x[0, 0, 0], [(1, 2, 0), (-1, 1, 2), (-3, -2, 1)]),
        lax.pad(x[:0], x[0, 0, 0], [(1, 1, 3), (0, -4, 1), (6, -7, 0)]),
    ]


def windows(x, starts):
    def at(start):
        sliced = lax.dynamic_slice(x, (start,) * 3, (2, 1, 5), allow_negative_indices=False)
        return sliced, lax.dynamic_update_slice(x, ~sliced, (start,) * 3)

    return lax.map(at, starts)


def gathers(x, i):
    both = jnp.stack([i, i[::-1]], -1).reshape(2, -1, 2)
    numbers = lax.GatherDimensionNumbers((0, 2), (1,), (2, 1))
    mapped = lax.GatherDimensionNumbers((1,), (2,), (2,), (0,), (1,))
    return [
        [
            lax.gather(x, both, numbers, (2, 1, 3), mode=mode),
            lax.gather(x, i[:12].reshape(4, 3, 1), mapped, (1, 2, 1), mode=mode, fill_value=9),
        ]
        for mode in MODES
    ]


def scatters(x, i):
    both = jnp.stack([i, i & 1], -1).reshape(2, 7, 2)
    numbers = lax.ScatterDimensionNumbers((0, 2), (1,), (2, 1))
    mapped = lax.ScatterDimensionNumbers((1,), (2,), (2,), (0,), (1,))
    functions = [lax.scatter, lax.scatter_add, lax.scatter_mul, lax.scatter_min, lax.scatter_max]
    updates = np.resize(CUBE, (2, 2, 3, 7)), np.resize(CUBE[::-1], (4, 2, 3))
    return [
        [
            function(x, both, updates[0], numbers, mode=mode),
            function(x, i[:12].reshape(4, 3, 1), updates[1], mapped, mode=mode),
        ]
        for function in (functions if i.dtype == np.int32 else functions[:1])
        for mode in MODES
    ]


def scalars(x, i):
    return [x[0, 0, 0].at[()].add(3), x[0, 0].at[i[1]].set(1), x[0, 0].at[i[:0]].set(1), x[0, i[1]]]


def loops(x):
    def turn(carry, row):
        return (carry[0] * 3 + row, carry[1] + 1), (carry[0] ^ x[0], carry[1])

    start = x[1], np.uint8(254)
    return [
        [lax.scan(turn, start, x, reverse=reverse) for reverse in (False, True)],
        lax.scan(turn, start, x[:0]),
        jax.jit(lambda y: y + CUBE)(x),
        jax.jit(lambda y: [total.bind(y[0], y[1]) for total in (lax.lt_to_p, lax.le_to_p)])(x),
    ]


CASES = {
    "bools": (in_any_type, *pairs(np.array([False, True]))),
    **{f"arithmetic-{t}": (arithmetic, *pairs(edges(t))) for t in INTEGERS},
    **{f"reductions-{t}": (reductions, edges(t).reshape(2, 7)) for t in INTEGERS[::7]},
    **{f"windows-{t}": (windows, CUBE, edges(t)) for t in INTEGERS},
    **{f"gathers-{t}": (gathers, CUBE, edges(t)) for t in INTEGERS},
    **{f"scatters-{t}": (scatters, CUBE, edges(t)) for t in INTEGERS},
    "scalars": (scalars, CUBE, np.arange(3)),
    **{function.__name__: (function, CUBE) for function in (products, shapes, loops)},
}


def names_in(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from names_in(inner)


@pytest.fixture(scope="module")
def traces():
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield {name: jax.jit(f).trace(*arrays) for name, (f, *arrays) in CASES.items()}


@pytest.mark.parametrize("name", CASES)
def test_numpy_gives_what_xla_gives(traces, name):
    arrays = [np.array(x) for x in CASES[name][1:]]
    function, _ = Equations.of(traces[name].jaxpr)
    assert on_host.can_evaluate(function), set(names_in(traces[name].jaxpr.jaxpr)) - TABLE
    expected = jax.tree.leaves_with_path(traces[name].lower().compile()(*arrays))
    for array in arrays:
        array.flags.writeable = False
    for ours, (path, theirs) in zip(on_host.evaluate(function, arrays), expected, strict=True):
        assert_array_equal(ours, theirs, jax.tree_util.keystr(path), strict=True)


def test_every_entry_has_a_case(traces):
    met = {name for traced in traces.values() for name in names_in(traced.jaxpr.jaxpr)}
    assert TABLE - met == set()


def nested(x):
    return lax.fori_loop(0, 100, lambda _, x: lax.fori_loop(0, 100, lambda _, x: x + 1, x), x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x / 3).astype(int),
        lambda x: x.astype(jnp.int4),
        lambda x: jax.debug.print("{}", x),
        lambda x: x.at[0].apply(jnp.negative),
        lambda x: jnp.tile(x, 1 << 24),
        lambda x: jnp.tile(x, (512, 512)) @ jnp.tile(x, (1024, 512)),
        nested,
    ],
)
def test_floats_effects_and_long_work_are_left_to_xla(function):
    assert not on_host.can_evaluate(Equations.of(jax.make_jaxpr(function)(np.int32([1, 2])))[0])
