"""Tiny files in the formats of public data sets, and a loopback server for them."""

import contextlib
import functools
import http.server
import threading

import numpy as np

from distamp.data.sources.cifar import RELEASES


def write_cifar(folder, dataset="cifar10"):
    """Returns the images and labels that each file has."""
    release = RELEASES[dataset]
    images, labels = np.random.RandomState(0).randint(256, size=(4, 32, 32, 3), dtype=np.uint8), [3, 0, 9, 1]
    folder.mkdir(parents=True)
    records = [
        bytes([7, label][-release.label_bytes :]) + b"".join(image[..., channel].tobytes() for channel in range(3))
        for image, label in zip(images, labels, strict=True)
    ]
    for name in release.train + release.test:
        (folder / name).write_bytes(b"".join(records))
    (folder / release.names).write_text("".join(f"name{label}\n" for label in range(release.classes)) + "\n")
    return images, labels


@contextlib.contextmanager
def serving(folder, monkeypatch):
    """Yields the URL, and a list of the requests. The cache starts empty."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()
