"""Whether the driver, cuDNN and TensorFlow's kernels fit a GPU. Otherwise the first kernel fails, and not by name."""

import ctypes

from distamp.errors import DistampError

Version = tuple[int, int]

# TensorFlow 2.22 has machine code for compute capabilities 6.0 to 8.9. For later ones, the driver compiles most
# kernels from PTX of CUDA 12.5, which an older driver cannot read.
OLDEST_GPU, HOPPER = (6, 0), (9, 0)
_DRIVER_BRANCHES = {(12, 0): "R525", (12, 5): "R555"}
# cuDNN 9.11 dropped Pascal and Volta. The release before it runs on everything from Pascal to Blackwell.
TURING, FIRST_CUDNN_FROM_TURING = (7, 5), (9, 11)
CUDNN_FOR_ALL = "nvidia-cudnn-cu12<9.11"


def require_driver(gpu: str, capability: Version = OLDEST_GPU) -> None:
    needed, found = (12, 5) if capability >= HOPPER else (12, 0), _driver_cuda_version()
    if found and found < needed:
        raise DistampError(
            f"the NVIDIA driver is for CUDA {dotted(found)}, but {gpu} needs {dotted(needed)} under this TensorFlow; "
            f"have the driver updated to {_DRIVER_BRANCHES[needed]} or later, or put the libraries of NVIDIA's "
            "cuda-compat-12-9 package on LD_LIBRARY_PATH"
        )


def require_supported(gpu: str, capability: Version) -> None:
    """Call it once TensorFlow has listed the GPUs, and so has loaded the libraries that it will use."""
    if capability < OLDEST_GPU:
        raise DistampError(
            f"{gpu} has compute capability {dotted(capability)}, and TensorFlow needs {dotted(OLDEST_GPU)}; "
            "ask for a newer GPU, or set CUDA_VISIBLE_DEVICES=-1 to train on the CPU"
        )
    require_driver(gpu, capability)
    if capability < TURING and (cudnn := _cudnn_version()) and cudnn >= FIRST_CUDNN_FROM_TURING:
        raise DistampError(
            f"{gpu} is too old for cuDNN {dotted(cudnn)}; run `pip install '{CUDNN_FOR_ALL}'`, "
            "and unload any cuDNN module"
        )


def compiles_for_minutes(capability: Version) -> bool:
    """Whether none of TensorFlow's machine code runs on this GPU."""
    return capability[0] > HOPPER[0]


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def _driver_cuda_version() -> Version | None:
    """From the library, since a compatibility package makes it newer than the driver that nvidia-smi names."""
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def _cudnn_version() -> Version | None:
    try:
        number = ctypes.CDLL("libcudnn.so.9").cudnnGetVersion()
    except OSError:
        return None
    return number // 10000, number % 10000 // 100
