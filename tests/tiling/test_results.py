"""A program in tiles gives JAX's results, along every kind of axis that can be cut."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from numpy.testing import assert_array_equal

import jaxfhe
from jaxfhe.circuit.kinds import products
from tests.lifting import harness
from tests.lifting.harness import InClear
from tests.sweeps import exhaustive
from tests.tiling.checks import agree_in_tiles, draw, tiled

# Tiles of a few elements repeat more of the work than useful ones do.
pytestmark = pytest.mark.filterwarnings("ignore:To stay within")

u8, i8 = np.uint8, np.int8
KERNEL = draw(i8, 1, 1, 3, 3) >> 5


def join(a, b):
    return (a[:, None] == b).any(1)


def others(a):
    return jnp.fill_diagonal(a[:, None] == a, False, inplace=False).any(1)


def running_total(a, b):
    def turn(state, row):
        total, count, unused = state
        return (total + (row[:, None] < b).sum(dtype=u8), count + 1, unused ^ row), total + count

    (total, count, _), totals = lax.scan(turn, (u8(1), u8(0), a[0]), a)
    return total, count, totals


def in_a_branch(a, b, which):
    return lax.cond(which, lambda: (a[:, None] == b).any(1), lambda: (a[:, None] < b).all(1))


def strided(image):
    image, kernel = image.T.astype(np.int16)[None, None], KERNEL.astype(np.int16)
    return lax.conv(image, kernel, (2, 1), [(2, 1), (1, 1)]).max()


def first_greatest(a, b):
    return jnp.argmax(a & b & 3).astype(u8)


def picks(x, i):
    return jnp.take(x * x, i, 0, fill_value=7)


def windows(x):
    return lax.reduce_window(x, i8(-128), lax.max, (5,), (2,), [(3, 2)]).min()


def joined_windows(a, b):
    matches = (a[:, None] == b).astype(u8)
    return lax.reduce_window(matches, u8(0), lax.max, (3, 2), (1, 1), "SAME").sum(dtype=u8)


PROGRAMS = {
    "join": (join, draw(u8, 11) & 7, draw(u8, 6) & 7),
    "product": (jnp.matmul, draw(i8, 5, 3), InClear(draw(i8, 3, 2))),
    "ties in argmax": (first_greatest, draw(u8, 13), draw(u8, 1, 13)[0]),
    "neighbours": (lambda x: (x[2:] > x[:-2]).sum(), draw(u8, 19)),
    "reversed part": (lambda a: (a[:, None] < a)[:1:-1, -2::-2].sum(1), draw(u8, 13)),
    "windows over a join": (joined_windows, draw(u8, 13) & 3, draw(u8, 4) & 3),
    "scan": (running_total, draw(u8, 70, 2), draw(u8, 2)),
}
MORE_PROGRAMS = {
    "histogram": (lambda x: jnp.bincount(x & 3, length=3), draw(u8, 14)),
    "running maximum": (lambda x: (lax.cummax(x) ^ x).max(), draw(i8, 12)),
    "padded windows": (windows, draw(i8, 21) | i8(-128)),
    "sum far from zero": (lambda x: (((x * x) >> 6).astype(np.int32) - 1000).sum(), draw(u8, 23)),
    "common bits": (lambda x: lax.reduce_and((x * x) >> 5 | i8(-128), (0,)), draw(i8, 17)),
    "shifted both ways": (lambda a: (a[:, None] < a)[1:, 2:].sum(1), draw(u8, 12)),
    "with its transpose": (lambda a: ((m := a[:, None] < a - 9) | m.T).sum(1), draw(u8, 12)),
    "no self-matches": (others, draw(u8, 12) & 7),
    "reversed choice": (lambda a: jnp.where(a[:, None] < a, a, 3)[::-1, ::-1].max(1), draw(u8, 12)),
    "self join": (lambda a: (a[:, None] < a).sum(), draw(u8, 9)),
    "both axes": (lambda a, b: (join(a, b), join(b, a)), draw(u8, 10) & 7, draw(u8, 9) & 7),
    "sum that wraps": (lambda a, b: jnp.dot(a, b), draw(i8, 17), draw(i8, 1, 17)[0]),
    "two passes": (lambda x: (x * x > (x * x).max() // 2).sum(), draw(u8, 16)),
    "last write wins": (lambda i, x: jnp.zeros(3, u8).at[i & 3].set(x), draw(i8, 13), draw(u8, 13)),
    "encrypted indices": (lambda x, i: x[i & 7], draw(u8, 8), draw(u8, 9)),
    "one row": (lambda x, i: (x * x)[i], draw(u8, 21), i8(-9)),
    "rows out of range": (picks, draw(u8, 20, 2), i8([-30, -1, 0, 10, 19, 20])),
    "running sum": (lambda x: jnp.cumsum(x).max(), draw(i8, 19)),
    "running sums of rows": (lambda x: jnp.cumsum(x * x, 1).max(1), draw(i8, 2, 45)),
    "top two with ties": (lambda x: lax.top_k((x * x) >> 6, 2), draw(i8, 33)),
    "strided convolution": (strided, draw(i8, 3, 13)),
    "pooling": (
        lambda x: lax.reduce_window(x * x, u8(0), lax.max, (2,), (2,), "VALID"),
        draw(u8, 14),
    ),
    "branch": (in_a_branch, draw(u8, 9) & 7, draw(u8, 8) & 7, InClear(np.True_)),
    "floats": (lambda a, b: (a[:, None] < b).sum(1), draw("f2", 7), draw("f2", 5)),
    "first NaN": (lambda x: jnp.argmin(-x), np.float16([1, 5, 2, 7, np.nan, 3, 9, np.nan, 0])),
}


@pytest.mark.parametrize("name", [*PROGRAMS, *map(exhaustive, MORE_PROGRAMS)])
def test_tiles_give_the_results_of_jax(name):
    agree_in_tiles(*(PROGRAMS | MORE_PROGRAMS)[name], share=0.7)


def test_a_row_that_is_too_large_is_cut_again_also_outside_jit():
    agree_in_tiles(join, draw(u8, 3) & 31, draw(u8, 40) & 31, share=0.12, call=lambda g: g)


def test_a_mapped_batch_is_cut_like_any_axis():
    (client, server), a, b = harness.keys(), draw(u8, 5, 4) & 7, draw(u8, 3) & 7
    hidden = client.encrypt(a), client.encrypt(b)

    def lift(limit):
        return jax.vmap(jaxfhe.lift(join, memory_bytes=limit), (None, 0, None))

    least, whole = harness.memory_range(lift, server, *hidden)
    got = harness.quick_jit(lift((least + whole) / 2))(server, *hidden)
    assert_array_equal(client.decrypt(got), np.isin(a, b))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, exhaustive(AxisType.Explicit)])
def test_each_device_cuts_its_own_shard(axis_type):
    (client, server), a, b = harness.keys(), draw(u8, 20) & 15, draw(u8, 8) & 15
    mesh = jax.make_mesh((2,), ("rows",), (axis_type,), devices=jax.devices("cpu")[:2])
    server, rows = server.to(mesh), NamedSharding(mesh, jax.P("rows"))
    hidden = jax.device_put(
        [client.encrypt(a), client.encrypt(b)], [rows, rows.update(spec=jax.P())]
    )
    compiled = harness.quick_jit(tiled(join, server, *hidden)).lower(server, *hidden).compile()
    assert_array_equal(client.decrypt(compiled(server, *hidden)), np.isin(a, b))
    assert "all-gather" not in compiled.as_text()
    assert "all-to-all" not in compiled.as_text()


@pytest.mark.parametrize("wide", [True, exhaustive(False)])
def test_wide_sums_run_in_tiles(wide):
    client, server = jaxfhe.simulation_keys(precise=True)
    x, weights = draw(i8, 7, 24), draw(i8, 24, 8) >> 4

    def layer(x):
        return jnp.clip(jnp.dot(x.astype(np.int32), weights) >> 6, 0, 15).astype(u8)

    hidden = client.encrypt(x, wide=wide)
    lifted, whole = tiled(layer, server, hidden), jaxfhe.lift(layer, memory_bytes=1e18)
    assert_array_equal(client.decrypt(harness.quick_jit(lifted)(server, hidden)), layer(x))
    bootstraps = (jaxfhe.cost(g, server, hidden).bootstraps for g in (lifted, whole))
    assert next(bootstraps) <= 1.1 * next(bootstraps)


@pytest.mark.exhaustive
def test_big_look_ups_run_in_tiles():
    client, server = jaxfhe.simulation_keys(precise=True)
    table, places = draw(u8, 4096), draw(np.uint16, 45) >> 4

    def total(places):
        return jnp.asarray(table)[places].sum()

    hidden = client.encrypt(places, "uint12")
    got = harness.quick_jit(tiled(total, server, hidden, share=0.7))(server, hidden)
    assert client.decrypt(got) == table[places].sum()


def test_a_large_convolution_takes_its_words_a_slice_at_a_time(monkeypatch):
    monkeypatch.setattr(products, "_SLICE_BLOCKS", 200)
    client, server = jaxfhe.generate_keys(jaxfhe.params.INSECURE_TEST, precise=True)
    other, _ = jaxfhe.generate_keys(jaxfhe.params.INSECURE_TEST)
    images, kernel = draw(i8, 2, 3, 3, 2), draw(i8, 4, 3, 3, 3) >> 4

    def convolve(images):
        sums = lax.conv(images, kernel, (1, 1), "SAME", preferred_element_type=np.int32)
        return jnp.clip(sums >> 9, 0, 3).astype(u8)

    pair = [key.encrypt(image, wide=True) for key, image in zip((client, other), images)]
    hidden = jax.tree.map(lambda *leaves: jnp.stack(leaves), *pair)
    got = harness.quick_jit(jaxfhe.lift(convolve))(server, hidden)
    assert_array_equal(client.decrypt(got[0]), convolve(images)[0])
    with pytest.raises(jaxfhe.KeyMismatchError):
        client.decrypt(got[1, 0, 0, 0])
