"""Every change that distamp makes to Horovod's source before it builds it, each with its reason."""

from pathlib import Path
from typing import NamedTuple

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"


class Edit(NamedTuple):
    file: str
    old: str
    new: str


EDITS = (
    # Horovod's XLA ops include headers that TensorFlow has moved. distamp keeps collectives outside XLA.
    Edit(
        "horovod/tensorflow/CMakeLists.txt",
        'list(APPEND TF_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/xla_mpi_ops.cc")',
        "",
    ),
    # TensorFlow no longer exports AsGpuStreamValue, and its stream header has moved.
    Edit(
        "horovod/tensorflow/mpi_ops.cc",
        "// Forward declaration of AsGpuStreamValue",
        '#include "xla/stream_executor/stream.h"',
    ),
    Edit(
        "horovod/tensorflow/mpi_ops.cc",
        "GpuStreamHandle AsGpuStreamValue(Stream* stream);",
        "static GpuStreamHandle AsGpuStreamValue(Stream* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n}",
    ),
    Edit("horovod/tensorflow/mpi_ops.cc", '#include "tensorflow/compiler/xla/stream_executor/stream.h"', ""),
    # From GCC 13 on, other standard headers no longer bring these two along.
    Edit("CMakeLists.txt", "-fPIC -Wall", "-fPIC -w -include cstdint -include stdexcept"),
    # GCC 14 rejects an assignment to this member, even in a template that nothing uses.
    Edit("third_party/flatbuffers/include/flatbuffers/stl_emulation.h", "const size_type count_;", "size_type count_;"),
    # Debug information, and a copy of Gloo that nothing links to, only make the build slow.
    Edit("setup.py", "else 'RelWithDebInfo'", "else 'Release'"),
    Edit(
        "CMakeLists.txt",
        "add_subdirectory(third_party/gloo)",
        "add_subdirectory(third_party/gloo EXCLUDE_FROM_ALL)",
    ),
    # CMake's own CUDA finder knows more toolkit layouts than the old copy that Horovod carries.
    Edit("CMakeLists.txt", '"${PROJECT_SOURCE_DIR}/cmake/upstream/"', ""),
    # The NCCL wheel has no unversioned libnccl.so.
    Edit("cmake/Modules/FindNCCL.cmake", 'set(NCCL_LIBNAME "nccl")', 'set(NCCL_LIBNAME "libnccl.so.2")'),
    # With both the cycle time and the fusion threshold set, an elastic job's second init crashes.
    Edit(
        "horovod/common/parameter_manager.cc",
        "} else {\n    Eigen::VectorXd v = TunableParameter::BestValue();",
        "} else if (!fixed_values_.count(variable)) {\n    Eigen::VectorXd v = TunableParameter::BestValue();",
    ),
    # Python 3.12 has no distutils.
    Edit(
        "horovod/runner/js_run.py",
        "from distutils.spawn import find_executable",
        "from shutil import which as find_executable",
    ),
    # Open MPI 5 wants two dashes; 4 takes either.
    Edit(
        "horovod/runner/mpi_run.py",
        "['-bind-to none', '-map-by slot']",
        "['--bind-to none', '--map-by slot']",
    ),
    # MPICH's launcher calls itself HYDRA.
    Edit("horovod/runner/mpi_run.py", "elif 'MPICH' in output:", "elif 'MPICH' in output or 'HYDRA' in output:"),
    # Without exec, a signal to horovodrun ends only a shell and leaves the ranks running.
    Edit("horovod/runner/mpi_run.py", "'-c', mpirun_command]", "'-c', 'exec ' + mpirun_command]"),
    # horovodrun imports TensorFlow, for seconds, to learn what this build always has.
    Edit(
        "horovod/common/util.py",
        "def mpi_built(verbose=False):",
        "def mpi_built(verbose=False):\n    return True",
    ),
    Edit(
        "horovod/common/util.py",
        "def gloo_built(verbose=False):",
        "def gloo_built(verbose=False):\n    return True",
    ),
)


def apply_edits(source: Path) -> None:
    for file, old, new in EDITS:
        text = (source / file).read_text(encoding="utf-8")
        assert text.count(old) == 1, f"{file} should hold {old!r} once"
        (source / file).write_text(text.replace(old, new), encoding="utf-8")
