"""Small image folders, and a way to read a data set as the step would get it."""

import io

import numpy as np
from PIL import Image

from distamp.config.schema import Augment


def picture(seed=0, height=48, width=64):
    """Smooth, so that it survives JPEG, and different in every corner."""
    corners = np.random.RandomState(seed).randint(256, size=(2, 2, 3), dtype=np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BILINEAR)


def encoded(image, kind="JPEG", **options):
    content = io.BytesIO()
    image.save(content, kind, **({} if kind == "TIFF" else {"quality": 95}) | options)
    return content.getvalue()


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def write_folder(root, classes=("cat", "dog", "owl"), train=5, val=2):
    """Each class has a colour of its own."""
    files = {}
    for label, name in enumerate(classes):
        for number in range(train + val):
            colour = Image.new("RGB", (64, 48), tuple(255 * (channel == label) for channel in range(3)))
            image = Image.blend(picture(10 * label + number), colour, 0.6)
            files[f"{'train' if number < train else 'val'}/{name}/{number}.jpg"] = encoded(image)
    return write_files(root, files)


def feed_of(data, batch_size=4, rank=0, ranks=1, **augment):
    from distamp.data.pipeline import Feed, Shard

    return Feed(data, Augment(**augment), Shard(rank, ranks, batch_size), "/CPU:0", threads=2)


def evaluated(data, **options):
    """The test set's inputs and targets."""
    batches = [(*batch[:2], is_real) for batch, is_real in feed_of(data, **options).evaluation()]
    inputs, targets, is_real = map(np.concatenate, zip(*batches, strict=True))
    return inputs[is_real], targets[is_real]
