"""Makes Keras's callbacks act once for the whole job, whether all ranks have been given them or rank 0 alone."""

from collections.abc import Sequence
from typing import Any

import keras

from distamp.cluster.collectives import Cluster

_PATHS = {
    keras.callbacks.BackupAndRestore: "backup_dir",
    keras.callbacks.ModelCheckpoint: "filepath",
    keras.callbacks.CSVLogger: "filename",
    keras.callbacks.TensorBoard: "log_dir",
}


def without_twins(cluster: Cluster, callbacks: Sequence[keras.callbacks.Callback]) -> list[keras.callbacks.Callback]:
    """On the other ranks, leaves out those that would write the files that one of rank 0 writes."""
    paths = [_path_of(callback) for callback in callbacks]
    of_rank_0 = cluster.gather(paths)[0]
    return [
        each for each, path in zip(callbacks, paths, strict=True) if not (cluster.rank and path and path in of_rank_0)
    ]


def _path_of(callback: keras.callbacks.Callback) -> str | None:
    return next(
        (f"{kind.__name__} {getattr(callback, name)}" for kind, name in _PATHS.items() if isinstance(callback, kind)),
        None,
    )


class Callbacks(keras.callbacks.CallbackList):
    """Tells `host` of each event too. The callbacks hear nothing of the batches that a resumed epoch passes over."""

    def __init__(self, host: Any, callbacks: Sequence[keras.callbacks.Callback], **options: Any) -> None:
        super().__init__(list(callbacks), add_history=True, **options)
        self._host = host

    def on_train_begin(self, logs: Any = None) -> None:
        self._host.before_training()
        super().on_train_begin(logs)
        self._host.begin_training()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(epoch, logs)
        self._host.begin_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._host.is_passing_over():
            super().on_train_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._host.has_passed_over:
            super().on_train_batch_end(batch, logs)
            self._host.end_batch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        with self._host.ending_epoch():
            super().on_epoch_end(epoch, logs)

    def on_train_end(self, logs: Any = None) -> None:
        with self._host.ending_training():
            super().on_train_end(logs)
