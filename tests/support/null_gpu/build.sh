#!/usr/bin/env bash
# Makes an environment in FOLDER that adds Horovod's NCCL build and the stand-in for CUDA to the active one.
# What is current there is kept. Without CUDA_HOME, it needs micromamba to fetch nvcc.
#   build.sh FOLDER && source FOLDER/activate
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1/lib"
folder=$(cd "$1" && pwd)
path_of() { "$1" -c "import sysconfig; print(sysconfig.get_path('$2'))"; }

if [[ -z ${CUDA_HOME:-} || $("$CUDA_HOME/bin/nvcc" --version) != *"release 12."* ]]; then
    export CUDA_HOME=$folder/toolkit
    [[ -x $CUDA_HOME/bin/nvcc ]] || micromamba create --yes --quiet --prefix "$CUDA_HOME" --channel conda-forge \
        cuda-nvcc-impl=12.9 cuda-cudart-static=12.9 cuda-cudart-dev=12.9
fi

[[ -x $folder/venv/bin/python ]] || python -m venv --without-pip "$folder/venv"
python=$folder/venv/bin/python
packages=$(path_of "$python" platlib)
echo "import site; site.addsitedir('$(path_of python platlib)')" >"$packages/active.pth"
# The static CUDA runtime needs a real driver. A linker script in its place makes Horovod call the shared one.
# No kernel runs, so one architecture is enough.
mkdir -p "$folder/link" && echo 'INPUT(AS_NEEDED(-lcudart))' >"$folder/link/libcudart_static.a"
LDFLAGS=-L$folder/link HOROVOD_BUILD_CUDA_CC_LIST=90 PIP_CONSTRAINT=$here/../../../requirements.lock \
    "$python" -c 'from distamp.cli import main; main()' setup --cuda

# Every function of NVIDIA's that TensorFlow or Horovod names, and null_cuda.c lacks, logs its name and succeeds.
{
    echo 'void note(const char *);'
    nm -D "$(path_of python platlib)"/tensorflow/libtensorflow_{framework,cc}.so.2 "$packages"/horovod/tensorflow/*.so |
        awk '{sub(/@.*/, "", $NF); print $NF}' |
        grep -E '^(__cuda|cu[A-Z]|cuda[A-Z]|cublas|cudnn|cufft|cusolver|cusparse|nvml|nccl)' | sort -u |
        sed 's/.*/__attribute__((weak)) int &() { note("&"); return 0; }/'
} >"$folder/defaults.c"
nvidia=$packages/nvidia
gcc -w -shared -fPIC -Wl,-Bsymbolic -I"$nvidia"/cuda_{runtime,nvcc}/include \
    "$here/null_cuda.c" "$folder/defaults.c" -o "$folder/lib/null.so"
for name in cuda.so.1 cudart.so.12 cublas.so.12 cublasLt.so.12 cufft.so.11 cusolver.so.11 cusparse.so.12 cudnn.so.9 \
    nvidia-ml.so.1 nccl.so.2; do
    ln -sf null.so "$folder/lib/lib$name"
done

# XLA compiles for real, with the real ptxas, libdevice and nvJitLink. Autotuning and CUDA graphs need kernels that run.
cat >"$folder/activate" <<END
export PATH="$folder/venv/bin:$nvidia/cuda_nvcc/bin:$(path_of python scripts):\$PATH"
export LD_LIBRARY_PATH="$folder/lib:$nvidia/nvjitlink/lib"
export XLA_FLAGS="--xla_gpu_cuda_data_dir=$nvidia/cuda_nvcc --xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer="
XLA_FLAGS="\$XLA_FLAGS --xla_gpu_disable_gpuasm_optimizations"  # which only takes time here
export TF_CUDNN_USE_AUTOTUNE=0 NULL_CUDA_GPUS=2
END
