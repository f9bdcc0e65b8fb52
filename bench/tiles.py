"""Programs in tiles: their memory by the allocator's own count, their rate, and `cost`'s forecasts.

  planned    A join, a product and a table that are far larger than the card. Nothing runs.
  limited    A smaller product under a tight limit, and a join, which is also run outside `jit`.
  table      Filter, count and sum over 10,000 and 100,000 packed rows.
  forecasts  Ten programs that the models were not fitted to.

The forecasts come from simulated keys, and --forecast-only makes them without a GPU. A later run
can read them with --forecasts. Results are saved after each program, and one that fails does not
stop the others.
"""

import argparse
import contextlib
import functools
import json
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from harness import RESULTS, check, queued, save, timed
from jax import lax

import jaxfhe

GB = 10**9
BALLAST_BYTES = 1 << 26
PAGE_ROWS = 2000
RATE_BATCH = 16 * 1056
RATE_SECONDS = 3  # Like the programs, this is long enough to meet the card's power limit.


@dataclass
class Case:
    """A program and its clear arguments, each with the type that it is encrypted as."""

    name: str
    function: object
    arguments: list
    memory_bytes: int | None = None
    key_option: str | None = None
    under_jit: bool = True

    @property
    def is_packed(self):
        return self.key_option == "compression"

    @functools.cached_property
    def lifted(self):
        return jaxfhe.lift(self.function, memory_bytes=self.memory_bytes)


def draw(dtype, *shape, below=None):
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if below is None else (0, below - 1)
    return np.random.default_rng(shape).integers(low, high, shape, dtype, endpoint=True), dtype


def join(rows, memory_bytes, under_jit=True):
    keys = draw(np.uint32, 2, rows)[0]
    keys[1, ::3] = keys[0, ::-3]
    name = f"join of {rows:,} by {rows:,} uint32" + ", outside jit" * (not under_jit)
    arguments = [(side, np.uint32) for side in keys]
    return Case(
        name, lambda a, b: (a[:, None] == b).any(1), arguments, memory_bytes, None, under_jit
    )


def product(size, memory_bytes):
    arguments = [(side, np.int16) for side in draw(np.int16, 2, size, size)[0]]
    return Case(f"{size} x {size} int16 product", jnp.matmul, arguments, memory_bytes)


def table(rows):
    def query(age, amount):
        return (age >= 40).sum(), jnp.where(age >= 40, amount, 0).sum()

    # One page is repeated, since the host would take minutes to encrypt every row.
    amount, age = np.resize(draw(np.uint8, PAGE_ROWS, 2)[0], (rows, 2)).T
    arguments = [(age >> 2, "uint6"), (amount, "uint8")]
    return Case(f"query of {rows:,} packed rows", query, arguments, 16 * GB, "compression")


def forecasts(n):
    u8, i8, u16, i16 = np.uint8, np.int8, np.uint16, np.int16
    weights, bounds = draw(i8, 96, 24)[0], np.sort(draw(u16, 12)[0])

    def spread(x):
        return x.max(0) - x.min(0)

    def pooled(images):
        return lax.reduce_window(images, u8(0), lax.max, (1, 2, 2), (1, 2, 2), "VALID")

    def collatz(x):
        return lax.fori_loop(0, 12, lambda _, x: jnp.where(x & 1, 3 * x + 1, x >> 1), x)

    def nearby(a, b):
        return (lax.population_count(a[:, None] ^ b) < 3).any(1)

    def layer(x):
        return jnp.maximum(x.astype(np.int32) @ weights >> 10, 0).astype(u8)

    def bands(x):
        return jnp.searchsorted(bounds, x, method="compare_all").astype(u8)

    return [
        Case("remainder by a constant", lambda x: x % 1009, [draw(u16, n(400))]),
        Case("polynomial", lambda x: (x * x + 5) * x - 7 * x, [draw(i16, n(300))]),
        Case("spread of each column", spread, [draw(u8, 12, n(200))]),
        Case("running products", lambda x: jnp.cumprod(x, 1), [draw(u8, n(400), 5)]),
        Case("medians of five", lambda x: jnp.sort(x, 1)[:, 2], [draw(u8, n(300), 5)]),
        Case("max pooling", pooled, [draw(u8, n(16), 16, 16)]),
        Case("loop of 12 turns", collatz, [draw(u16, n(120))]),
        Case("bands", bands, [draw(u16, n(500))]),
        Case("near matches, in tiles", nearby, [draw(u8, n(90)), draw(u8, n(100))], GB),
        Case("wide layer", layer, [draw(u8, n(40), 96)], None, "precise"),
    ]


# Each takes a function that scales a size.
PARTS = {
    "planned": lambda n: [join(1000, 16 * GB), product(96, 16 * GB), table(10**6)],
    "limited": lambda n: [
        product(n(14), 3 * GB // 2),
        join(n(120), 3 * GB // 2),
        join(n(96), 3 * GB // 2, under_jit=False),
    ],
    "table": lambda n: [table(n(10_000)), table(n(100_000))],
    "forecasts": forecasts,
}


def abstract(case, server):
    def make(server):
        arrays = [jaxfhe.trivial(server, jnp.zeros_like(x), t) for x, t in case.arguments]
        return jaxfhe.compress(server, arrays) if case.is_packed else arrays

    return jax.eval_shape(make, server)


def forecast(case, params, card):
    """What a laptop would say."""
    _, server = jaxfhe.simulation_keys(params, precise=case.key_option == "precise", device=card)
    arguments = abstract(case, server)
    cost = jaxfhe.cost(case.lifted, server, *arguments)
    row = {"memory_bytes": case.memory_bytes, "bootstraps": cost.bootstraps, "fits": cost.fits}
    row |= {"foreseen_seconds": cost.seconds, "foreseen_bytes": cost.peak_bytes}
    if case.memory_bytes:
        unlimited = jaxfhe.lift(case.function, memory_bytes=1e18)

        def at_once(server, *arrays):
            return unlimited(server, *jaxfhe.decompress(server, arrays))

        whole = jaxfhe.cost(at_once, server, *arguments)
        row |= {"untiled_bootstraps": whole.bootstraps, "untiled_bytes": whole.peak_bytes}
    return row


def encrypted(case, client, server):
    """The arguments, on the device."""
    if not case.is_packed:
        return jax.device_put([client.encrypt(x, dtype) for x, dtype in case.arguments])
    pages = [jaxfhe.compress(server, client.encrypt(x[:PAGE_ROWS], t)) for x, t in case.arguments]
    count = -(-len(case.arguments[0][0]) // PAGE_ROWS)
    return jax.device_put([jaxfhe.concatenate([page] * count) for page in pages])


def prepared(case, keys):
    """The compiled call, its arguments, and what it should give."""
    client, server = keys.result()
    arguments, call = (server, *encrypted(case, client, server)), case.lifted
    if case.under_jit:
        call = jax.jit(call).lower(*arguments).compile()
    else:
        jax.block_until_ready(call(*arguments))
    with jax.default_device(jax.devices("cpu")[0]):
        return call, arguments, jax.jit(case.function)(*(x for x, _ in case.arguments))


def device_bytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def statistic(name):
    """A CPU keeps none."""
    return (jax.devices()[0].memory_stats() or {}).get(name, 0)


def measure(call, arguments):
    """The results, and a row with the time and the most memory that the call takes with its inputs.

    The allocator's peak never falls. So ballast first fills the device up to that peak, and the
    call then raises it by just what it takes.
    """
    ballast, peak = [], statistic("peak_bytes_in_use")
    while statistic("bytes_in_use") < peak:
        ballast.append(jnp.zeros(BALLAST_BYTES, np.uint8))
    jax.block_until_ready(ballast)
    before, start = statistic("bytes_in_use"), time.perf_counter()
    results = jax.block_until_ready(call(*arguments))
    row = {"seconds": time.perf_counter() - start, "key_bytes": device_bytes(arguments[0])}
    row["argument_bytes"] = device_bytes(arguments[1:])
    if peak:
        row["bytes"] = statistic("peak_bytes_in_use") - before + device_bytes(arguments)
    if row["seconds"] < 3:  # A first call also loads its kernels.
        start = time.perf_counter()
        jax.block_until_ready(call(*arguments))
        row["seconds"] = time.perf_counter() - start
    return results, row


def longest_launch(keys, batch):
    """A function that gives the card's bootstraps a second."""
    client, server = keys.result()
    values = np.arange(batch) % 16
    blocks = jax.tree.map(lambda x: jnp.asarray(x)[values], client.encrypt_blocks(np.arange(16)))
    arguments = server, blocks, np.arange(16)
    call = jax.jit(jaxfhe.core.bootstrap).lower(*arguments).compile()

    def rate():
        seconds, result = timed(call, *arguments)
        check("rate", client.decrypt_blocks(result), values)
        return batch / queued(call, *arguments, calls=1 + int(RATE_SECONDS / seconds))

    return rate


def show(name, row, rate):
    cells = [f"{name:<40}{row['bootstraps']:>12,}"]
    for key, scale, form in (("seconds", 1, ".3f"), ("bytes", 1e6, ",.0f")):
        foreseen, got = row[f"foreseen_{key}"], row.get(key)
        cells.append(f"{foreseen / scale:>10{form}}")
        cells.append(f"{got / scale:>10{form}}{foreseen / got - 1:>+7.0%}" if got else " " * 17)
    cells.append(f"{row['memory_bytes'] / 1e6:>10,.0f}" if row["memory_bytes"] else " " * 10)
    if "seconds" in row:
        cells.append(f"{row['bootstraps'] / row['seconds'] / rate:>7.0%}")
    print("".join(cells), flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--card", default="h100", help="the device that forecasts are for")
    parser.add_argument("--forecast-only", action="store_true", help="run nothing")
    parser.add_argument("--forecasts", type=Path, help="the file that --forecast-only saved")
    parser.add_argument("--small", action="store_true", help="toy keys and sizes, for a CPU")
    parser.add_argument("--output", type=Path, default=RESULTS, help="the folder for the JSON")
    options, start = parser.parse_args(), time.perf_counter()
    params = jaxfhe.params.INSECURE_TEST if options.small else jaxfhe.params.MULTI_BIT

    def scaled(size):
        return max(size // 1000, 2) if options.small else size

    cases = [(part, case) for part in options.parts for case in PARTS[part](scaled)]
    running = [case for part, case in cases if part != "planned" and not options.forecast_only]
    foreseen = json.loads(options.forecasts.read_text()) if options.forecasts else {}

    # XLA compiles without Python's lock. All of that ends before anything is measured.
    with ThreadPoolExecutor(4 + len(running)) as pool:

        @functools.cache
        def keys(option):
            return pool.submit(jaxfhe.generate_keys, params, **{option: True} if option else {})

        def announce(name, _):
            print(f"{time.perf_counter() - start:4.0f} s: {name} is ready\n", end="", flush=True)

        calls = {case.name: pool.submit(prepared, case, keys(case.key_option)) for case in running}
        for name, call in calls.items():
            call.add_done_callback(functools.partial(announce, name))
        launch = running and pool.submit(longest_launch, keys(None), scaled(RATE_BATCH))
    results, failed = {"card": options.card}, []
    if launch:
        results["bootstraps_per_second"] = rate = launch.result()()
        print(f"{rate:,.0f} bootstraps a second; ready after {time.perf_counter() - start:.0f} s")

    pairs = (f"{unit + ': foreseen, measured':>27}" for unit in ("s", "MB"))
    print(f"{'bootstraps':>52}{''.join(pairs)}{'limit':>10}{'rate':>7}", flush=True)
    for part, case in sorted(cases, key=lambda each: each[0] == "table"):  # the longest last
        row = foreseen.get(part, {}).get(case.name) or forecast(case, params, options.card)
        if case.name in calls:
            try:
                call, arguments, expected = calls.pop(case.name).result()
                got, measured = measure(call, arguments)
                check(case.name, keys(case.key_option).result()[0].decrypt(got), expected)
                row |= measured
            except (Exception, SystemExit):
                traceback.print_exc(limit=-3)
                failed.append(case.name)
        show(case.name, row, results.get("bootstraps_per_second"))
        results.setdefault(part, {})[case.name] = row
        with contextlib.redirect_stdout(None):
            save("tiles" if running else "tiles-forecast", results, options.output)
    if failed:
        raise SystemExit(f"These failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
