"""Floats that never become real ones: whole numbers, and chains on one narrow value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfhe
from jaxfhe._jax.internals import inverts_divisors
from jaxfhe.lifting import clear_steps
from tests.floating.checks import (
    BFLOAT16,
    FLOAT16,
    agree,
    assert_same_bits,
    bootstraps,
    reference,
    run,
)
from tests.lifting import harness
from tests.lifting.harness import InClear
from tests.sweeps import exhaustive

BYTES = np.arange(256, dtype=np.uint8)
X, Y = np.int8([0, -3, 0, 127, -128, 5, 5, 1]), np.int8([-2, 0, 0, 127, 127, -5, 5, 3])
WEIGHTS = np.round(np.random.default_rng(0).normal(size=(8, 3)) * 3).astype(np.float32)


def floats(x):
    return x.astype(np.float32)


WHOLE = {
    "arithmetic": lambda x, y: jnp.maximum(abs(x * y - 3 * x), y**2),
    "sums": lambda x, y: jnp.cumsum(x) + jnp.sum(jnp.where(x > y, x, y)),
    "products": lambda x, y: x @ WEIGHTS.astype(x.dtype) + x @ y,
    "order": lambda x, y: jnp.sort(x)[::-1] + jnp.max(y) + jnp.argmin(x),
    "scatter": lambda x, y: jnp.zeros(4, x.dtype).at[y.astype(np.int32) & 3].add(x),
    "take": lambda x, y: jnp.take(x, y.astype(np.int32) & 7).sum(),
    "short loop": lambda x, y: lax.scan(lambda c, v: (c + v, c), y[0], x[:3])[1].sum(),
    "branch": lambda x, y: lax.cond(x[1] < y[1], lambda: x + y, lambda: x).sum(),
}


@pytest.mark.parametrize("name", WHOLE)
def test_whole_floats_cost_what_integers_do(name):
    def through(dtype):
        return lambda x, y: WHOLE[name](x.astype(dtype), y.astype(dtype)).astype(np.int32)

    agree(through(np.float32), X, Y)
    # Telling -0.0 from 0.0 in a signed product can take a few more.
    assert bootstraps(through(np.float32), X, Y) <= 1.2 * bootstraps(through(np.int32), X, Y)


def test_whole_floats_keep_the_sign_of_zero():
    def f(x, y):
        a, b = -floats(x), floats(x) * floats(y)
        arithmetic = a, b, a + b, a - b, abs(b), jnp.sign(b), lax.rem(b, 3.0), b * -0.0, 1 / a
        order = jnp.sort(b), lax.top_k(b, 6), jnp.minimum(a, floats(y)), jnp.max(b[:3])
        return arithmetic, order, jnp.where(x < y, a, b)[::-1], b == 0, jnp.signbit(b)

    agree(f, X, Y)


def test_whole_numbers_that_a_type_cannot_hold_are_rounded():
    def f(x, y, wide):
        short = [x.astype(t) * y.astype(t) - 1 for t in (FLOAT16, BFLOAT16)]
        return (
            short,
            floats(wide) * floats(x) + 1,
            floats(wide) * floats(wide),
            (floats(x) * 3).astype(np.uint8),
        )

    agree(f, X, Y, np.int32([2**24 - 1, -77, 0, 2**23 + 1, 65537, -(2**24), 3, 2**24]))
    agree(
        lambda x: floats(x >> 8) * floats(x >> 9) + 1, np.int32([2**31 - 1, -(2**31), 2**20 + 999])
    )


def test_a_sum_of_whole_numbers_may_outgrow_int32():
    x = np.full(200, 2**32 - 256, np.uint32)
    assert run(lambda x: floats(x >> 8).sum(), x) == np.float32(200 * (2**24 - 1))
    assert bootstraps(lambda x: floats(x >> 8).sum(), x) < 12 * len(x)


def test_clear_integers_stay_whole_when_they_are_traced():
    agree(jnp.convolve, X, InClear(Y[:3]))
    exact = bootstraps(
        lambda x, w: jnp.convolve(x, w, preferred_element_type=np.int32), X, InClear(Y[:3])
    )
    assert bootstraps(lambda x, w: jnp.convolve(x, w).astype(np.int32), X, InClear(Y[:3])) <= exact


STATISTICS = {
    "means": lambda x: (x.mean(), x.reshape(2, 4)[:, 1:].mean(1), jnp.mean(x > 0)),
    "median": jnp.median,
    "counts": lambda x: (jnp.zeros(4).at[x & 3].add(1), jax.nn.one_hot(x, 3)),
    "histogram": lambda x: (jnp.histogram(x, np.float32([-9, 0.5, 5])), jnp.histogram(x, 3)),
    "others": lambda x: (jnp.average(x, weights=WEIGHTS[:, 0]), jnp.percentile(x, 30)),
}


@pytest.mark.parametrize("name", [*list(STATISTICS)[:3], *map(exhaustive, list(STATISTICS)[3:])])
def test_the_statistics_of_small_integers(name):
    agree(STATISTICS[name], X)


CHAINS = [
    lambda x: jnp.round(x * 0.3).astype(np.uint8),
    lambda x: jnp.where(x > 100, jnp.sin(x / 7), -jnp.sqrt(x)),
    lambda x: jax.nn.gelu((x.astype(np.int32) - 128) / 32) * (x & 1),
    lambda x: lax.lgamma(x.astype(BFLOAT16) + 0.5) > 40,
    lambda x: (x * 0.5) // -3,
    lambda x: jnp.exp((x >> 5)[:, None] * WEIGHTS[0] / 3),
    lambda x: jnp.round(jnp.tanh(x.astype(np.int8) / 50)) * 3,
]


@pytest.mark.parametrize("chain", [*CHAINS[:2], *map(exhaustive, CHAINS[2:])])
def test_a_chain_on_a_byte_gives_the_bits_of_jax(chain):
    agree(chain, BYTES)


def test_a_chain_costs_one_table_however_long_it_is():
    def long(x):
        for _ in range(10):
            x = jnp.round(jnp.sin(x * 1.1) * 100) / 3
        return x

    x, table = BYTES[:1], jnp.asarray(harness.draw(np.random.default_rng(0), np.uint32, 256))
    assert bootstraps(CHAINS[0], x) <= bootstraps(lambda x: table.astype(np.uint8)[x], x)
    assert bootstraps(long, x) <= bootstraps(lambda x: table[x], x)


def test_a_chain_starts_at_its_narrowest_source():
    wide = np.uint32([7, 2**32 - 1, 2**31 + 12])
    agree(lambda x: jnp.log1p(x & 15), wide)
    assert bootstraps(lambda x: jnp.log1p(x & 15), wide[0]) <= 16


def test_a_lone_product_is_not_read_from_a_table_that_costs_more():
    """With a precise key the table is the cheaper."""
    agree(lambda x: (x / 255, jnp.maximum(x, 0.3)), BYTES)
    x, precise = BYTES[:2], jaxfhe.simulation_keys(precise=True)
    assert bootstraps(lambda x: x * (1 / 255), x) <= 130 * len(x)
    assert bootstraps(lambda x: x / 255, x) <= (130 if inverts_divisors() else 180) * len(x)
    assert bootstraps(lambda x: x * 0.5, x) <= 70 * len(x)
    client, server = precise[0], precise[1].optimize_for("throughput")
    assert jaxfhe.cost(jaxfhe.lift(lambda x: x / 255), server, client.encrypt(x)).bootstraps < 50


def test_entries_that_no_input_reaches_do_not_trip_the_checks_of_jax():
    client, server = harness.keys()
    x = client.encrypt([4, 16], np.int8)
    with jax.debug_nans(True), jax.debug_infs(True), jax.transfer_guard("disallow"):
        result = jaxfhe.lift(lambda x: 1 / jnp.sqrt(x))(server, x)
    assert client.decrypt(result).tolist() == [0.5, 0.25]


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_cpu_fills_tables_whatever_devices_the_user_has_chosen(platform, monkeypatch):
    """A GPU's `sin`, `exp` and `tanh` differ from the CPU's in their last bits."""
    used, bind = set(), clear_steps.bind

    def watched(*arguments):
        results = bind(*arguments)
        used.update(*(result.devices() for result in results))
        return results

    def f(x):
        return jnp.tanh(jnp.exp(jnp.sin((x & 15) / 7)))

    monkeypatch.setattr(clear_steps, "bind", watched)
    expected, device = reference(f, BYTES[:16]), jax.devices(platform)[-1]
    for chosen in (jax.default_device, lambda d: jax.set_mesh(jax.sharding.Mesh([d], "rows"))):
        with chosen(device):
            client, server = jaxfhe.simulation_keys()
            got = jaxfhe.lift(f)(server, client.encrypt(BYTES[:16]))
        assert_same_bits(client.decrypt(got), expected)
    assert used == {jax.devices("cpu")[0]}
