"""Times distamp beside its peers, in turns, and prints tables of speed, start-up and memory.

python benchmarks/compare.py --photos FOLDER_OF_JPEGS [--precision fp32] [--ranks 2] [--repeats 3] [WORKLOAD ...]

`tuned` and `unseen` stand for those groups of workloads. PyTorch and JAX take part if they are installed:
pip install '.[benchmark]'. They slow TensorFlow's start, so install them apart, and give --peer-python.
"""

import argparse
import collections
import contextlib
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from distamp.cluster.launch import _DEFAULTS
from workloads import LEARNING_RATE, TUNED, UNSEEN, WARM_UP_STEPS, WEIGHT_DECAY, WORKLOADS, write_data

HERE = Path(__file__).resolve().parent
TENSORFLOW_PEERS = ("tape", "tape, XLA", "MWMS")
TORCH_PEERS = ("DDP", "DDP, compiled")
JAX = "Keras on JAX"
CONTENDERS = ("stock tape", *TENSORFLOW_PEERS, *TORCH_PEERS, JAX, "train.py", "fit")
COMPILERS = ("tape, XLA", "DDP, compiled", JAX)  # one that fails, or runs out of time, leaves its cell empty
COMPILERS_SECONDS = 300
GROUPS = {"tuned": TUNED, "unseen": UNSEEN}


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


def launches_for(contender, name, precision, ranks, data, folder, launcher=(), options=(), peer_python=sys.executable):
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
    this_tree = {"PYTHONPATH": str(HERE.parent)}  # the peers' environment may hold another distamp, or none
    if contender == JAX:
        return [([peer_python, "keras_jax.py", *trial, str(ranks)], this_tree | {"KERAS_BACKEND": "jax"})]
    if contender in TORCH_PEERS:
        meeting = tuned | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
        places = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks))
        command = [peer_python, "torch_ddp.py", *trial, *["compiled"] * ("compiled" in contender)]
        return [(command, this_tree | meeting | place) for place in places]
    if contender == "fit":
        return [([*horovodrun, "distamp_fit.py", *trial], {})]
    command = [*horovodrun, "horovod_tape.py", *trial, *["xla"] * ("XLA" in contender), *options]
    return [(command, {} if contender == "stock tape" else tuned)]


def kill(process):
    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def measure(contender, name, precision, ranks, data, **how):
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        started = time.time()
        processes = [
            subprocess.Popen(command, env=os.environ | settings, cwd=HERE, stdout=log, stderr=log)
            for command, settings in launches_for(contender, name, precision, ranks, data, Path(scratch), **how)
        ]
        try:
            for process in processes:
                process.wait(started + COMPILERS_SECONDS - time.time() if contender in COMPILERS else None)
        except subprocess.TimeoutExpired:
            raise Failed(f"{contender} took over {COMPILERS_SECONDS} s on {name}") from None
        finally:
            for process in processes:
                if process.poll() is None:
                    kill(process)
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
        row["best DDP"] = max(row.get(peer, 0) for peer in TORCH_PEERS)
        pairs = [(ours, "best TensorFlow peer") for ours in ("train.py", "fit")]
        for ours, peer in pairs + [("train.py", peer) for peer in ("best DDP", JAX, "stock tape")]:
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


def installed_in(python):
    """The contenders that can run, when `python` is the interpreter for PyTorch and JAX."""
    probe = "from importlib.util import find_spec; print(*filter(find_spec, ['torch', 'jax']))"
    found = subprocess.check_output([python, "-c", probe], text=True).split()
    missing = [*TORCH_PEERS * ("torch" not in found), *[JAX] * ("jax" not in found)]
    return [contender for contender in CONTENDERS if contender not in missing]


def is_far_behind(contender, row):
    """Such a TensorFlow peer is not run again."""
    rates = {each: row[each][0]["examples_per_second"] for each in ("stock tape", *TENSORFLOW_PEERS) if each in row}
    return contender in rates and rates[contender] < 0.85 * max(rates.values())


def take_readings(name, contenders, row, options):
    """Adds to `row`, in turns, until each contender has as many readings as were asked for."""

    def is_due(contender, turn):
        return len(row.get(contender, ())) <= turn and not is_far_behind(contender, row)

    contenders = [each for each in contenders if each not in TORCH_PEERS or name in TUNED + UNSEEN]
    with tempfile.TemporaryDirectory() as scratch:
        data = None
        for turn, contender in itertools.product(range(options.repeats), contenders):
            if contender not in contenders or not is_due(contender, turn):
                continue
            data = data or write_data(WORKLOADS[name], Path(scratch), options.photos)
            trial = {"contender": contender, "name": name, "precision": options.precision, "ranks": options.ranks}
            try:
                reading = trial | measure(**trial, data=data, peer_python=options.peer_python)
            except Failed as failure:
                if contender not in COMPILERS:
                    raise
                print(failure, file=sys.stderr)
                contenders.remove(contender)
                continue
            row.setdefault(contender, []).append(reading)
            print(f"{name}, {contender}: {reading['examples_per_second']:,.1f}", file=sys.stderr)
            if options.readings:
                with options.readings.open("a") as file:
                    print(json.dumps(reading), file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS)[:-1], help=", ".join([*GROUPS, *WORKLOADS]))
    parser.add_argument("--photos", type=Path, help="a folder of real JPEGs, for resnet50")
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"], default="fp32")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3, help="0 only prints the tables")
    parser.add_argument("--only", action="append", choices=CONTENDERS, metavar="CONTENDER")
    # Not resolved, since a virtual environment's interpreter is a link out of it.
    parser.add_argument("--peer-python", type=os.path.abspath, default=sys.executable, help="has PyTorch and JAX")
    parser.add_argument("--readings", type=Path, help="keeps each reading as a JSON line; those already there count")
    options = parser.parse_args()

    readings = {name: {} for given in options.workloads for name in GROUPS.get(given, [given])}
    if unknown := readings.keys() - WORKLOADS:
        parser.error(f"no such workload: {', '.join(unknown)}")
    if options.readings and options.readings.exists():
        for reading in map(json.loads, options.readings.read_text().splitlines()):
            is_alike = (reading["precision"], reading["ranks"]) == (options.precision, options.ranks)
            if is_alike and reading["name"] in readings:
                readings[reading["name"]].setdefault(reading["contender"], []).append(reading)
    contenders = [each for each in installed_in(options.peer_python) if each in (options.only or CONTENDERS)]
    for name, row in readings.items():
        take_readings(name, contenders, row, options)
    print_results(readings)


if __name__ == "__main__":
    main()
