"""Times distamp beside its peers, in turns, and prints tables of speed, start-up and memory.

python benchmarks/compare.py --photos FOLDER_OF_JPEGS [--precision fp32] [--ranks 2] [--repeats 3] [WORKLOAD ...]

PyTorch takes part if it is installed: pip install '.[benchmark]'.
"""

import argparse
import collections
import importlib.util
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from distamp.cluster.launch import _DEFAULTS
from workloads import LEARNING_RATE, WARM_UP_STEPS, WEIGHT_DECAY, WORKLOADS, write_data

HERE = Path(__file__).resolve().parent
TENSORFLOW_PEERS = ("tape", "tape, XLA", "MWMS")
CONTENDERS = ("stock tape", *TENSORFLOW_PEERS, "DDP", "train.py", "fit")
MAIN = ("mlp", "cnn", "resnet20", "resnet50", "gpt")


class Failed(Exception):
    pass


def config_for(workload, precision, ranks, data, folder):
    options = {"image_folder": {"size": workload.shape[0]}, "text": {"context": workload.shape[0], "test_share": 0.001}}
    return {
        "run_dir": str(folder / "run"),
        "data": {
            "name": workload.data,
            "path": str(data),
            "augment": workload.augment,
            **options.get(workload.data, {}),
        },
        "model": {"name": workload.model},
        "batch": {"per_rank": workload.batch, "reference": workload.batch * ranks},
        "train": {"duration": f"{WARM_UP_STEPS + workload.steps} steps"},
        "optimizer": {"name": "adamw", "lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY},
        "schedule": {"name": "constant", "warmup": 0},
        "precision": {"mode": precision},
        "eval": {"every": "1000 epochs"},
        "hooks": [{"name": "workloads:Clock", "result": str(folder / "result"), "steps": workload.steps}],
    }


def peer_settings(ranks):
    """All that distamp sets for itself, and that a peer can have with no change to its step."""
    threads = str(max(len(os.sched_getaffinity(0)) // ranks, 1))
    return {
        **dict.fromkeys(["TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS"], threads),
        "TF_ENABLE_ONEDNN_OPTS": "1",
        **{name: value for name, value in _DEFAULTS.items() if name != "HOROVOD_FUSION_THRESHOLD"},  # it needs fusion
        "PEER_RANKS": str(ranks),
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launches_for(contender, name, precision, ranks, data, folder, launcher=(), options=()):
    """A command and its added environment for each process to start."""
    horovodrun = ["horovodrun", *launcher, "-np", str(ranks), sys.executable]
    trial, tuned = [name, precision, data, folder / "result"], peer_settings(ranks)
    if contender == "train.py":
        (folder / "config.yaml").write_text(json.dumps(config_for(WORKLOADS[name], precision, ranks, data, folder)))
        return [([*horovodrun, HERE.parent / "train.py", folder / "config.yaml", *options], {})]
    if contender == "MWMS":
        cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(ranks)]}
        tasks = (json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}}) for rank in range(ranks))
        return [
            ([sys.executable, "multi_worker.py", *trial], tuned | {"TF_CONFIG": task, "RANK": str(rank)})
            for rank, task in enumerate(tasks)
        ]
    if contender == "DDP":
        meeting = tuned | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
        places = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks))
        return [([sys.executable, "torch_ddp.py", *trial], meeting | place) for place in places]
    if contender == "fit":
        return [([*horovodrun, "distamp_fit.py", *trial], {})]
    command = [*horovodrun, "horovod_tape.py", *trial, *["xla"] * ("XLA" in contender), *options]
    return [(command, {} if contender == "stock tape" else tuned)]


def measure(contender, name, precision, ranks, data, **how):
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        started = time.time()
        processes = [
            subprocess.Popen(command, env=os.environ | settings, cwd=HERE, stdout=log, stderr=log)
            for command, settings in launches_for(contender, name, precision, ranks, data, Path(scratch), **how)
        ]
        for process in processes:
            process.wait()
        if not Path(scratch, "result").exists():
            raise Failed(f"{contender} failed on {name}:\n{Path(log.name).read_text()}")
        figures = json.loads(Path(scratch, "result").read_text())
    return figures | {"start_up": figures["first_step_at"] - started}


def spread(values, digits=0):
    if len(values) == 1:
        return f"{values[0]:,.{digits}f}"
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"


def print_table(title, columns, rows):
    print(f"\n{title}\n\n| workload | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells.get(column, '') for column in columns)} |")


def print_results(readings):
    def column(figure, show):
        return {name: {c: show([r[figure] for r in runs]) for c, runs in row.items()} for name, row in readings.items()}

    rates = column("examples_per_second", lambda values: spread(values, digits=int(max(values) < 100)))
    print_table("examples a second: median (lowest-highest)", CONTENDERS, rates)
    ratios = collections.defaultdict(dict)
    for name, row in column("examples_per_second", statistics.median).items():
        row["best TensorFlow peer"] = max(row.get(peer, 0) for peer in TENSORFLOW_PEERS)
        pairs = [("train.py", peer) for peer in ("best TensorFlow peer", "DDP", "stock tape")]
        for ours, peer in [*pairs, ("fit", "best TensorFlow peer")]:
            if row.get(ours) and row.get(peer):
                ratios[f"{ours} / {peer}"][name] = row[ours] / row[peer]
    for of in ratios.values():
        of["geometric mean"] = statistics.geometric_mean(of.values())
    rows = {
        name: {pair: f"{of[name]:.2f}" for pair, of in ratios.items() if name in of}
        for name in [*readings, "geometric mean"]
    }
    print_table("ratios of those medians", list(ratios), rows)
    print_table(
        "seconds from launch to first step", CONTENDERS, column("start_up", lambda v: f"{statistics.median(v):.1f}")
    )
    print_table(
        "peak memory of rank 0, in MB",
        CONTENDERS,
        column("peak_memory", lambda v: f"{statistics.median(v) / 1e6:,.0f}"),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS)[:-1], help=", ".join(WORKLOADS))
    parser.add_argument("--photos", type=Path, help="a folder of real JPEGs, for resnet50")
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"], default="fp32")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", action="append", choices=CONTENDERS, metavar="CONTENDER")
    options = parser.parse_args()

    readings = {name: collections.defaultdict(list) for name in options.workloads}
    for name, row in readings.items():
        has_torch = name in MAIN and importlib.util.find_spec("torch")
        contenders = [each for each in options.only or CONTENDERS if each != "DDP" or has_torch]
        with tempfile.TemporaryDirectory() as scratch:
            data = write_data(WORKLOADS[name], Path(scratch), options.photos)
            for _ in range(options.repeats):
                for contender in list(contenders):
                    try:
                        reading = measure(contender, name, options.precision, options.ranks, data)
                    except Failed as failure:
                        if "XLA" not in contender:  # which cannot take a recurrent layer; its cell stays empty
                            raise
                        print(failure, file=sys.stderr)
                        contenders.remove(contender)
                        continue
                    row[contender].append(reading)
                    print(f"{name}, {contender}: {reading['examples_per_second']:,.1f}", file=sys.stderr)
                # A TensorFlow peer that is far behind the best of them is not run again.
                rates = {
                    each: row[each][0]["examples_per_second"]
                    for each in contenders
                    if each in ("stock tape", *TENSORFLOW_PEERS)
                }
                behind = [each for each, rate in rates.items() if rate < 0.85 * max(rates.values())]
                contenders = [each for each in contenders if each not in behind]
    print_results(readings)


if __name__ == "__main__":
    main()
