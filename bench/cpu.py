"""Times 4-bit look-ups on the CPU back end, beside concrete-python in the same run.

Both sides keyswitch and bootstrap at a failure probability of 2^-128, and every result is decrypted
and checked. Each contender is a process pinned to its cores. They take turns, round after round, so
that a busy machine slows all alike, and the median of the rounds is reported. `make bench-cpu`
installs the peer and runs this.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
from harness import RESULTS, check, save

import jaxfhe
from jaxfhe.backends import cpu

BATCHES = 1, 64
PEER = "concrete-python, 1 core"


class Contender:
    """A process that answers each batch size with its time in seconds."""

    def __init__(self, command, cores):
        # A child inherits the affinity, and sizes its thread pools by it.
        everywhere = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cores)
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )
        os.sched_setaffinity(0, everywhere)
        self.facts = self._answer()
        for batch in BATCHES:
            self.seconds(batch)

    def seconds(self, batch):
        print(batch, file=self._process.stdin)
        return self._answer()

    def close(self):
        self._process.communicate()

    def _answer(self):
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"{' '.join(self._process.args)} failed; its error is above.")
        return json.loads(line)


def serve(name):
    """jaxfhe's side, as `concrete_peer.py` is the peer's."""
    params = getattr(jaxfhe.params, name)
    start = time.perf_counter()
    client, server = jaxfhe.generate_keys(params, backend="cpu")
    jax.block_until_ready(server)
    key_seconds = time.perf_counter() - start
    rng = np.random.default_rng()
    table = rng.permutation(16).astype(np.int32)
    bootstrap = jax.jit(jaxfhe.core.bootstrap)
    facts = {
        "instructions": cpu.instruction_sets()[0],
        "log2_failure_probability": params.log2_failure_probability,
        "key_seconds": key_seconds,
        "estimates": {
            batch: jaxfhe.cost(bootstrap, server, client.encrypt_blocks([0] * batch), table).seconds
            for batch in BATCHES
        },
    }
    print(json.dumps(facts), flush=True)
    for line in sys.stdin:
        values = rng.integers(0, 16, int(line))
        blocks = jax.block_until_ready(jax.device_put(client.encrypt_blocks(values)))
        start = time.perf_counter()
        result = jax.block_until_ready(bootstrap(server, blocks, table))
        seconds = time.perf_counter() - start
        check("look-up", client.decrypt_blocks(result), table[values])
        print(seconds, flush=True)


def measure(peer, rounds):
    cores = sorted(os.sched_getaffinity(0))
    peer_script = Path(__file__).with_name("concrete_peer.py")
    contenders = {}
    if peer:
        command = [peer, "-Wignore", str(peer_script), *map(str, BATCHES)]
        contenders[PEER] = Contender(command, cores[:1])
    for name in ("DEFAULT", "MULTI_BIT"):
        for label, count in list({"1 core": 1, "2 cores": 2}.items())[: len(cores)]:
            command = [sys.executable, __file__, "--serve", name]
            contenders[f"{name}, {label}"] = Contender(command, cores[:count])

    times = {name: {batch: [] for batch in BATCHES} for name in contenders}
    for _ in range(rounds):
        for batch in BATCHES:
            for name, contender in contenders.items():
                times[name][batch].append(contender.seconds(batch))
    for contender in contenders.values():
        contender.close()
    return {
        name: {
            **contender.facts,
            "seconds": {batch: statistics.median(times[name][batch]) for batch in BATCHES},
        }
        for name, contender in contenders.items()
    }


def report(results):
    columns = "one, ms", "estimated", "64, ms", "ms each", "estimated", "failure"
    print(f"{'':<26}" + "".join(f"{column:>11}" for column in columns))
    for name, result in results.items():
        one, many = (1000 * result["seconds"][batch] for batch in BATCHES)
        estimates = [
            f"{1000 * result['estimates'][str(batch)] / batch:.1f}" if name != PEER else ""
            for batch in BATCHES
        ]
        failure = f"2^{result['log2_failure_probability']:.1f}"
        cells = f"{one:.1f}", estimates[0], f"{many:.0f}", f"{many / 64:.1f}", estimates[1], failure
        print(f"{name:<26}" + "".join(f"{cell:>11}" for cell in cells))

    ours, ratios = results["DEFAULT, 1 core"]["seconds"], {}
    if PEER in results:
        theirs = results[PEER]["seconds"]
        # Each of the peer's calls has a large fixed cost, so it is judged by its best rate.
        best = min(theirs[batch] / batch for batch in BATCHES)
        ratios["One look-up, against the peer's best time for each"] = best / ours[1], 2.5
        ratios["64 look-ups, against the peer's 64"] = theirs[64] / ours[64], 7
    if two := results.get("DEFAULT, 2 cores"):
        ratios["One look-up, two cores against one"] = ours[1] / two["seconds"][1], 1.5
        ratios["64 look-ups, two cores against one"] = ours[64] / two["seconds"][64], 1.8
    print()
    for name, (ratio, goal) in ratios.items():
        print(f"{name:<54}{ratio:>6.2f} times (goal {goal})")
    return {name: ratio for name, (ratio, _) in ratios.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", metavar="PYTHON", help="a Python that has concrete-python")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--output", type=Path, default=RESULTS, help="the folder for cpu.json")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    if arguments.serve:
        serve(arguments.serve)
        return
    results = measure(arguments.peer, arguments.rounds)
    save("cpu", {"contenders": results, "ratios": report(results)}, arguments.output)


if __name__ == "__main__":
    main()
