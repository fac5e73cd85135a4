"""A whole program with `fit` and SaveAndResume.   python fit_program.py [MISHAP UPDATE]"""

import os
import signal
import sys
import time
from pathlib import Path

import distamp  # isort: skip

import keras
import numpy as np

import reference
import user_code

if __name__ == "__main__":
    cluster, (mishap, update) = distamp.init(), sys.argv[1:] or ("", "")
    model = user_code.reference_mlp()
    distamp.compile(model, keras.optimizers.Adam(0.01), loss=keras.losses.SparseCategoricalCrossentropy(True))

    def strike(batch, logs):
        if cluster.rank == cluster.size - 1 and str(model.optimizer.iterations.numpy()) == update:
            if mishap == "stick":
                time.sleep(3600)
            elif mishap == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif "SLURM_RESTART_COUNT" not in os.environ:
                Path("waiting").touch()
                while not Path("hurry").exists():
                    time.sleep(0.1)

    timeout = "4 seconds" if mishap == "stick" else "10 minutes"
    callbacks = [
        distamp.SaveAndResume(every="3 steps", timeout=timeout),
        keras.callbacks.LambdaCallback(on_train_batch_end=strike),
    ]
    model.fit(*reference.examples(60), batch_size=12 // cluster.size, epochs=4, callbacks=callbacks, verbose=0)
    if cluster.rank == 0:
        np.save(
            Path(os.environ["DISTAMP_RUN_DIR"], "final.npy"), np.concatenate([w.ravel() for w in model.get_weights()])
        )
