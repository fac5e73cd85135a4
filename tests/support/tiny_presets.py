"""KerasHub presets with random weights, and a few examples for each, so that no test needs the network."""

import csv
import json
import string

import numpy as np

from distamp.data.sources.presets import load_keras_hub

WORDS = {"fruit": ["apple", "pear", "plum", "fig"], "metal": ["iron", "tin", "gold", "zinc"]}
SCALE, OFFSET = [0.02, 0.01, 0.03], [-2.0, -1.0, -3.0]


def texts(count=40):
    """Of different lengths, each with its class."""
    random = np.random.RandomState(0)
    return [(" ".join(random.choice(WORDS[kind], random.randint(1, 6))), kind) for kind in [*WORDS] * (count // 2)]


def write_all(folder):
    import keras

    keras.utils.set_random_seed(0)
    hub = load_keras_hub()
    models, sizes = hub.models, {"num_layers": 1, "num_heads": 2, "hidden_dim": 16, "intermediate_dim": 16}

    body = models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    converter = hub.layers.ResNetImageConverter(image_size=(12, 12), scale=SCALE, offset=OFFSET)
    preprocessor = models.ResNetImageClassifierPreprocessor(image_converter=converter)
    models.ResNetImageClassifier(body, 5, preprocessor, activation="softmax").save_to_preset(str(folder / "resnet"))

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS["fruit"], *WORDS["metal"]]
    models.DistilBertBackbone(len(words), dropout=0, max_sequence_length=32, **sizes).save_to_preset(
        str(folder / "bert")
    )
    tokenizer = models.DistilBertTokenizer(vocabulary=words, lowercase=True)
    models.DistilBertTextClassifierPreprocessor(tokenizer, sequence_length=32).save_to_preset(str(folder / "bert"))

    # The large vocabulary makes the embedding most of the model's size, as in a real one.
    tokens = ["!", "<|endoftext|>", "Ġ", "Ġf", "=", *string.ascii_lowercase]
    tokens += [f"unused{n}" for n in range(4096 - len(tokens))]
    models.GPT2Backbone(len(tokens), dropout=0, max_sequence_length=64, **sizes).save_to_preset(str(folder / "gpt"))
    tokenizer = models.GPT2Tokenizer(vocabulary={token: n for n, token in enumerate(tokens)}, merges=["Ġ f"])
    models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=48).save_to_preset(str(folder / "gpt"))

    with (folder / "texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *texts()])
    lines = [json.dumps({"prompt": f"{text}=", "answer": kind}) + "\n" for text, kind in texts()]
    (folder / "prompts.jsonl").write_text("".join(lines))
    return folder
