"""The built-in sources, one file a format. They are plain NumPy, and load without TensorFlow."""

from distamp.data.sources.cifar import load_cifar
from distamp.data.sources.idx import load_idx
from distamp.data.sources.image_folder import load_image_folder
from distamp.data.sources.npz import load_npz
from distamp.data.sources.synthetic import make_synthetic
from distamp.data.sources.text import load_text
from distamp.data.sources.text_table import load_labelled_text, load_prompts
from distamp.data.sources.tfrecord import load_tfrecord

BUILT_INS = {
    "npz": load_npz,
    "idx": load_idx,
    "cifar": load_cifar,
    "image_folder": load_image_folder,
    "tfrecord": load_tfrecord,
    "text": load_text,
    "labelled_text": load_labelled_text,
    "prompts": load_prompts,
    "synthetic": make_synthetic,
}
