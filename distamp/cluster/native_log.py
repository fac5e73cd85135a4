"""Catches what TensorFlow's C++ side writes to stderr."""

import contextlib
import gc
import io
import os
import re
import sys
import tempfile
from collections.abc import Iterator

_NOTICES = re.compile(r"^(I0000 |WARNING: All log messages before absl).*\n", re.MULTILINE)


@contextlib.contextmanager
def captured() -> Iterator[io.StringIO]:
    """The text is there once the block has ended."""
    text = io.StringIO()
    original = os.dup(2)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        os.dup2(log.fileno(), 2)
        try:
            yield text
        finally:
            os.dup2(original, 2)
            os.close(original)
            log.seek(0)
            text.write(log.read())


def import_tensorflow() -> None:
    """Without the notices that it prints on every rank before it has read TF_CPP_MIN_LOG_LEVEL."""
    if "tensorflow" in sys.modules:
        return
    # Its modules live for ever. Walking them slows the import by a fifth, and each later collection stalls all ranks.
    gc.disable()
    try:
        with captured() as log:
            import tensorflow  # noqa: F401
        gc.freeze()
    finally:
        gc.enable()
    sys.stderr.write(_NOTICES.sub("", log.getvalue()))


def drop_onednn_notice() -> None:
    """TensorFlow logs an error, once, if the CPU has no fp16 and any op is in that type, even an op on a GPU."""
    import tensorflow as tf

    with captured(), tf.device("/CPU:0"):
        tf.matmul(tf.ones((1, 1), tf.float16), tf.ones((1, 1), tf.float16))
