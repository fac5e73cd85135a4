"""Times an exchange-bound model on two hosts that are joined at 1 Gbit/s, and checks the ring model against it.

sudo .venv/bin/python benchmarks/slow_link.py

The hosts are the tests' two network namespaces, so it needs Debian's openssh-server and iproute2.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import compare
from scale import ring_seconds
from workloads import WORKLOADS, write_data

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))
import clusters
from launching import environment

NAME, REPEATS, BITS_A_SECOND = "wide", 3, 1e9
PARAMETERS = 64 * 4096 + 4096 * 4096 + 4096 * 10 + 2 * 4096 + 10
TRIALS = {
    "train.py, fp32": ("train.py", [], 4),
    "train.py, fp16 wire": ("train.py", ["precision.wire=fp16"], 2),
    "tape, fp32": ("tape", [], 4),
    "tape, fp16 compression": ("tape", ["fp16-wire"], 2),
}


def measure(inside, data, contender, options):
    """Seconds a step, and for train.py the share of them that the exchange took."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ((command, settings),) = compare.launches_for(
            contender, NAME, "fp32", 2, data, folder, ["-H", "a:1,b:1"], options
        )
        # The two hosts share this machine's cores.
        one_core_each = {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1", "PEER_RANKS": "0"}
        subprocess.run(
            inside(compare.HERE, *command), env=environment(**settings | one_core_each), check=True, capture_output=True
        )
        seconds = 2 * WORKLOADS[NAME].batch / json.loads((folder / "result").read_text())["examples_per_second"]
        with contextlib.suppress(FileNotFoundError):
            return seconds, json.loads((folder / "run/summary.json").read_text())["usage"]["exchange"]
        return seconds, None


def main():
    with tempfile.TemporaryDirectory() as scratch, clusters.two_hosts(Path(scratch)) as inside:
        limit = ["qdisc", "add", "dev", "eth0", "root", "tbf", "rate", "1gbit", "burst", "256kb", "latency", "50ms"]
        for host in ([], ["-n", "b"]):
            subprocess.run(inside(scratch, "tc", *host, *limit), check=True)
        data = write_data(WORKLOADS[NAME], Path(scratch), None)
        rounds = [[measure(inside, data, *trial[:2]) for trial in TRIALS.values()] for _ in range(REPEATS)]
    for (label, (*_, width)), readings in zip(TRIALS.items(), zip(*rounds, strict=True), strict=True):
        line = f"{label}: {compare.spread([1000 * seconds for seconds, _ in readings])} ms a step"
        if readings[0][1]:
            exchange = statistics.median(seconds * share for seconds, share in readings)
            share = 8 * width * PARAMETERS / exchange / BITS_A_SECOND
            model = ring_seconds([width * PARAMETERS], 2, BITS_A_SECOND)
            line += f"; the exchange takes {1000 * exchange:.0f} ms, at {share:.0%} of line rate"
            line += f", and the ring model says {1000 * model:.0f}"
        print(line)


if __name__ == "__main__":
    main()
