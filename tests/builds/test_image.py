"""Builds the Dockerfile with no engine and no image registry, on a Debian base and a Python image made here."""

import json
import shutil
import sys

import clusters
from installing import git_url
from launching import succeed

CERTIFICATES = "etc/ssl/certs/ca-certificates.crt"


def test_the_cpu_image_trains_on_two_ranks(tmp_path):
    clusters.require(("buildah", "debootstrap"), "buildah debootstrap")

    def buildah(*arguments):
        storage = ("--storage-driver=vfs", f"--root={tmp_path}/images", f"--runroot={tmp_path}/state")
        return succeed(["buildah", *storage, *map(str, arguments)], timeout=3600, BUILDAH_ISOLATION="chroot").strip()

    succeed(["debootstrap", "--variant=minbase", "bookworm", tmp_path / "base"], timeout=900)
    shutil.copy(f"/{CERTIFICATES}", tmp_path / "base/site.crt")  # for a site whose package index has its own CA
    base = buildah("from", "scratch")
    buildah("add", base, tmp_path / "base", "/")
    buildah("config", "--env=PIP_CERT=/site.crt", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin", base)
    buildah("commit", "--rm", base, "localhost/base")
    python = buildah("from", "scratch")
    buildah("add", python, sys.base_prefix, "/usr/local")
    buildah("commit", "--rm", python, "localhost/python")

    git_url(tmp_path)
    for secret in ("id_rsa", ".env", "launch/.netrc"):
        (tmp_path / "clone" / secret).write_text("secret")
    images = "--build-arg=BASE_IMAGE=localhost/base", "--build-arg=PYTHON_IMAGE=localhost/python"
    buildah("build", *images, "--tag=distamp", tmp_path / "clone")
    container = buildah("from", "distamp")

    def inside(*command):
        return buildah("run", container, "--", *command)

    assert inside("id", "-un") == "distamp"
    assert inside("find", "/app", "-name", "id_rsa", "-o", "-name", ".env", "-o", "-name", ".netrc") == ""
    inside("python", "-c", "import ctypes; ctypes.CDLL('libibverbs.so.1'); ctypes.CDLL('libmlx5.so.1')")
    inside("launch/local.sh", "-n", "2", "run_dir=runs/a")
    summary = json.loads(inside("cat", "runs/a/summary.json"))
    assert summary["world_size"] == 2 and summary["eval"]["accuracy"] > 0.85
    assert "wrote" in inside("distamp", "new", "/tmp/project")
    shutil.rmtree(tmp_path / "images")
