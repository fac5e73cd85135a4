"""Records a window of steps with TensorFlow's profiler and Horovod's timeline."""

import tensorflow as tf

from distamp.run.run import Run
from distamp.run_directory import TENSORBOARD, TIMELINE


class Profiler:
    """It records the `steps` that follow step `after`, on rank 0."""

    def __init__(self, after: int, steps: int) -> None:
        self._after, self._steps = after, steps
        self._is_recording = False

    def before_step(self, run: Run) -> None:
        if run.step == self._after:
            run.cluster.record_timeline(run.directory / TIMELINE)
            if run.cluster.rank == 0:
                tf.profiler.experimental.start(str(run.directory / TENSORBOARD))
            self._is_recording = True

    def after_step(self, run: Run) -> None:
        if run.step == self._after + self._steps:
            self.on_exit(run)

    def on_exit(self, run: Run) -> None:
        if self._is_recording:
            self._is_recording = False
            run.cluster.record_timeline(None)
            if run.cluster.rank == 0:
                tf.profiler.experimental.stop()
                print(
                    f"profiled up to step {run.step}: see {TENSORBOARD}/ and {TIMELINE} in {run.directory}", flush=True
                )
