"""Stored data as arguments, widths that JAX lacks, and calls that show progress and can stop."""

import dataclasses
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxfhe
from jaxfhe.calls import stepwise
from tests.lifting import harness
from tests.lifting.harness import InClear
from tests.sweeps import exhaustive
from tests.tiling.checks import draw, tiled

pytestmark = pytest.mark.filterwarnings("ignore:To stay within")

AGES, AMOUNTS = draw(np.uint8, 11) % 90, draw(np.int16, 11) >> 10


@pytest.fixture(scope="module")
def keys():
    return jaxfhe.generate_keys(jaxfhe.params.INSECURE_TEST, compression=True)


def query(table):
    return jnp.where(table["age"] >= 40, table["amount"], 0).sum()


@pytest.mark.exhaustive
def test_a_saved_table_is_answered_from_a_tile_at_a_time(keys, capsys):
    client, server = keys

    def packed(values, dtype):
        pages = [client.encrypt(page, dtype) for page in (values[:6], values[6:])]
        return jaxfhe.concatenate(jaxfhe.compress(server, pages))

    table = {"age": packed(AGES, "uint8"), "amount": packed(AMOUNTS, "int6")}
    table = jaxfhe.loads(jaxfhe.dumps(table))
    lifted = tiled(query, server, table, share=0.6, progress=True)
    assert client.decrypt(lifted(server, table)) == AMOUNTS[AGES >= 40].sum()
    assert "100%" in capsys.readouterr().err

    # Whatever the file holds, the program gets clean values of the column's type.
    bodies = table["amount"]._bodies
    noise = np.random.default_rng(0).integers(2 ** table["amount"]._bits, size=bodies.shape)
    table["amount"] = dataclasses.replace(table["amount"], _bodies=noise.astype(bodies.dtype))
    amounts = client.decrypt(jaxfhe.decompress(server, table["amount"]))
    assert client.decrypt(lifted(server, table)) == amounts[AGES >= 40].sum()


@pytest.mark.exhaustive
def test_reproducible_results_do_not_show_that_their_rows_came_packed(keys):
    client, server = keys[0], keys[1].optimize_for("reproducibility")
    stored, lifted = jaxfhe.compress(server, client.encrypt(AGES)), jaxfhe.lift(lambda x: x + 3)
    expected = lifted(server, jaxfhe.decompress(server, stored))
    assert jaxfhe.dumps(lifted(server, stored)) == jaxfhe.dumps(expected)
    assert jaxfhe.dumps(lifted(server, stored[2:5])) == jaxfhe.dumps(expected[2:5])


@pytest.mark.parametrize("simulated", [False, exhaustive(True)])
def test_a_compact_list_stands_for_its_tree(keys, simulated):
    client, server = harness.keys() if simulated else keys
    sent = client.public_key().encrypt({"age": AGES, "amount": AMOUNTS.astype(np.int8)})
    total = harness.quick_jit(tiled(query, server, sent))(server, sent)
    assert client.decrypt(total) == AMOUNTS[AGES >= 40].sum()


def test_lists_from_many_senders_can_be_mapped_over():
    client, server = harness.keys()
    lists = [client.public_key().encrypt(row) for row in AGES[:6].reshape(3, 2)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *lists)
    got = harness.quick_jit(jax.vmap(jaxfhe.lift(jnp.max), (None, 0)))(server, stacked)
    assert_array_equal(client.decrypt(got), AGES[:6].reshape(3, 2).max(1))


def test_stored_data_of_another_key_is_refused_or_poisons_the_result():
    (client, server), (other, foreign) = harness.keys(), jaxfhe.simulation_keys()
    stored, lifted = jaxfhe.compress(foreign, other.encrypt(AGES)), jaxfhe.lift(jnp.invert)
    with pytest.raises(jaxfhe.KeyMismatchError):
        lifted(server, stored)
    with pytest.raises(jaxfhe.KeyMismatchError):
        client.decrypt(harness.quick_jit(lifted)(server, stored))
    with pytest.raises(jaxfhe.KeyMismatchError):
        jaxfhe.concatenate([stored, jaxfhe.compress(server, client.encrypt(AGES))])


def test_a_packed_argument_needs_the_compression_key(keys):
    client, server = keys
    stored = jaxfhe.compress(server, client.encrypt(AGES[:6]))
    with pytest.raises(jaxfhe.UnsupportedParametersError, match="compression=True"):
        jaxfhe.lift(jnp.sum)(client.server_key(), stored)


@pytest.mark.parametrize(("name", "seen"), [exhaustive("uint12", np.uint16), ("int6", np.int8)])
def test_a_width_that_jax_lacks_is_seen_as_the_next_and_costs_only_its_bits(name, seen):
    (client, server), bits = harness.keys(), int(name.lstrip("uint"))
    values = draw(seen, 9) >> (8 * np.dtype(seen).itemsize - bits)

    def f(x, clear):
        return x * 3 - clear, x < clear

    lifted, narrow = jaxfhe.lift(f), client.encrypt(values, name)
    got = lifted(server, narrow, jaxfhe.clear(values[::-1], name))
    assert not harness.differences(got, f(jnp.asarray(values), values[::-1]))
    narrow, wide = (harness.cost(lambda x: x < x[::-1], x) for x in (InClear(narrow), values))
    assert narrow.bootstraps < wide.bootstraps


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_stops_a_call_within_a_tile_and_the_keys_still_work(monkeypatch):
    (client, server), values, tiles = harness.keys(), draw(np.uint8, 24), []
    x, run = client.encrypt(values), stepwise._Runner.run
    lifted = tiled(lambda x: (x[:, None] == x).sum(1), server, x, share=0.3)

    def interrupted(self, plan, operands):
        tiles.append(plan)
        if len(tiles) == 3:
            signal.raise_signal(signal.SIGINT)
        return run(self, plan, operands)

    monkeypatch.setattr(stepwise._Runner, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lifted(server, x)
    assert len(tiles) == 3
    assert_array_equal(client.decrypt(lifted(server, x)), (values[:, None] == values).sum(1))
    assert len(tiles) > 3 + 4


def test_the_bar_counts_the_bootstraps_of_long_work_that_fits(monkeypatch):
    client, server = jaxfhe.simulation_keys(jaxfhe.params.MULTI_BIT, device="h100")
    values, counts = np.resize(AGES, 30_000), []
    x, lifted = client.encrypt(values), jaxfhe.lift(lambda x: x + 7, progress=True)
    monkeypatch.setattr(stepwise.tqdm, "update", lambda _, count: counts.append(count))
    assert_array_equal(client.decrypt(lifted(server, x)), values + 7)
    assert len(counts) > 3
    assert sum(counts) == jaxfhe.cost(lifted, server, x).bootstraps
