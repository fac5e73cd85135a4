"""Times the saving of a 25M-parameter model with AdamW's slots, on 2 ranks, through train.py.

python benchmarks/checkpoint_cost.py [FOLDER_ON_THE_DISK_TO_TEST]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
DEFAULT_INTERVAL = 600  # seconds


class Gaps:
    """From the end of a step to the start of the next: the comparison of replicas, and the save."""

    def on_start(self, run):
        self.gaps, self.ended = [], None

    def after_step(self, run):
        self.ended = time.perf_counter()

    def before_step(self, run):
        if self.ended:
            self.gaps.append(time.perf_counter() - self.ended)

    def on_end(self, run, summary):
        if run.cluster.rank == 0:
            median = statistics.median(self.gaps)
            print(
                f"a save takes {median:.2f} s ({min(self.gaps):.2f}-{max(self.gaps):.2f} over {len(self.gaps)}), "
                f"which is {median / DEFAULT_INTERVAL:.2%} of the default interval"
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder:
        recipe = [
            f"run_dir={folder}",
            "data={name: synthetic, test_examples: 8}",
            "model={name: mlp, hidden: [4096, 3072]}",
            "optimizer={name: adamw, lr: 0.001}",
            "train.duration=16 steps",
            "checkpoint.every=1 steps",
            "hooks=[{name: 'checkpoint_cost:Gaps'}]",
        ]
        command = ["horovodrun", "-np", "2", sys.executable, HERE.parent / "train.py", *recipe]
        subprocess.run(command, env={**os.environ, "PYTHONPATH": str(HERE)}, check=True)
