"""What the benchmarks share: timing, a description of the machine, and saved results."""

import json
import platform
import statistics
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import jax
import numpy as np

RESULTS = Path(__file__).parent / "results"


def compile_together(calls: Iterable[tuple]) -> None:
    """Compiles jitted functions, each followed by its arguments, so that their calls need not.

    Compiling takes far longer than what is timed, and XLA does it without Python's lock.
    """
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda call: call[0].lower(*call[1:]).compile(), calls))


def timed(function, *args, seconds: float = 0.5) -> tuple[float, object]:
    """The median wall time of a call, over about `seconds` after one to warm up, and its result."""
    result = jax.block_until_ready(function(*args))
    times: list[float] = []
    while sum(times) < seconds and len(times) < 200:
        del result  # as in a server's loop, so that the next one takes its memory
        start = time.perf_counter()
        result = jax.block_until_ready(function(*args))
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def queued(function, *args, calls: int) -> float:
    """The time of a call when the next is always waiting, which hides the host's share of it."""
    start = time.perf_counter()
    for _ in range(calls - 1):
        function(*args)
    jax.block_until_ready(function(*args))
    return (time.perf_counter() - start) / calls


def check(name: str, got, expected) -> None:
    """Stops the benchmark if a decrypted result is wrong: its time would mean nothing."""
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        if not np.array_equal(ours, theirs):
            raise SystemExit(f"{name}: the decrypted result is wrong.")


def machine() -> dict[str, str]:
    """The device and the versions that a result belongs to."""
    device = jax.devices()[0]
    return {
        "device": device.device_kind if device.platform == "gpu" else _processor(),
        "runtime": " ".join(device.client.platform_version.split()),
        "jax": metadata.version("jax"),
        "python": platform.python_version(),
    }


def save(name: str, results: dict, folder: Path = RESULTS) -> None:
    """Writes `results`, with the machine, to `<folder>/<name>.json`."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.json"
    path.write_text(json.dumps({"machine": machine(), **results}, indent=1) + "\n")
    print(f"Saved {path}")


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0]}, {len(names)} cores" if names else platform.machine()
