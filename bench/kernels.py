"""Times each CUDA kernel alone, beside the planner's prediction, and measures its noise.

There is no keyswitch, and a program makes several calls so that the host's time to start it does
not count. The keys are real, and up to 256 accumulators of each line are decrypted and checked.
The constants of ffi/cuda/plan.cc come from this table.
"""

import argparse
import functools
import sys
from pathlib import Path

import jax
import numpy as np
from harness import RESULTS, save, timed

from jaxfhe.backends import CUDA, cuda, cuda_library
from jaxfhe.scheme.geometry import Geometry

sys.path.append(str(Path(__file__).parents[1]))
from tests.backends import oracle

# Batch sizes by kernel: one full wave of each, and then the planner's own choice.
SETS = {
    "DEFAULT": (
        Geometry(918, 1, 2048, 23, 1, 1),
        {
            "eight_sms": [1, 12],
            "two_sms": [66],
            "one_sm": [132],
            "half_sm": [264],
            "throughput": [528],
            "portable": [132],
            "auto": [198, 264, 600, 4224],
        },
    ),
    "MULTI_BIT": (
        Geometry(920, 1, 2048, 22, 1, 4),
        {
            "eight_sms": [1, 8],
            "four_sms": [16, 20],
            "two_sms": [32, 40],
            "one_sm": [48, 56, 64, 72, 80],
            "throughput": [16, 1056],
            "portable": [48, 64],
            "auto": [96, 128, 256, 600, 4224],
        },
    ),
    "two levels of 16 bits": (
        Geometry(919, 1, 2048, 16, 2, 1),
        {
            "eight_sms": [1, 12],
            "two_sms": [66],
            "one_sm": [132],
            "throughput": [528],
            "portable": [132],
            "auto": [92, 184, 276, 768, 3136],
        },
    ),
    "grouping 3, 2 levels": (Geometry(879, 1, 2048, 14, 2, 3), {"general": [1, 132, 264]}),
    "k = 4, N = 512": (Geometry(879, 4, 512, 23, 1, 1), {"general": [1, 132, 264]}),
}


@functools.partial(jax.jit, static_argnums=(0, 1))
def rotate_each(geometry, kernel, key, lwe, tables):
    """One call for each batch along the first axis."""
    batches = zip(lwe, tables, strict=True)
    return [CUDA.blind_rotate(geometry, key, *batch, kernel=kernel) for batch in batches]


def measure(keys, prepared, kernel, rows):
    geometry = keys.geometry
    planned = cuda.CudaTimeModel(geometry).rotation_seconds(rows, kernel=kernel)
    calls = int(np.clip(0.08 / planned, 1, 64))
    rng = np.random.default_rng(rows)
    lwe = rng.integers(0, 2**32, (calls, rows, geometry.lwe_dimension + 1), np.uint32)
    tables = rng.integers(0, 2**32, (calls, rows, 16), np.uint32)
    operands = jax.device_put((list(lwe), list(tables)))
    seconds, results = timed(rotate_each, geometry, kernel, prepared, *operands, seconds=0.1)

    every = max(1, calls * rows // 256) | 1  # odd, so that it meets every position in a block
    sample = (np.concatenate(part)[::every] for part in (lwe, tables, results))
    errors = oracle.rotation_errors(keys, *sample)
    if np.abs(errors).max() > 2**-6:
        raise SystemExit(f"{kernel}, {rows} rows: the decrypted result is wrong.")
    return {
        "kernel": kernel,
        "rows": rows,
        "ms": 1e3 * seconds / calls,
        "planned_ms": 1e3 * planned,
        "per_second": rows * calls / seconds,
        "variance": float(np.mean(errors**2)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=RESULTS, help="folder for kernels.json")
    output = parser.parse_args().output

    device, table = jax.devices()[0], {}
    if device.platform != "gpu":
        raise SystemExit("This benchmark needs an NVIDIA GPU, and JAX sees none.")
    for name, (geometry, batches) in SETS.items():
        keys = oracle.generate_keys(geometry)
        prepared = CUDA.prepare_key(geometry, keys.bootstrap, device)
        available = ("auto", *cuda.kernels(geometry, cuda_library.describe(device)))
        print(f"{name}: the model's variance is {oracle.model_variance(keys):.3g}")
        print("  kernel       rows       ms  planned  a second  variance")
        table[name] = []
        for kernel in (kernel for kernel in batches if kernel in available):
            for rows in batches[kernel]:
                table[name].append(row := measure(keys, prepared, kernel, rows))
                print(
                    "  {kernel:10} {rows:6} {ms:8.3f} {planned_ms:8.3f} {per_second:9,.0f} "
                    "{variance:9.3g}".format(**row)
                )
    save("kernels", table, output)


if __name__ == "__main__":
    main()
