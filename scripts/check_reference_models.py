"""Loads public weights into distamp's ResNet-50 and GPT, and compares their logits with the reference implementation's.

pip install torch transformers
python scripts/check_reference_models.py

It downloads microsoft/resnet-50 and openai-community/gpt2 from Hugging Face (650 MB).
"""

import re
import sys

import numpy as np
import torch
import transformers

import distamp  # noqa: F401  (before Keras)
from distamp.models import BUILT_INS

TOLERANCE = 1e-3  # of the logits' standard deviation


def in_order_of_creation(layers):
    """Keras numbers the layers of each kind as they are made, but lists a model's by their depth."""
    return sorted(layers, key=lambda layer: int((re.findall(r"_(\d+)$", layer.name) or [0])[0]))


def of_kind(model, kind):
    return in_order_of_creation(layer for layer in model.layers if type(layer).__name__ == kind)


def copy(layers, modules, *names, arrange=lambda array: array):
    for layer, module in zip(layers, modules, strict=True):
        layer.set_weights([arrange(getattr(module, name).detach().numpy()) for name in names])


def resnet50():
    reference = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    units = [reference.resnet.embedder.embedder]
    for block in (block for stage in reference.resnet.encoder.stages for block in stage.layers):
        units += [*block.layer, *[block.shortcut] * hasattr(block.shortcut, "convolution")]
    model = BUILT_INS["resnet50"]((224, 224, 3), 1000)
    convolutions, norms = [unit.convolution for unit in units], [unit.normalization for unit in units]
    copy(of_kind(model, "Conv2D"), convolutions, "weight", arrange=lambda kernel: kernel.transpose(2, 3, 1, 0))
    copy(of_kind(model, "BatchNormalization"), norms, "weight", "bias", "running_mean", "running_var")
    copy(of_kind(model, "Dense"), [reference.classifier[1]], "weight", "bias", arrange=np.transpose)
    images = np.random.RandomState(0).randn(2, 224, 224, 3).astype(np.float32)
    return model(images), reference(torch.tensor(images).permute(0, 3, 1, 2)).logits


def gpt():
    reference = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2").eval()
    body, model = reference.transformer, BUILT_INS["gpt"]((1024,), 50257)
    of_kind(model, "TiedEmbedding")[0].set_weights([table.weight.detach().numpy() for table in (body.wte, body.wpe)])
    dense = [part for h in body.h for part in (h.attn.c_attn, h.attn.c_proj, h.mlp.c_fc, h.mlp.c_proj)]
    copy(of_kind(model, "Dense"), dense, "weight", "bias")
    norms = [norm for h in body.h for norm in (h.ln_1, h.ln_2)]
    copy(of_kind(model, "LayerNormalization"), [*norms, body.ln_f], "weight", "bias")
    tokens = np.random.RandomState(0).randint(50257, size=(1, 1024))
    return model(tokens), reference(torch.tensor(tokens)).logits


if __name__ == "__main__":
    errors = []
    for check in (resnet50, gpt):
        with torch.no_grad():
            ours, theirs = (np.asarray(logits) for logits in check())
        difference = np.abs(ours - theirs).max()
        errors.append(difference / theirs.std())
        print(f"{check.__name__}: logits of deviation {theirs.std():.2f} differ by at most {difference:.1e}")
    sys.exit(not all(error < TOLERANCE for error in errors))
