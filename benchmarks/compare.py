"""Times distamp beside Horovod's gradient tape, in turns, and prints a table of examples a second.

python benchmarks/compare.py [--precision fp32] [--ranks 2] [--repeats 3] [WORKLOAD ...]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import LEARNING_RATE, WEIGHT_DECAY, WORKLOADS, write_arrays

HERE = Path(__file__).resolve().parent
CONTENDERS = ("tape", "tuned tape", "train.py", "fit")


def command_for(contender, name, precision, ranks, arrays, folder):
    """The arguments after `python`, and the environment to add."""
    workload = WORKLOADS[name]
    if contender == "train.py":
        config = {
            "run_dir": str(folder),
            "data": {"name": "npz", "path": str(arrays)},
            "model": {"name": workload.model},
            "batch": {"per_rank": workload.batch, "reference": workload.batch * ranks},
            "train": {"duration": f"{workload.steps + 1} steps"},
            "optimizer": {"name": "adamw", "lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY},
            "schedule": {"name": "constant", "warmup": 0},
            "precision": {"mode": precision},
            "eval": {"every": "1000 epochs"},
        }
        folder.with_suffix(".yaml").write_text(json.dumps(config))
        return [HERE.parent / "train.py", folder.with_suffix(".yaml")], {}
    script = HERE / ("distamp_fit.py" if contender == "fit" else "horovod_tape.py")
    # Everything that distamp sets for itself and that a peer can have through the environment alone.
    threads = str(max(len(os.sched_getaffinity(0)) // ranks, 1))
    tuning = {
        "TF_ENABLE_ONEDNN_OPTS": "1",
        "TF_NUM_INTRAOP_THREADS": threads,
        "TF_NUM_INTEROP_THREADS": threads,
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "HOROVOD_CYCLE_TIME": "0.25",
    }
    return [script, name, precision, arrays, folder], tuning if contender == "tuned tape" else {}


def measure(contender, name, precision, ranks, arrays):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        arguments, environment = command_for(contender, name, precision, ranks, arrays, folder)
        done = subprocess.run(
            ["horovodrun", "-np", str(ranks), sys.executable, *arguments],
            env={**os.environ, **environment},
            cwd=HERE,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            sys.exit(f"{contender} failed on {name}:\n{done.stdout}{done.stderr}")
        return json.loads((folder / "summary.json").read_text())["examples_per_second"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"], default="fp32")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    print(f"examples/s in {options.precision} on {options.ranks} ranks: median (lowest-highest) of {options.repeats}\n")
    print("| workload |", " | ".join(CONTENDERS), "| train.py / tape | train.py / tuned | fit / tuned |")
    print("|---" * (len(CONTENDERS) + 4) + "|")
    for name in options.workloads:
        rates = {contender: [] for contender in CONTENDERS}
        with tempfile.NamedTemporaryFile(suffix=".npz") as arrays:
            write_arrays(WORKLOADS[name], Path(arrays.name))
            for _ in range(options.repeats):
                for contender, readings in rates.items():
                    readings.append(measure(contender, name, options.precision, options.ranks, arrays.name))
        tape, tuned, template, fit = (statistics.median(readings) for readings in rates.values())
        cells = [f"{statistics.median(r):,.0f} ({min(r):,.0f}-{max(r):,.0f})" for r in rates.values()]
        ratios = [f"{ratio:.2f}" for ratio in (template / tape, template / tuned, fit / tuned)]
        print("|", " | ".join([name, *cells, *ratios]), "|", flush=True)


if __name__ == "__main__":
    main()
