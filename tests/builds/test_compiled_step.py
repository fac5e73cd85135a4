"""The exported step, under JAX alone. It needs the package index."""

import subprocess
import sys

from launching import python, succeed

SCRIPT = "benchmarks/compiled_step.py"
JAX = ("jax", "jax-cuda12-plugin", "jax-cuda12-pjrt", "nvidia-cuda-nvcc-cu12")  # the compiler, but no CUDA library


def test_jax_gives_tensorflows_loss_and_gradient_in_each_precision_and_compiles_for_a_gpu(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "jax"], check=True)
    succeed([tmp_path / "jax/bin/pip", "install", *JAX], timeout=900)
    succeed(python(SCRIPT, "export", tmp_path, "alexnet", "--batch=1", "--reference", "--variants=cut"), timeout=900)
    script = [tmp_path / "jax/bin/python", SCRIPT]
    output = succeed([*script, "run", tmp_path, "--seconds=0"], timeout=900, JAX_PLATFORMS="cpu")
    assert output.count("of TensorFlow") == 3
    assert succeed([*script, "compile", tmp_path], timeout=900).count("compiles for an H100") == 3
