"""Sources, the sampler and the pipeline. Sources are plain NumPy, and load without TensorFlow."""

from distamp.config import schema
from distamp.config.imports import construct
from distamp.data.idx import load_idx
from distamp.data.npz import load_npz
from distamp.data.source import ArraySource, DataSet, Source
from distamp.data.synthetic import make_synthetic
from distamp.errors import DistampError

__all__ = ["ArraySource", "DataSet", "Source", "load_data"]


def load_data(config: schema.Data) -> DataSet:
    built_ins = {"idx": load_idx, "npz": load_npz, "synthetic": make_synthetic}
    data = construct("data", config.name, built_ins, **config.options("augment"))
    if not isinstance(data, DataSet):
        raise DistampError(f"data.name: {config.name} should return a distamp.data.DataSet, not {data!r:.80}")
    if (config.augment.flip or config.augment.crop) and len(data.input_shape) != 3:
        raise DistampError(f"data.augment needs images of shape (height, width, channels), not {data.input_shape}")
    return data
