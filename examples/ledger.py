"""A ledger of confidential transfers.

The server sees who pays whom. It learns no balance, no amount, and not whether a payment bounced.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import jaxfhe


def settle(balances, senders, receivers, amounts):
    """One block of transfers, in which no account appears twice. Unfunded ones move nothing."""
    paid = jnp.where(balances[senders] >= amounts, amounts, 0)
    balances = balances.at[senders].subtract(paid, unique_indices=True)
    return balances.at[receivers].add(paid, unique_indices=True)


def main(client, server, transfers=4, blocks=3):
    rng = np.random.default_rng(0)
    expected = rng.integers(0, 2**40, 2 * transfers, np.uint64)
    pairs = [rng.permutation(2 * transfers).reshape(2, -1) for _ in range(blocks)]
    amounts = rng.integers(0, 2**40, (blocks, transfers), np.uint64)

    balances, hidden = client.encrypt(expected), client.encrypt(amounts)
    # `clear` tells jaxfhe that jit has not cut these numbers down from 64 bits.
    accounts = [[jaxfhe.clear(side, np.int32) for side in pair] for pair in pairs]
    encrypted = jax.jit(jaxfhe.lift(settle))
    print("Each block:", jaxfhe.cost(encrypted, server, balances, *accounts[0], hidden[0]))
    compiled = encrypted.lower(server, balances, *accounts[0], hidden[0]).compile()

    start = time.perf_counter()
    for pair, block in zip(tqdm(accounts, unit="block"), hidden):
        balances = jax.block_until_ready(compiled(server, balances, *pair, block))
    seconds = time.perf_counter() - start

    with jax.enable_x64(True):
        for pair, block in zip(pairs, amounts):
            expected = settle(jnp.asarray(expected), *pair, block)
    np.testing.assert_array_equal(client.decrypt(balances), expected)
    print(f"{blocks * transfers} uint64 transfers in {seconds:.2f} s, equal to the clear ledger.")
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transfers", type=int, default=4, help="in each block")
    parser.add_argument("--blocks", type=int, default=3)
    parser.add_argument("--simulate", action="store_true", help="use keys that hide nothing")
    options = parser.parse_args()
    keys = jaxfhe.simulation_keys() if options.simulate else jaxfhe.generate_keys()
    main(*keys, options.transfers, options.blocks)
