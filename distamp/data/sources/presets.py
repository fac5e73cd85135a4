"""Loads the parts of a KerasHub preset, which one rank on each host downloads."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

from distamp.cluster import native_log
from distamp.data.sources.cache import cache_folder, exclusively
from distamp.errors import DistampError
from distamp.extras import require_extra


def load_keras_hub() -> Any:
    require_extra("hub", "keras_hub")
    native_log.import_tensorflow()
    import keras_hub  # only now, as it needs TensorFlow

    return keras_hub


def from_preset(kind: str, preset: str, **options: Any) -> Any:
    """`kind` names a class in keras_hub.models."""
    load = getattr(load_keras_hub().models, kind).from_preset
    try:
        if (folder := Path(preset).expanduser()).is_dir():
            return load(str(folder), **options)
        identity = ascii((kind, preset, options.get("load_weights", True)))
        downloaded = cache_folder("presets") / hashlib.sha256(identity.encode()).hexdigest()[:32]
        with exclusively(downloaded):
            if not downloaded.exists():
                loaded = load(preset, **options)
                with contextlib.suppress(OSError):  # without the note, the ranks merely load one after the other
                    downloaded.touch()
                return loaded
        return load(preset, **options)
    except Exception as error:  # each hub and each file format has error types of its own
        cause = " ".join(str(error).split())
        raise DistampError(f"model.preset: cannot load {preset} as a KerasHub {kind}: {cause:.600}") from None
