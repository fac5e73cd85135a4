"""The exported step, under JAX alone. It needs the package index."""

import subprocess
import sys

from launching import python, succeed

SCRIPT = "benchmarks/compiled_step.py"


def test_jax_gives_tensorflows_loss_and_gradient_in_each_precision(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "jax"], check=True)
    succeed([tmp_path / "jax/bin/pip", "install", "jax"], timeout=900)
    succeed(python(SCRIPT, "export", tmp_path, "alexnet", "--batch=1", "--reference"), timeout=900)
    output = succeed([tmp_path / "jax/bin/python", SCRIPT, "run", tmp_path, "--seconds=0"], timeout=900)
    assert output.count("of TensorFlow") == 3
