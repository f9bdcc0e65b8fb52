"""Times bootstraps and uint64 operations through the public API, beside TFHE-rs on an H100.

Every call is under `jit`, with its keyswitches, from operands on the device, and every result is
decrypted and checked. Each is timed twice: *queued*, when the next call is always waiting, which
is the device's own time; and *blocking*, from the call until Python has the result. The parts are:

- bootstraps: `core.bootstrap` at each batch size;
- latency: one operation at a time;
- rates: batches of bootstraps and of operations, each queued for ten seconds;
- auto: `optimize_for("auto")` against both fixed goals, and `cost(...).seconds` against the clock.
"""

import argparse
import functools
import json
from collections.abc import Callable
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import harness
import jax
import numpy as np
from workloads import OPERATIONS, operands

import jaxfhe

BASELINE = json.loads((Path(__file__).parent / "baseline.json").read_text())
SETS = "DEFAULT", "MULTI_BIT"
GOALS = "auto", "latency", "throughput"
RATE_BATCHES = {"add": 2112, "mul": 264, "transfer": 1056}
RATE_SECONDS = 10  # A card meets its power limit after about one.


@functools.cache
def keys(name):
    return jaxfhe.generate_keys(getattr(jaxfhe.params, name))


class Case(NamedTuple):
    """A jitted function followed by its arguments, and what its result should decrypt to."""

    params: str
    what: str
    batch: int
    call: tuple
    decrypt: Callable
    expected: Any


def measure(case, seconds):
    blocking, result = harness.timed(*case.call, seconds=0.1)
    harness.check(case.what, case.decrypt(result), case.expected)
    queued = harness.queued(*case.call, calls=max(2, ceil(seconds / blocking)))
    cost = jaxfhe.cost(*case.call)
    return {
        "queued_ms": 1e3 * queued,
        "blocking_ms": 1e3 * blocking,
        "estimate_ms": 1e3 * cost.seconds,
        "bootstraps": cost.bootstraps,
        "levels": cost.depth,
    }


def bootstrap_case(name, batch):
    client, server = keys(name)
    rng = np.random.default_rng(batch)
    values, table = rng.integers(0, 16, batch), rng.permutation(16).astype(np.int32)
    arguments = jax.device_put((client.encrypt_blocks(values), table))
    call = jax.jit(jaxfhe.core.bootstrap), server, *arguments
    return Case(name, "bootstrap", batch, call, client.decrypt_blocks, table[values])


def operation_case(name, operation, batch, goal="auto"):
    client, server = keys(name)
    encrypted, clear, kinds = OPERATIONS[operation]
    values = operands(kinds, batch)
    call = jax.jit(encrypted), server.optimize_for(goal), *map(client.encrypt, values)
    return Case(name, operation, batch, call, client.decrypt, clear(*values))


# Each part gives its cases, with TFHE-rs's milliseconds for the same work.


def bootstraps(options):
    for name in options.sets:
        for batch, theirs in BASELINE["bootstrap_ms"][name].items():
            if int(batch) <= options.most:
                yield bootstrap_case(name, int(batch)), theirs


def latency(options):
    for name in options.sets:
        for operation in options.operations:
            yield operation_case(name, operation, 1), BASELINE["operation_ms"][name][operation]


def rates(options):
    for name in options.sets:
        theirs = BASELINE["bootstrap_ms"][name].get(str(options.most))
        yield bootstrap_case(name, options.most), theirs
    for operation in (each for each in options.operations if each in RATE_BATCHES):
        batch = min(RATE_BATCHES[operation], max(options.most // 8, 1))
        theirs = 1e3 * batch / BASELINE["operations_per_second"][operation]
        for name in options.sets:
            yield operation_case(name, operation, batch), theirs


def auto(options):
    for name in options.sets:
        for batch in (n for n in (2, 8, 32, 128) if 32 * n <= options.most):
            for goal in GOALS:
                yield operation_case(name, "add", batch, goal)._replace(what=f"add, {goal}"), None


PARTS = {part.__name__: part for part in (bootstraps, latency, rates, auto)}


def report(part, options):
    print(f"\n{part:<27} batch    queued  blocking  estimate   TFHE-rs   a second  (times in ms)")
    rows, cases = [], list(PARTS[part](options))
    harness.compile_together(case.call for case, _ in cases)
    for case, theirs in cases:
        name, what, batch = case[:3]
        result = measure(case, RATE_SECONDS if part == "rates" else 0.15)
        rows.append({"params": name, "what": what, "batch": batch, **result, "tfhe_rs_ms": theirs})
        times = [result[f"{kind}_ms"] for kind in ("queued", "blocking", "estimate")] + [theirs]
        columns = "".join(f"{ms:>10.3f}" if ms else " " * 10 for ms in times)
        print(f"{name:<11}{what:<16}{batch:>6}{columns}{1e3 * batch / times[0]:>11,.1f}")
    return rows


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    platform = jax.default_backend()
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=list(OPERATIONS))
    parser.add_argument(
        "--most", type=int, default=16_896 if platform == "gpu" else 64, help="the largest batch"
    )
    parser.add_argument("--output", type=Path, default=harness.RESULTS, help="a folder")
    options = parser.parse_args()
    print(", ".join(f"{name}: {value}" for name, value in harness.machine().items()))
    results = {}
    for part in options.parts:  # Saved after each, so that a run that is cut short keeps them.
        results[part] = report(part, options)
        harness.save(f"speed-{platform}", results, options.output)


if __name__ == "__main__":
    main()
