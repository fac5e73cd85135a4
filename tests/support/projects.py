"""Projects as `distamp new` writes them."""

import json

from distamp.cli.new import new_project

AWKWARD = ["a b", "it's", '"quoted"', "$HOME", "`id`", "a;b|c", "*", "\\n", "", "ünï", "-np", "x={a: [1, 2]}"]
_ECHO = """
import json, os, pathlib, socket, sys
seen = {"arguments": sys.argv[1:], "host": socket.gethostname(), "cores": len(os.sched_getaffinity(0))}
pathlib.Path(f"echo-{os.getpid()}.json").write_text(json.dumps(seen | {"environment": dict(os.environ)}))
"""
# A train.py that joins the job and lists its host's listening sockets.
LISTENING = """
import os, socket, distamp
cluster = distamp.init()
from horovod.common.elastic import notification_manager
if os.environ.get("HOROVOD_ELASTIC"):
    notification_manager.init()
with socket.create_server(("", 0)) as own:
    assert own.getsockname()[0] == "0.0.0.0", "the user's own socket was moved"
assert cluster.sum([1]) == cluster.size
cluster.on_rank_0(lambda: os.system("ss --listening --tcp --udp --numeric --processes --no-header >sockets"))
"""


def project_in(folder):
    new_project(folder / "my project")
    return folder / "my project"


def echoing_project(folder):
    """Its train.py only notes how it was started."""
    project = project_in(folder)
    (project / "train.py").write_text(_ECHO)
    return project


def take_echoes(project):
    notes = sorted(project.glob("echo-*.json"))
    echoes = [json.loads(note.read_text()) for note in notes]
    for note in notes:
        note.unlink()
    return echoes
