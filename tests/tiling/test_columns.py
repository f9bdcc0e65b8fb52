"""Stored columns stream through loops, branches, selections and windows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfhe
from tests.lifting import harness
from tests.sweeps import exhaustive
from tests.tiling.checks import GB, abstract, card, draw, tiled

u8, i8 = np.uint8, np.int8
EDGES = u8([3, 90, 170])


def count(t, x):
    return (t > x).sum(dtype=u8)


def moving(operation, first, t, *geometry):
    return lax.reduce_window(t, u8(first), operation, *geometry)


def long_scan(t, q, n):
    def turn(state, x):
        return (count(t, state[0]) + x, state[1] + 1), (state[0] > 30, state[1])

    return lax.scan(turn, (q[0], n), np.arange(40, dtype=u8), reverse=True)


def clear_while(t, q, n):
    def turn(state):
        return state[0] + 1, count(t, state[1]) ^ t[state[0]]

    return lax.while_loop(lambda state: state[0] < n, turn, (i8(0), q[0]))


def random_map(t, q, n):
    def one(seed):  # Under `vmap`, this generator would use only the first key.
        return count(t, jax.random.bits(jax.random.wrap_key_data(seed, impl="rbg"), (), u8))

    return lax.map(one, np.arange(12, dtype=np.uint32).reshape(3, 4))


def guarded_map(t, q, n):
    def one(x):  # Under `vmap`, the loop would also run for 0, and never end.
        def halved():
            return count(t, lax.while_loop(lambda y: y % 2 == 0, lambda y: y // 2, x))

        return lax.cond(x > 0, halved, lambda: u8(0))

    return lax.map(one, u8([100, 0]) * n.astype(u8))


def windows_of_windows(t, q, n):
    inner = moving(lax.min, 255, t + q[0], (3,), (2,), [(2, 1)])
    return moving(lax.add, 0, inner, (2,), (1,), [(1, 2)], None, (2,))


def convolved(t, q, n):
    return lax.conv(t.reshape(1, 1, -1, 4), u8([[[[1, 2], [0, 1], [1, 1]]]]), (2, 1), "SAME").max()


# Each takes a column, three encrypted bytes and a clear 2. The number is the most bootstraps that
# a million rows may take, as a multiple of those without tiles.
PROGRAMS = {
    "map": (lambda t, q, n: lax.map(lambda x: count(t, x), q), 1.1),
    "random map": (random_map, None),
    "while": (clear_while, None),
    "selections": (lambda t, q, n: (t[::-1] > jnp.roll(t, 2) ^ t[7]).sum(dtype=u8), 1.5),
}
MORE_PROGRAMS = {
    "windows of windows": (lambda *xs: windows_of_windows(*xs).max(), 1.1),
    "guarded map": (guarded_map, None),
    "search": (lambda t, q, n: jnp.searchsorted(EDGES, t).sum(dtype=u8), 1.1),
    "long scan": (long_scan, 2),
    "short loop": (lambda t, q, n: lax.fori_loop(0, 3, lambda i, c: c + count(t, q[i]), q[0]), 1.1),
    "loop of rows": (lambda t, q, n: lax.fori_loop(0, 70, lambda i, c: c ^ t[i % 9], q[0]), 0.01),
    "elementwise loop": (lambda t, q, n: lax.fori_loop(0, 66, lambda i, c: c + 3, t).max(), 1.1),
    "clear branch": (lambda t, q, n: lax.cond(n > 0, lambda: count(t, q[0]), t.max), 1.1),
    "encrypted branch": (lambda t, q, n: lax.cond(q[1] > 9, lambda: count(t, q[0]), t.max), 1.1),
    "elementwise branch": (lambda t, q, n: lax.cond(n > 0, lambda: t + 1, lambda: t).max(), 1.1),
    "first row": (lambda t, q, n: count(t, t[0]), 1.1),
    "computed row": (lambda t, q, n: (t + 1)[-3], 0.01),
    "slice of computed": (lambda t, q, n: (t > 9)[1::2].sum(dtype=u8), 1.1),
    "reversed": (lambda t, q, n: (t > 200)[::-1].argmax(), 1.1),
    "clear mask": (lambda t, q, n: (t + 1)[np.arange(len(t)) % 3 > 0].max(), 1.1),
    "clear start": (lambda t, q, n: lax.dynamic_slice(t, [n * 9], [len(t) - 4])[1:].max(), 1.1),
    "padded": (lambda t, q, n: lax.pad(t, q[1], [(3, -2, 0)]).sum(dtype=u8), 1.1),
    "joined to others": (lambda t, q, n: jnp.concatenate([q, t + 1, EDGES]).argmax(), 1.1),
    "convolution": (convolved, 1.1),
    "digitize": (lambda t, q, n: jnp.digitize(t, EDGES).sum(dtype=u8), 1.1),
    "one entry set": (lambda t, q, n: t.at[3].set(255).argmax(), 1.1),
    "running sum": (lambda t, q, n: (jnp.cumsum(t, dtype=np.uint32) > 1000).sum(), 1.1),
}
ALL = PROGRAMS | MORE_PROGRAMS


@pytest.mark.filterwarnings("ignore:To stay within")
@pytest.mark.parametrize("name", [*PROGRAMS, *map(exhaustive, MORE_PROGRAMS)])
def test_a_column_that_cannot_be_held_gives_the_results_of_jax(name):
    f, (client, server) = ALL[name][0], harness.keys()
    t, q, n = draw(u8, 76), draw(u8, 3), i8(2)
    server, hidden = server.optimize_for("throughput"), client.encrypt(t)
    arguments = jaxfhe.compress(server, hidden), client.encrypt(q), n
    # The limit leaves less room than the column takes unpacked, with real keys.
    least = jaxfhe.cost(lambda _, *xs: (), server, arguments, jax.eval_shape(f, t, q, n)).peak_bytes
    unpacked = jaxfhe.cost(lambda _, *xs: (), server, arguments, hidden).peak_bytes - least
    lifted = jaxfhe.lift(f, memory_bytes=least + 0.95 * unpacked)
    got = harness.quick_jit(lifted)(server, *arguments)
    assert not harness.differences(got, harness.quick_jit(f)(t, q, n))


@pytest.mark.filterwarnings("ignore:To stay within")
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in ALL if ALL[name][1]])
def test_a_million_rows_fit_at_few_more_bootstraps(name):
    (f, most), server = ALL[name], card()
    arguments = abstract(server, (10**6,), "uint8", True), abstract(server, (3,), "uint8"), i8(2)

    def at_once(server, t, *others):
        return jaxfhe.lift(f, memory_bytes=1e18)(server, jaxfhe.decompress(server, t), *others)

    cost = jaxfhe.cost(jaxfhe.lift(f, memory_bytes=16 * GB), server, *arguments)
    assert cost.fits
    assert cost.bootstraps <= most * jaxfhe.cost(at_once, server, *arguments).bootstraps


@pytest.mark.parametrize(
    ("f", "rows"),
    [(lambda t: t[7], 1), (lambda t: t[-1:], 1), (lambda t: t.reshape(-1, 4)[np.array([9, 2])], 8)],
)
def test_only_the_rows_that_are_read_are_unpacked(f, rows):
    t = abstract(card(), (10**6,), "uint8", packed=True)
    assert jaxfhe.cost(jaxfhe.lift(f), card(), t).bootstraps == 4 * rows


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:To stay within")
def test_columns_of_unlike_widths_can_be_joined():
    columns = [abstract(card(), (10**6,), dtype, packed=True) for dtype in ("uint6", "uint8")]
    lifted = jaxfhe.lift(lambda *xs: jnp.concatenate(xs).max(), memory_bytes=16 * GB)
    assert jaxfhe.cost(lifted, card(), *columns).fits


def test_rows_of_several_columns_keep_their_own_masks():
    client, server = jaxfhe.generate_keys(jaxfhe.params.INSECURE_TEST, compression=True)
    a, b = draw(u8, 300), draw(u8, 2, 70)

    def f(a, b):
        return jnp.concatenate([b.T[-2], a[::-140]])

    stored = [jaxfhe.compress(server, client.encrypt(x)) for x in (a, b)]
    assert jaxfhe.cost(jaxfhe.lift(f), server, *stored).bootstraps == 4 * 5
    assert client.decrypt(jaxfhe.lift(f)(server, *stored)).tolist() == f(a, b).tolist()


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:To stay within")
def test_a_loop_over_a_list_runs_outside_jit_and_under_vmap():
    (client, server), f = harness.keys(), ALL["clear branch"][0]
    t, q = draw(u8, 2, 60), draw(u8, 3)
    lists = [client.public_key().encrypt(row) for row in t]
    lifted = tiled(f, server, lists[0], client.encrypt(q), i8(1), share=0.3)
    assert client.decrypt(lifted(server, lists[0], client.encrypt(q), i8(1))) == f(t[0], q, 1)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *lists)
    got = jax.vmap(lifted, (None, 0, None, None))(server, stacked, client.encrypt(q), i8(0))
    assert client.decrypt(got).tolist() == t.max(1).tolist()
