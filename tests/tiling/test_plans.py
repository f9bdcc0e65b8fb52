"""Programs far larger than a card are planned within a limit, at few more bootstraps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfhe
from tests.compilations import compilations
from tests.sweeps import exhaustive
from tests.tiling.checks import GB, abstract, card, draw

KERNEL = draw(np.int8, 32, 3, 3, 3) >> 5


def join(a, b):
    return (a[:, None] == b).any(1)


def windows_of_a_join(a, b):
    matches = (a[:, None] == b).astype(np.uint8)
    return lax.reduce_window(matches, np.uint8(0), lax.max, (3, 3), (1, 1), "SAME").sum()


def query(age, amount):
    return (age >= 40).sum(), jnp.where(age >= 40, amount, 0).sum()


def network(x):
    sums = lax.conv(x.astype(np.int8), KERNEL, (1, 1), "SAME", preferred_element_type=np.int32)
    return jnp.clip(sums >> 7, 0, 7).sum((2, 3))


def costs(f, server, *arguments, limit):
    lifted = (jaxfhe.lift(f, memory_bytes=each) for each in (limit, 1e18))
    return [jaxfhe.cost(g, server, *arguments) for g in lifted]


@pytest.mark.parametrize(
    ("f", "shape", "dtype", "gigabytes"),
    [
        (join, (1000,), "uint32", 16),
        exhaustive(jnp.matmul, (96, 96), "int16", 16),
        exhaustive(lambda a, b: jnp.where(a[:, None] == b, b, 0).sum(1), (1009,), "uint32", 3),
        exhaustive(lambda a, b: (join(a, b), join(b, a)), (1000,), "uint32", 3),
        exhaustive(lambda x, i: x[i], (1000,), "uint16", 3),
        exhaustive(windows_of_a_join, (1000,), "uint32", 16),
        exhaustive(jnp.matmul, (48, 48), "float32", 4),
    ],
)
def test_a_large_program_fits_at_few_more_bootstraps(f, shape, dtype, gigabytes):
    x = abstract(card(), shape, dtype)
    tiled, whole = costs(f, card(), x, x, limit=gigabytes * GB)
    assert tiled.fits
    assert tiled.peak_bytes <= gigabytes * GB < whole.peak_bytes / 4
    assert tiled.bootstraps <= 1.1 * whole.bootstraps
    assert tiled.seconds <= 1.1 * whole.seconds


@pytest.mark.exhaustive
def test_a_million_packed_rows_take_no_more_memory_than_a_tenth_of_them():
    def table(rows):
        return [abstract(card(), (rows,), dtype, packed=True) for dtype in ("uint8", "uint12")]

    lifted = jaxfhe.lift(query, memory_bytes=16 * GB)
    short, long = (jaxfhe.cost(lifted, card(), *table(rows)) for rows in (10**5, 10**6))
    assert long.fits
    assert long.peak_bytes - short.peak_bytes < 200 * 10**6  # the packed rows themselves
    assert long.seconds / short.seconds == pytest.approx(10, rel=0.03)
    assert long.peak_bytes - jaxfhe.cost(lifted, card(), *table(10**4)).peak_bytes < 200 * 10**6

    def unpacked_at_once(server, *columns):
        return jaxfhe.lift(query, memory_bytes=1e18)(server, *jaxfhe.decompress(server, columns))

    whole = jaxfhe.cost(unpacked_at_once, card(), *table(10**5))
    assert short.bootstraps <= 1.1 * whole.bootstraps
    assert short.peak_bytes < whole.peak_bytes / 5


@pytest.mark.parametrize("shape", [(1, 3, 96, 96), exhaustive((16, 3, 24, 24))])
def test_a_convolutional_network_is_cut_by_images_or_by_their_rows(shape):
    server = card(precise=True)
    tiled, whole = costs(network, server, abstract(server, shape, "int4"), limit=6 * GB)
    assert tiled.fits
    assert whole.peak_bytes > 12 * GB
    assert tiled.bootstraps <= 1.1 * whole.bootstraps


def test_the_default_limit_is_the_named_card():
    lifted = jaxfhe.lift(jnp.multiply)
    for device, fits in ("h200", True), ("l4", False):
        _, server = jaxfhe.simulation_keys(device=device)
        x = abstract(server, (100_000,), "uint8")
        assert jaxfhe.cost(lifted, server, x, x).fits == fits
    x = abstract(server, (1000,), "uint32")
    assert jaxfhe.cost(jaxfhe.lift(join), server, x, x).fits


def test_a_fused_function_leaves_a_large_call_its_tiles():
    lifted, x = jaxfhe.lift(join), abstract(card(), (1000,), "uint32")

    @jaxfhe.fuse
    def missing(server, a, b):
        return jaxfhe.integer.bitwise_not(server, lifted(server, a, b))

    alone, fused = (jaxfhe.cost(g, card(), x, x) for g in (lifted, missing))
    assert fused.fits
    assert fused.peak_bytes < 2 * alone.peak_bytes


def test_a_program_that_fits_keeps_its_plan():
    x = abstract(card(), (50,), "uint8")
    for limit in None, 4 * GB:
        ours, whole = costs(join, card(), x, x, limit=limit)
        assert (repr(ours), ours.peak_bytes) == (repr(whole), whole.peak_bytes)


def test_what_no_tile_can_cut_runs_in_shorter_launches():
    x = abstract(card(), (2000,), "uint16")
    whole = costs(jnp.sort, card(), x, limit=None)[1]
    tight, _ = costs(jnp.sort, card(), x, limit=whole.peak_bytes - 10**8)
    assert tight.fits
    assert tight.bootstraps == whole.bootstraps


def test_tiles_that_repeat_much_work_bring_a_warning():
    rises = jaxfhe.lift(lambda x: (x[1:] > x[:-1]).sum(), memory_bytes=4 * GB)
    with pytest.warns(UserWarning, match="repeat some work"):
        assert jaxfhe.cost(rises, card(), abstract(card(), (10**5,), "uint8", packed=True)).fits


def test_a_slice_of_stored_rows_unpacks_only_those():
    x = abstract(card(), (10**6,), "uint8", packed=True)
    assert jaxfhe.cost(jaxfhe.lift(lambda x: x[5:15]), card(), x).bootstraps == 10 * 4


def test_memory_is_that_of_real_keys_and_compiles_nothing():
    params, lifted = jaxfhe.params.INSECURE_TEST, jaxfhe.lift(join)
    servers = (
        jaxfhe.generate_keys(params, backend="cpu")[1],
        jaxfhe.simulation_keys(params, device="cpu")[1],
    )
    arrays = [abstract(server, (40,), "uint8") for server in servers]
    with compilations() as compiled:
        real, simulated = (jaxfhe.cost(lifted, key, x, x) for key, x in zip(servers, arrays))
        assert real.peak_bytes == simulated.peak_bytes
        assert real.fits
    assert not compiled


@pytest.mark.parametrize("limit", [exhaustive(None), 0.3])
def test_xla_takes_no_more_than_the_limit_and_about_what_was_foreseen(limit):
    _, server = jaxfhe.generate_keys(jaxfhe.params.INSECURE_TEST, backend="cpu")
    x = abstract(server, (60,), "uint8")
    whole = jaxfhe.cost(jaxfhe.lift(join), server, x, x).peak_bytes
    lifted = jaxfhe.lift(join, memory_bytes=limit and limit * whole)
    use = jax.jit(lifted).lower(server, x, x).compile().memory_analysis()
    key = sum(leaf.nbytes for leaf in jax.tree.leaves(server))
    arguments = 2 * sum(leaf.size * 4 for leaf in jax.tree.leaves(x))
    taken = key + arguments + use.output_size_in_bytes + use.temp_size_in_bytes
    assert jaxfhe.cost(lifted, server, x, x).peak_bytes == pytest.approx(taken, rel=0.3)
    assert not limit or taken <= limit * whole


@pytest.mark.parametrize("limit", [None, 1 * GB])
def test_lines_are_named_dearest_first(limit):
    def mixed(a, b):
        near = a[:, None] == b
        quotients = a[:, None] // b
        return jnp.where(near, 0, quotients).max()

    x, first = abstract(card(), (100,), "uint8"), mixed.__code__.co_firstlineno
    cost = jaxfhe.cost(jaxfhe.lift(mixed, memory_bytes=limit), card(), x, x)
    files, lines, seconds = zip(*cost.by_line())
    assert set(files) == {__file__}
    assert [line - first for line in lines] == [2, 3, 1]
    assert sum(seconds) == pytest.approx(cost.seconds, rel=0.01)


@pytest.mark.parametrize(
    "move",
    [
        lambda m: m[1:, 1:],
        lambda m: m[::-2, ::-2],
        lambda m: m.at[np.arange(len(m)), np.arange(len(m))].set(False),
    ],
    ids=["slice", "reversal", "diagonal set"],
)
def test_a_broadcast_is_not_held_whole_when_it_is_rearranged(move):
    def f(x):
        return move(x[:, None] == x).any(1)

    x = abstract(card(), (1000,), "uint8")
    whole, cut = (jaxfhe.cost(jaxfhe.lift(f, memory_bytes=n * GB), card(), x) for n in (999, 4))
    assert cut.fits and cut.bootstraps <= 1.1 * whole.bootstraps and whole.peak_bytes > 16 * GB


def test_a_broadcast_that_meets_its_transpose_is_computed_twice():
    lifted = jaxfhe.lift(lambda x: ((m := x[:, None] < x) | m.T).all(1), memory_bytes=4 * GB)
    with pytest.warns(UserWarning, match="repeat some work"):
        assert jaxfhe.cost(lifted, card(), abstract(card(), (1000,), "uint8")).fits


def test_by_the_h100s_times_a_packed_table_keeps_nine_tenths_of_the_rate():
    columns = [abstract(card(), (100_000,), dtype, packed=True) for dtype in ("uint6", "uint8")]
    cost = jaxfhe.cost(jaxfhe.lift(query), card(), *columns)
    assert cost.bootstraps * card()._evaluation.time_model.row_seconds > 0.9 * cost.seconds


def test_arguments_that_do_not_fit_are_refused_before_any_work():
    client, server = jaxfhe.simulation_keys()
    x = client.encrypt(np.zeros(20_000, np.uint8))
    with compilations() as compiled, pytest.raises(jaxfhe.OutOfMemoryError) as error:
        jaxfhe.lift(jnp.invert, memory_bytes=GB)(server, x)
    assert error.match(r"memory_bytes is 1,000,000,000.* 1,311,520,000 for the arguments.*packed")
    assert not compiled


@pytest.mark.parametrize(
    ("f", "goal", "cause"),
    [
        (lambda x: jnp.sort((x[:, None] ^ x).ravel())[0], "throughput", "`sort` must hold 90,000"),
        (lambda x: join(x, x), "reproducibility", "reproducibility"),
    ],
)
def test_a_program_that_cannot_be_cut_is_refused_with_the_cause(f, goal, cause):
    server = card().optimize_for(goal)
    x, lifted = abstract(server, (300,), "uint8"), jaxfhe.lift(f, memory_bytes=GB)
    assert not jaxfhe.cost(lifted, server, x).fits
    with pytest.raises(jaxfhe.OutOfMemoryError, match=cause):
        jax.jit(lifted).lower(server, x)


@pytest.mark.exhaustive
def test_a_limit_that_is_missed_is_answered_with_one_that_would_do_and_with_the_line():
    def f(a):
        matches = (a[:, None] == a).sum(1, dtype=np.uint8)
        return jnp.sort(matches)[0]

    x = abstract(card(), (3000,), "uint2")
    lifted = jaxfhe.lift(f, memory_bytes=10**9)
    least, whole = costs(f, card(), x, limit=10**9)
    assert not least.fits and least.peak_bytes < whole.peak_bytes / 20
    with pytest.raises(jaxfhe.OutOfMemoryError, match=f"about {least.peak_bytes:,}") as error:
        jax.jit(lifted).lower(card(), x)
    assert error.match(f"test_plans.py:{f.__code__.co_firstlineno + 2}: `sort` must hold 3,000")


@pytest.mark.parametrize(
    ("rows", "limit", "advice"), [(10, GB // 100, "key alone"), (10**8, 2 * GB, "Raise the limit")]
)
def test_packing_is_not_advised_where_it_cannot_help(rows, limit, advice):
    x = abstract(card(), (rows,), "uint8", packed=rows > 10)
    with pytest.raises(jaxfhe.OutOfMemoryError, match=advice) as error:
        jax.jit(jaxfhe.lift(jnp.any, memory_bytes=limit)).lower(card(), x)
    assert "packed" not in str(error.value)


@pytest.mark.parametrize("wrong", [0, -1, np.nan, np.inf, "16GB", True])
def test_a_limit_must_be_a_number_of_bytes(wrong):
    with pytest.raises((TypeError, ValueError), match="memory_bytes"):
        jaxfhe.lift(join, memory_bytes=wrong)
