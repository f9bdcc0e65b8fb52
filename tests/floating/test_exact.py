"""The operations that equal JAX's bit for bit, and what they may cost."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfhe
from bench import floats
from jaxfhe._jax import internals
from tests.floating.checks import (
    BFLOAT16,
    CHUNK,
    FLOAT16,
    FLOAT32,
    TYPES,
    agree,
    assert_same_bits,
    bootstraps,
    every,
    pairs,
    reference,
    run,
)
from tests.lifting import harness
from tests.lifting.harness import InClear
from tests.sweeps import exhaustive

MILLION = 16 * CHUNK
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32]


def flushed(x):
    """JAX is no oracle for some uses of a subnormal bfloat16: versions and processors differ."""
    return jnp.add(x, -0.0) if x.dtype == BFLOAT16 else x


BINARY = {
    name: getattr(lax, name)
    for name in "add sub mul div lt le gt ge eq ne nextafter".split()  # noqa: SIM905
} | {
    "min": lambda a, b: lax.min(flushed(a), flushed(b)),
    "max": lambda a, b: lax.max(flushed(a), flushed(b)),
    "where": lambda a, b: jnp.where(jnp.signbit(a), a, b),
    "total order": lambda a, b: (lax.lt_to_p.bind(a, b), lax.le_to_p.bind(a, b)),
}
UNARY = {
    name: getattr(lax, name)
    for name in "neg abs sign sqrt floor ceil round is_finite square".split()  # noqa: SIM905
} | {
    "rint": jnp.rint,
    "trunc": jnp.trunc,
    "isnan": jnp.isnan,
    "to floats": lambda x: [x.astype(dtype) for dtype in TYPES],
    "to integers": lambda x: [flushed(x).astype(bool), *(x.astype(t) for t in INTEGERS)],
}


def each_of(functions):
    return lambda *arguments: {name: f(*arguments) for name, f in functions.items()}


SOME = each_of({name: BINARY[name] for name in ("sub", "mul", "div", "lt", "max")})


@pytest.mark.parametrize(
    ("operation", "dtype", "budget"),
    [
        (lax.add, FLOAT32, 380),
        (lax.mul, FLOAT32, 450),
        (lax.add, BFLOAT16, 190),
        (lax.mul, BFLOAT16, 130),
    ],
)
def test_budget(operation, dtype, budget):
    x = np.ones((), dtype)
    assert harness.cost(operation, x, x).bootstraps <= budget


@pytest.mark.exhaustive
def test_the_manual_has_the_present_costs():
    assert floats.table() in floats.PAGE.read_text(), "run python bench/floats.py"


@pytest.mark.parametrize("dtype", [FLOAT32, exhaustive(FLOAT16), exhaustive(BFLOAT16)], ids=str)
def test_binary_operations(dtype):
    agree(each_of(BINARY), *pairs(np.random.default_rng(0), dtype, 400))


@pytest.mark.parametrize("dtype", [exhaustive(FLOAT32), exhaustive(FLOAT16), BFLOAT16], ids=str)
def test_unary_operations(dtype):
    agree(each_of(UNARY), harness.draw(np.random.default_rng(1), dtype, 400))


def test_a_subnormal_bfloat16_is_zero_to_a_minimum_or_maximum_but_is_true():
    a, b = np.array([[6e-39, -6e-39, 6e-39, -6e-39], [-1, 1, 9e-39, 0]], BFLOAT16)
    got = run(lambda a, b: (lax.min(a, b), lax.max(a, b), a.astype(bool)), a, b)
    extremes = np.array([[-1, -0.0, 0, -0.0], [0, 1, 0, 0]], BFLOAT16)
    assert_same_bits(got, (*extremes, np.ones(4, bool)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_million_pairs(dtype):
    agree(each_of(BINARY), *pairs(np.random.default_rng(2), dtype, MILLION))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_16_bit_input_and_as_many_float32s(dtype):
    x = harness.draw(np.random.default_rng(3), dtype, CHUNK) if dtype == FLOAT32 else every(dtype)
    agree(each_of(UNARY), x)


@pytest.mark.parametrize("count", [100, exhaustive(CHUNK)])
def test_integers_become_the_nearest_float(count):
    rng = np.random.default_rng(4)
    short = [rng.permutation(every(np.uint16))[:count].view(t) for t in (np.int16, np.uint16)]
    long = [
        harness.draw(rng, t, count) >> rng.integers(9, size=count).astype(t) for t in INTEGERS[4:]
    ]
    long[0][0] = 2**24 + 2**16 + 1  # which XLA rounds twice on its way to bfloat16
    agree(lambda *xs: [x.astype(t) for x in xs for t in TYPES], *short, *long)


@pytest.mark.exhaustive
def test_conversions_to_and_from_4_and_64_bits():
    rng = np.random.default_rng(5)
    x = np.append(harness.draw(rng, FLOAT32, 60), np.float32([2**63, -(2**63), 2**64, 2**62]))
    integers = [harness.draw(rng, dtype, 64) for dtype in (np.int64, np.uint64)]

    def f(x, *integers):
        narrow = [x.astype(dtype).astype(np.int8) for dtype in (jnp.int4, jnp.uint4)]
        return narrow, [
            (x.astype(i.dtype), i.astype(FLOAT32), i.astype(BFLOAT16)) for i in integers
        ]

    agree(f, x, *integers, x64=True)


@pytest.mark.parametrize("dtype", [exhaustive(FLOAT32), exhaustive(FLOAT16), BFLOAT16], ids=str)
def test_an_operand_may_be_clear(dtype):
    a, b = pairs(np.random.default_rng(6), dtype, 64)
    agree(lambda x, y: (SOME(x, y), SOME(b, x)), a, InClear(b))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_an_operand_may_be_a_special_constant(dtype):
    a = harness.draw(np.random.default_rng(6), dtype, 64)
    constants = np.array([0, -0.0, 1, -0.3, 4, np.inf, np.nan], dtype)
    agree(lambda x: [(SOME(x, c), lax.div(c, x)) for c in constants], a)


@pytest.mark.parametrize("dtype", [exhaustive(FLOAT32), exhaustive(FLOAT16), BFLOAT16], ids=str)
def test_a_divisor_that_broadcasts_is_treated_as_in_xla(dtype):
    a, b = (x.reshape(25, 4) for x in pairs(np.random.default_rng(7), dtype, 100))
    agree(lambda a, b: (a / 7, a / b[:, :1], a[0, 0] / 7), a, b)


@pytest.mark.parametrize("dtype", [exhaustive(FLOAT32), FLOAT16, exhaustive(BFLOAT16)], ids=str)
def test_dividing_by_a_power_of_two_is_a_product_even_if_xla_divides(dtype, monkeypatch):
    monkeypatch.setattr(internals, "inverts_divisors", lambda: False)
    info, a = jnp.finfo(dtype), harness.draw(np.random.default_rng(7), dtype, 64)
    powers = [2.0**n for n in (info.minexp - 1, info.minexp, 3, -info.minexp, info.maxexp - 1)]
    divisors = np.array([*powers, -0.25, 7, 0, np.inf], dtype)
    got = run(lambda x: [x / divisor for divisor in divisors], a)
    assert_same_bits(got, [reference(lax.div, a, np.full_like(a, d)) for d in divisors])
    assert bootstraps(lambda x: x / 8, a) == bootstraps(lambda x: x * 0.125, a)


@pytest.mark.parametrize("dtype", [exhaustive(FLOAT32), exhaustive(FLOAT16), BFLOAT16], ids=str)
def test_the_shallow_forms(dtype):
    operations = each_of({"add": lax.add, "mul": lax.mul, "lt": lax.lt})
    agree(operations, *pairs(np.random.default_rng(8), dtype, 100), goal="latency")


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_remainders_and_whole_powers(dtype):
    a, b = pairs(np.random.default_rng(9), dtype, 200)

    def f(a, b):
        # Adding flushes the subnormal remainders that XLA's library call keeps.
        return lax.rem(a, b) + -0.0, (a + -0.0) % 1.5, [a**n for n in (0, 1, 3, 6, -2)]

    agree(f, a, b)


def test_a_remainder_and_a_whole_power():
    agree(lambda a, b: (lax.rem(a, b), a**-3), *pairs(np.random.default_rng(9), FLOAT16, 50))


def test_operands_meet_a_result_of_another_type_as_in_jax():
    a, b = np.random.default_rng(10).normal(size=(2, 8)).astype(np.float32) * 9

    def f(a, b):
        products = [lax.mul(a, b, out_dtype=t) for t in (BFLOAT16, np.int8)]
        short = a[:2].astype(BFLOAT16), b[:2].astype(BFLOAT16)
        return products, lax.dot(*short, preferred_element_type=np.int32)

    agree(f, a, b)


@pytest.mark.parametrize(
    ("params", "count"),
    [(jaxfhe.params.INSECURE_TEST, 3), exhaustive(jaxfhe.params.DEFAULT, None)],
    ids=["small", "default"],
)
def test_with_real_keys(params, count):
    client, server = jaxfhe.generate_keys(params)

    def f(a, b, c, d):
        results = c - d, c * d, a < b, a + b, a * b, a.astype(BFLOAT16), c / d, jnp.sqrt(c)
        return (*results, jnp.rint(c))[:count]

    arguments = [
        *np.float32([[0.1, np.inf, -0.0], [-3.7, -np.inf, 1e-40]]),
        *np.array([[2.5, -0.0, 3e38], [0.3, 0, -3e38]], BFLOAT16),
    ]
    got = jaxfhe.lift(f)(server, *(client.encrypt(x, x.dtype) for x in arguments))
    assert_same_bits(client.decrypt(got), reference(f, *arguments))
