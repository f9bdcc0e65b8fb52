"""Wide sums with MULTI_BIT keys. Every result is checked against JAX on the CPU.

python bench/wide.py layers           # the time of each network, and of precise rotations
python bench/wide.py soak 10000000    # this many rotations of real layers, on fresh inputs
"""

import argparse
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import harness
import jax
import numpy as np
from networks import NETWORKS

import jaxfhe
from jaxfhe.backends.evaluation import rotate_rows
from jaxfhe.circuit.run.evaluator import Evaluator
from jaxfhe.scheme import rotation, torus

SOAKED = {"784x128": 2, "784-128-10": 2, "nn-20": 1}
"""The networks of the long run, each with its batch size."""


def in_the_clear(function, values):
    with jax.default_device(jax.devices("cpu")[0]):
        return function(jax.numpy.asarray(values))


def prepared(name: str, client, server) -> tuple:
    """A network that has run once, and so is compiled, with its input and the answer."""
    network = NETWORKS[name]()
    values = network.inputs(np.random.default_rng(0))
    lifted, x = jaxfhe.lift(network.result), client.encrypt(values, wide=network.wide)
    jax.block_until_ready(lifted(server, x))
    return lifted, x, in_the_clear(network.result, values)


def time_network(name: str, lifted, x, expected, client, server) -> dict:
    seconds, result = harness.timed(lifted, server, x)
    harness.check(name, client.decrypt(result), expected)
    cost = jaxfhe.cost(lifted, server, x)
    print(f"{name}: {seconds:.4f} s; {cost}")
    return {
        "seconds": seconds,
        "estimate": cost.seconds,
        "rotations": cost.bootstraps,
        "depth": cost.depth,
    }


def time_rotations(rows: int, client, server, seconds: float) -> dict:
    """Precise rotations with their keyswitches, queued for about so many seconds."""
    key, values = Evaluator.of(server).precisely().key, np.arange(rows) % 16
    blocks = torus.narrow(client.encrypt_blocks(values)._words)
    tables = jax.device_put(np.tile(np.arange(16, dtype=np.uint32) << 27, (rows, 1)))
    rotate = jax.jit(lambda *arguments: rotation.extract(rotate_rows(*arguments), 0))
    blocking, result = harness.timed(rotate, key, blocks, tables, seconds=0.1)
    tags = np.tile(client._tag, (rows, 1))
    got = client.decrypt_blocks(jaxfhe.core.LweCiphertext(torus.widen(result), tags))
    harness.check("rotations", got, values)
    each = harness.queued(rotate, key, blocks, tables, calls=1 + int(seconds / blocking))
    print(f"{rows} precise rotations: {1e3 * each:.2f} ms, {rows / each:,.0f} a second")
    return {"rows": rows, "queued_seconds": each}


def layers(options: argparse.Namespace, client, server) -> dict:
    names = [name for name in NETWORKS if options.only in ("", name)]
    with ThreadPoolExecutor() as pool:  # XLA compiles without Python's lock.
        ready = list(pool.map(lambda name: prepared(name, client, server), names))
    results = {name: time_network(name, *each, client, server) for name, each in zip(names, ready)}
    if options.only in ("", "rotations"):
        batches = (1, 0.2), (132, 0.2), (8448, 5.0)
        results["rotations"] = [time_rotations(n, client, server, s) for n, s in batches]
    return results


def soak(options: argparse.Namespace, client, server) -> dict:
    """A thread for each network, so that the device works while others encrypt and decrypt."""
    done, ended = dict.fromkeys(SOAKED, 0), threading.Event()

    def run(name: str) -> None:
        network, rng = NETWORKS[name](), np.random.default_rng()
        batched = jax.jit(jax.vmap(network.layers))
        lifted, each = jaxfhe.lift(batched), 0
        while sum(done.values()) < options.rotations and not ended.is_set():
            x = client.encrypt(values := network.inputs(rng, SOAKED[name]))
            each = each or jaxfhe.cost(lifted, server, x).bootstraps
            harness.check(name, client.decrypt(lifted(server, x)), in_the_clear(batched, values))
            done[name] += each
            if (total := sum(done.values())) % 1_000_000 < each:
                print(f"{total:,} rotations so far", flush=True)

    start = time.perf_counter()
    with ThreadPoolExecutor(len(SOAKED)) as pool:
        try:
            for thread in as_completed([pool.submit(run, name) for name in SOAKED]):
                thread.result()
        finally:  # so that a failure or Ctrl-C is not hidden while the other threads go on
            ended.set()
    print(f"{sum(done.values()):,} rotations in {time.perf_counter() - start:.0f} s, none wrong")
    return {"rotations": done}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("mode", choices=["layers", "soak"])
    parser.add_argument("rotations", type=int, nargs="?", default=10_000_000)
    parser.add_argument("--only", default="", choices=["", "rotations", *NETWORKS])
    parser.add_argument("--output", type=Path, default=harness.RESULTS)
    options = parser.parse_args()
    keys = jaxfhe.generate_keys(jaxfhe.params.MULTI_BIT, precise=True)
    results = {"layers": layers, "soak": soak}[options.mode](options, *keys)
    if not options.only:
        harness.save(f"wide-{options.mode}", results, options.output)


if __name__ == "__main__":
    main()
