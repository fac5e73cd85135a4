"""Every change that distamp makes to Horovod's source before it builds it, each with its reason."""

from pathlib import Path
from typing import NamedTuple

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"


class Edit(NamedTuple):
    file: str
    old: str  # empty for a new file
    new: str
    times: int = 1


_COMPATIBILITY = (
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

# Horovod's servers unpickle what they are sent, so whoever they accept can run code as the job's owner.
_JOB_SECRET = (
    # A job has one secret. It lives in the environment, because every user of a host can read a command line.
    # Horovod puts its pickled settings on one, so the key pickles as a call that looks it up again.
    Edit(
        "horovod/runner/common/util/secret.py",
        "def compute_digest(",
        """class _JobKey(bytes):
    def __reduce__(self):
        return job_key, ()


def job_key():
    if not os.environ.get(HOROVOD_SECRET_KEY):
        os.environ[HOROVOD_SECRET_KEY] = make_secret_key().hex()
    return _JobKey(os.environ[HOROVOD_SECRET_KEY].encode())


def compute_digest(""",
    ),
    Edit("horovod/runner/launch.py", "key=secret.make_secret_key()", "key=secret.job_key()", times=2),
    # The secret reaches another host through ssh's standard input, or through mpirun, which is told only its name.
    Edit(
        "horovod/runner/util/remote.py",
        "else get_ssh_command(local_command, host, port, identity_file, timeout_s)",
        """else 'printenv _HOROVOD_SECRET_KEY | ' + get_ssh_command(
            _reading_the_secret(local_command), host, port, identity_file, timeout_s)


def _reading_the_secret(command):
    from shlex import quote, split
    script = 'read -r _HOROVOD_SECRET_KEY; export _HOROVOD_SECRET_KEY; ' + ' '.join(split(command))
    return quote('sh -c ' + quote(script))  # the login shell may be csh""",
    ),
    Edit(
        "horovod/runner/mpi_run.py",
        "if env_util.is_exportable(key))",
        "if env_util.is_exportable(key) or key == '_HOROVOD_SECRET_KEY')",
    ),
    # The HTTP servers refuse a request that lacks the secret, whatever its method, before they read its body.
    Edit(
        "horovod/runner/http/http_server.py",
        "    # Override GET handler\n",
        """    def parse_request(self):
        from hmac import compare_digest
        from horovod.runner.common.util.secret import job_key
        if not super().parse_request():
            return False
        if compare_digest(self.headers.get('Horovod-Secret', '').encode(errors='replace'), job_key()):
            return True
        self.close_connection = True
        self.send_status_code(403)
        return False

""",
    ),
    # Both of their clients send it. The one in Python would otherwise hand it to the site's web proxy.
    Edit(
        "horovod/runner/http/http_client.py",
        "from urllib.request import urlopen\n",
        """from urllib.request import ProxyHandler, build_opener

from horovod.runner.common.util.secret import job_key


def urlopen(request):
    request.add_unredirected_header('Horovod-Secret', job_key().decode())
    return build_opener(ProxyHandler({})).open(request)

""",
    ),
    Edit(
        "horovod/common/gloo/http_store.cc",
        "http::Response response = request.send(method, body);",
        """const char* secret = std::getenv("_HOROVOD_SECRET_KEY");
      const std::vector<std::string> headers{std::string("Horovod-Secret: ") + (secret ? secret : "")};
      http::Response response = request.send(method, body, headers);""",
    ),
)

# A job on one machine must not be reachable from another.
_LOOPBACK = (
    # Each server listens only on the address that its clients are told, which on one machine is loopback.
    Edit("horovod/runner/util/network.py", "def find_port(server_factory):", "def find_port(server_factory, host):"),
    Edit("horovod/runner/util/network.py", "addr = ('', port)", "addr = (host, port)"),
    Edit("horovod/runner/http/http_server.py", "=RendezvousHandler):", "=RendezvousHandler, host=''):"),
    Edit("horovod/runner/http/http_server.py", "def start_server(self):", "def start_server(self, host):"),
    Edit("horovod/runner/http/http_server.py", "verbose))\n", "verbose), host)\n", times=2),
    Edit("horovod/runner/launch.py", "start_server()", "start_server(driver_ip)"),
    Edit("horovod/runner/gloo_run.py", "start_server()", "start_server(server_ip)"),
    Edit("horovod/runner/gloo_run.py", "rendezvous.start()", "rendezvous.start(host=server_ip)"),
    Edit("horovod/runner/gloo_run.py", "    global_rendezv_port = rendezvous.start(handler)\n", ""),
    Edit(
        "horovod/runner/gloo_run.py",
        "    run_func_server = None\n",
        "    global_rendezv_port = rendezvous.start(handler, server_ip)\n    run_func_server = None\n",
    ),
    # An elastic worker names its one interface. The services that probe the interfaces need them all.
    Edit("horovod/runner/common/util/network.py", "import find_port", "import find_port, get_driver_ip"),
    Edit(
        "horovod/runner/common/util/network.py",
        "addr, self._make_handler()))",
        "addr, self._make_handler()), get_driver_ip([nics]) if isinstance(nics, str) else '')",
    ),
    # No MPI has a setting for the address that mpirun listens on, so distamp.cluster.loopback preloads this library.
    Edit(
        "horovod/runner/loopback.cc",
        "",
        """#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

extern "C" int bind(int socket, const sockaddr* address, socklen_t size) noexcept {
  if (address->sa_family == AF_INET) {
    auto narrowed = *reinterpret_cast<const sockaddr_in*>(address);
    if (narrowed.sin_addr.s_addr == htonl(INADDR_ANY)) narrowed.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return syscall(SYS_bind, socket, &narrowed, sizeof narrowed);
  }
  if (address->sa_family == AF_INET6) {
    auto narrowed = *reinterpret_cast<const sockaddr_in6*>(address);
    if (IN6_IS_ADDR_UNSPECIFIED(&narrowed.sin6_addr)) narrowed.sin6_addr = in6addr_loopback;
    return syscall(SYS_bind, socket, &narrowed, sizeof narrowed);
  }
  return syscall(SYS_bind, socket, address, size);
}
""",
    ),
    Edit(
        "CMakeLists.txt",
        "# TF\n",
        """add_library(horovod_loopback MODULE horovod/runner/loopback.cc)
set_target_properties(horovod_loopback PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY_RELEASE "${CMAKE_LIBRARY_OUTPUT_DIRECTORY_RELEASE}/horovod/loopback")
""",
    ),
    Edit(
        "horovod/runner/mpi_run.py",
        "    if settings.verbose >= 2:\n",
        """    from horovod.runner.util.network import filter_local_addresses
    if not filter_local_addresses(host_names):
        mpirun_command = quote(sys.executable) + ' -m distamp.cluster.loopback ' + mpirun_command

    if settings.verbose >= 2:
""",
    ),
    # distamp chooses the transports, and an option here would override it.
    Edit("horovod/runner/mpi_run.py", ", '-mca btl ^openib']", "]"),
)

# With asynchronous completion, an allreduce makes the GPU's compute stream wait for it as soon as NCCL has it, which
# would hold up the rest of the backward pass. One whose name ends in "_deferred" leaves that wait to the next one,
# which NCCL runs after it on the same stream. Its input is kept until then, or TensorFlow would reuse the memory.
_OVERLAP = (
    Edit(
        "horovod/tensorflow/mpi_ops.cc",
        """    auto enqueue_result = EnqueueTensorAllreduce(
        hvd_context, hvd_tensor, hvd_output, ready_event_list, node_name, device,
        [context, done](const common::Status& status) {
#if HAVE_GPU
          auto hvd_event = status.event;
          if (hvd_event.event) {
""",
        """    const bool is_deferred = absl::EndsWith(node_name, "_deferred");
    auto enqueue_result = EnqueueTensorAllreduce(
        hvd_context, hvd_tensor, hvd_output, ready_event_list, node_name, device,
        [context, done, is_deferred, tensor](const common::Status& status) {
#if HAVE_GPU
          static auto& in_flight = *new std::vector<Tensor>;  // of the one thread that completes NCCL's work
          std::vector<Tensor> finished;
          auto hvd_event = status.event;
          if (hvd_event.event && is_deferred) {
            in_flight.push_back(tensor);
          } else if (hvd_event.event) {
            finished.swap(in_flight);
""",
    ),
    Edit("horovod/tensorflow/mpi_ops.cc", "#include <queue>\n", '#include <queue>\n#include "absl/strings/match.h"\n'),
)

EDITS = (*_COMPATIBILITY, *_JOB_SECRET, *_LOOPBACK, *_OVERLAP)


def apply_edits(source: Path) -> None:
    for file, old, new, times in EDITS:
        text = (source / file).read_text(encoding="utf-8") if old else ""
        assert text.count(old) == times, f"{file} should hold {old!r} {times} time(s)"
        (source / file).write_text(text.replace(old, new), encoding="utf-8")
