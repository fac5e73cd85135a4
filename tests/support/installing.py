"""The ways to install distamp, and what a new user does next."""

import shutil
import sys

from launching import ROOT, succeed, summary_of


def git_url(folder, *_):
    """Of a repository with the working tree's files, committed or not."""
    listed = succeed(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]).split("\0")
    for name in (name for name in listed if name and (ROOT / name).exists()):
        (folder / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / "clone" / name, follow_symlinks=False)
    for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "--message=all"]):
        succeed(["git", *step], cwd=folder / "clone")
    return f"git+{(folder / 'clone').as_uri()}"


def wheel(folder, *pip_options):
    git_url(folder)
    succeed([sys.executable, "-m", "pip", "wheel", "--no-deps", *pip_options, "./clone"], cwd=folder)
    shutil.rmtree(folder / "clone")
    return next(folder.glob("distamp-*.whl"))


SOURCES = {"wheel": wheel, "git": git_url}


def train_in_a_new_project(venv, folder, **environment):
    options = {"PYTHONPATH": "", **environment}
    succeed(["distamp", "new", "proj"], cwd=folder, **options)
    project = folder / "proj"
    for original in [ROOT / "train.py", *ROOT.glob("configs/*"), *ROOT.glob("launch/*")]:
        copy = project / original.relative_to(ROOT)
        assert copy.read_bytes() == original.read_bytes()
        assert copy.stat().st_mode & 0o100 == original.stat().st_mode & 0o100
    assert str(venv) in succeed(["python", "-c", "import distamp; print(distamp.__file__)"], cwd=project, **options)
    briefly = ("train.duration=8 steps", "model={name: mlp, hidden: []}", "run_dir=run")
    succeed(["horovodrun", "-np", "2", "python", "train.py", *briefly], cwd=project, **options)
    summary = summary_of(project / "run")
    assert (summary["world_size"], summary["eval"]["examples"]) == (2, 2000)
    return project
