"""Tiny files in the formats of public data sets, and a loopback server for them."""

import contextlib
import functools
import http.server
import threading

import numpy as np

from distamp.data.sources.cifar import RELEASES
from distamp.data.sources.record_format import framed, serialize_example
from distamp.data.sources.tfrecord import IMAGE_KEY, LABEL_KEY


def write_cifar(folder, dataset="cifar10"):
    """Returns the images and labels of the test set."""
    release, labels = RELEASES[dataset], [3, 0, 9, 1]
    folder.mkdir(parents=True)
    for seed, name in enumerate(release.train + release.test):
        images = np.random.RandomState(seed).randint(256, size=(4, 32, 32, 3), dtype=np.uint8)
        records = [
            bytes([7, label][-release.label_bytes :]) + b"".join(image[..., channel].tobytes() for channel in range(3))
            for image, label in zip(images, labels, strict=True)
        ]
        (folder / name).write_bytes(b"".join(records))
    (folder / release.names).write_text("".join(f"name{label}\n" for label in range(release.classes)) + "\n")
    return images, labels


def idx_file(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def write_shards(root, names):
    """Each file has a record of the class 0 and one of the class 1, with the file's name in place of an image."""
    for name in names:
        examples = [{IMAGE_KEY: name.encode(), LABEL_KEY: label} for label in (0, 1)]
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"".join(framed(serialize_example(example)) for example in examples))
    return str(root)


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
