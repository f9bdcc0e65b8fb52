"""Times look-ups in large tables, and checks every result against NumPy. The parts are:

- table: each kind of look-up under `jit`, from operands on the device, beside its goal;
- steps: each kernel between the rotations, which the time model in `cuda_cmux.py` is fitted to;
- soak: 100,000 look-ups. The table is a permutation and each result is the next index, so one wrong
  result anywhere would spoil the end of its chain.
"""

import argparse
import functools
import time
from pathlib import Path

import harness
import jax
import jax.numpy as jnp
import lookup_noise
import numpy as np

import jaxfhe

rng = np.random.default_rng(0)
SOAK_STEPS = 25


def draw(dtype, shape=(), below=None):
    return np.asarray(
        rng.integers(0, below or np.iinfo(dtype).max, shape, dtype, endpoint=not below)
    )


def take(table, index):
    return table[index]


def find(keys, values, key):
    return values[jnp.searchsorted(keys, key)]


def aes_sbox():
    """The inverse in AES's field, then its affine map."""
    powers = [1]
    for _ in range(254):  # of 3, which generates the field
        powers.append(powers[-1] ^ powers[-1] << 1 ^ 0x11B * (powers[-1] >> 7))
    inverse = np.zeros(256, int)
    inverse[powers] = np.roll(powers[::-1], 1)
    spread = functools.reduce(np.bitwise_xor, (inverse << shift for shift in range(5)))
    return (spread ^ spread >> 8 ^ 0x63).astype(np.uint8)


def in_a_table(shape, dtype, index_type, *, secret=False):
    table, index = draw(dtype, shape), draw(index_type, below=shape[0])
    return take, [table, index], [secret, True], table[index]


def in_a_constant():
    _, (table, index), _, expected = in_a_table((2**20,), np.uint64, np.uint32)
    return lambda index: jnp.asarray(table)[index], [index], [True], expected


def by_key():
    keys = np.sort(rng.choice(2**32, 2**20, replace=False)).astype(np.uint32)
    values, place = draw(np.uint32, keys.shape), rng.integers(len(keys))
    return find, [keys, values, keys[place]], [False, False, True], values[place]


def sboxes():
    table, index = aes_sbox(), draw(np.uint8, 4096)
    return lambda index: jnp.asarray(table)[index], [index], [True], table[index]


# What gives the function, its arguments, which of them are secret, and the answer; then the goals
# in rotations and in milliseconds.
CASES = {
    "2^16 bytes": (lambda: in_a_table((2**16,), np.uint8, np.uint16), 24, 8),
    "2^16 bytes, int32 index": (lambda: in_a_table((2**16,), np.uint8, np.int32), None, None),
    "2^20 uint64s": (lambda: in_a_table((2**20,), np.uint64, np.uint32), 64, 10),
    "2^20 uint64s, constant": (in_a_constant, 64, 10),
    "row of 30,000x64 bytes": (lambda: in_a_table((30_000, 64), np.uint8, np.uint16), 300, 15),
    "4,096 encrypted uint64s": (
        lambda: in_a_table((4096,), np.uint64, np.uint16, secret=True),
        64,
        25,
    ),
    "find among 2^20 keys": (by_key, 1500, 300),
    "4,096 AES S-boxes": (sboxes, None, 4096 / 6),
}


def prepared(client, server, name):
    """The jitted function followed by its arguments, and the answer."""
    function, values, secret, expected = CASES[name][0]()
    lifted = jaxfhe.lift(function, x64=expected.dtype.itemsize == 8)
    wrapped = [(client.encrypt if s else jaxfhe.clear)(x) for x, s in zip(values, secret)]
    return (jax.jit(lifted), server, *jax.device_put(wrapped)), expected


def table(client, server, options):
    names = [list(CASES)[number] for number in options.cases]
    cases = {name: prepared(client, server, name) for name in names}
    harness.compile_together(call for call, _ in cases.values())
    print(f"{'':<25} rotations  goal        ms  estimate      goal")
    for name, ((lifted, _, *arguments), expected) in cases.items():
        _, most_rotations, most_ms = CASES[name]
        seconds, result = harness.timed(lifted, server, *arguments, seconds=0.2)
        harness.check(name, client.decrypt(result), expected)
        lean = jaxfhe.cost(lifted, server.optimize_for("throughput"), *arguments).bootstraps
        estimate = 1e3 * jaxfhe.cost(lifted, server, *arguments).seconds
        print(
            f"{name:<25}{lean:>10,}{most_rotations or '':>6}{1e3 * seconds:>10.2f}"
            f"{estimate:>10.2f}{round(most_ms) if most_ms else '':>10}"
        )
        yield {"work": name, "rotations": lean, "ms": 1e3 * seconds, "estimate_ms": estimate}


def steps(client, server, options):
    lab, size = lookup_noise.Laboratory(client, server), server.params.polynomial_size
    print(f"{'':<10} tasks  transforms        us  estimate")
    for tasks in 4, options.tasks:
        glwes, which = jnp.asarray(lab.random_glwes(tasks, 2, 1)), jnp.zeros(tasks, np.int32)
        tables = jnp.asarray(draw(np.uint32, (1, tasks, 16, size // 16)))
        with jax.enable_x64(True):
            ggsws = lab.step("ggsws", glwes[:8, 0, 0])[None]
            one_hots = lab.step("one_hots", glwes[:1, 0, 0], 16)
        for name, transforms, operands in (
            ("ggsws", 76, [glwes[: tasks // 4, 0, 0]]),
            ("weigh", 18, [one_hots, tables, which[:1]]),
            ("select", 10, [ggsws, 0, glwes.reshape(1, -1, 1, 2, size), which[:1]]),
            ("rotate", 40, [ggsws, 4, 1, glwes[None, :, 0, 0]]),
            ("merge", 4, [0, glwes[:, :, 0]]),
        ):
            jax.block_until_ready(lab.step(name, *operands))
            seconds = harness.queued(lab.step, name, *operands, calls=20)
            estimate = lab.precise_key.time_model.transform_seconds(tasks, transforms)
            print(
                f"{name:<10}{tasks:>6}{transforms:>12}{1e6 * seconds:>10.1f}{1e6 * estimate:>10.1f}"
            )
            yield {"step": name, "tasks": tasks, "transforms": transforms, "us": 1e6 * seconds}


def soak(client, server, options):
    permutation = rng.permutation(2**16).astype(np.uint16)
    expected = draw(np.uint16, -(-options.look_ups // SOAK_STEPS))
    expected[:3] = np.array([0, 0xFFFF, 0xAAAA])[: len(expected)]
    step, index = jax.jit(jaxfhe.lift(take)), jax.device_put(client.encrypt(expected))
    start = time.perf_counter()
    for _ in range(SOAK_STEPS):
        index, expected = step(server, permutation, index), permutation[expected]
    harness.check("soak", client.decrypt(index), expected)
    count, seconds = SOAK_STEPS * len(expected), time.perf_counter() - start
    print(f"{count:,} look-ups in 2^16 uint16s, none wrong, in {seconds:.1f} s")
    yield {"look_ups": count, "wrong": 0, "seconds": seconds}


PARTS = {part.__name__: part for part in (table, steps, soak)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    numbers = range(len(CASES))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--params", choices=["MULTI_BIT", "DEFAULT"], default="MULTI_BIT")
    parser.add_argument(
        "--cases", nargs="+", type=int, choices=numbers, default=numbers, help="rows of the table"
    )
    parser.add_argument("--tasks", type=int, default=4224, help="the larger size of a step")
    parser.add_argument("--look-ups", type=int, default=100_000, help="of the soak")
    parser.add_argument("--output", type=Path, default=harness.RESULTS, help="a folder")
    options = parser.parse_args()
    print(", ".join(f"{name}: {value}" for name, value in harness.machine().items()))
    client, server = jaxfhe.generate_keys(getattr(jaxfhe.params, options.params), precise=True)
    results = {"params": options.params}
    for part in options.parts:  # Saved after each, so that a run that is cut short keeps them.
        results[part] = list(PARTS[part](client, server, options))
        harness.save(f"lookups-{jax.default_backend()}", results, options.output)


if __name__ == "__main__":
    main()
