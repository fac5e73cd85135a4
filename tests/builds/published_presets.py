"""What test_published_presets.py runs on each rank."""

import json

import numpy as np
import pytest

import first_update
import tiny_presets
from distamp.config import load_config
from distamp.structure import map_leaves
from first_update import ONE_STEP, Record
from launching import ROOT
from pictures import picture

TEXTS, LABELS = map(list, zip(*tiny_presets.texts(8), strict=True))


@pytest.mark.parametrize("name", ["images", "text", "lora"])
def test_the_first_update(cluster, train, npz, tmp_path, name):
    model = load_config(ROOT / f"configs/finetune_{name}.yaml").model
    images, classes = np.stack([picture(n, 224, 224) for n in range(8)]), np.arange(8) % 2
    prompts, answers = [f"{text}:" for text in TEXTS], [f" {label}" for label in LABELS]
    rows = zip(TEXTS, LABELS, prompts, answers, strict=True)
    table = tmp_path / "rows.jsonl"
    table.write_text(
        "\n".join(json.dumps(dict(zip(("text", "label", "prompt", "answer"), r, strict=True))) for r in rows)
    )
    path = cluster.gather(str(table))[0]
    data = {"name": "prompts" if name == "lora" else "labelled_text", "path": path, "test_path": path}
    if name == "images":
        data = npz((images, classes), (images, classes))
    train(data=data, model=model.model_dump(), batch={"per_rank": 4, "reference": 8}, **ONE_STEP)
    error = noise = None
    if cluster.rank == 0:
        if name == "lora":
            plain = first_update.plain_language_model(model.preset, model.lora_rank)
            batch = first_update.answers_batch(plain, prompts, answers)
        elif name == "text":
            plain, batch = first_update.plain_classifier("TextClassifier", model.preset, 2), (TEXTS, classes)
            plain.preprocessor.sequence_length = 24
        else:
            plain = first_update.plain_classifier("ImageClassifier", model.preset, 2)
            batch = np.float32(images), classes
        error = first_update.error_of_update(plain, Record.before, Record.after, *batch)
        # Rounding tips some of ResNet's ReLUs, so that Keras differs from itself when the batch is in another order.
        backwards = [map_leaves(lambda x: x[::-1], part) for part in batch]
        noise = first_update.error_of_update(plain, Record.before, plain.get_weights(), *backwards)
        print(f"\n{model.preset} is off by {error:.1e} of its update, and Keras from itself by {noise:.1e}")
    error, noise = cluster.gather([error, noise])[0]
    assert error < max(1e-3, 2 * noise) < 0.1
