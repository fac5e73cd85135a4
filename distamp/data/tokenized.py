"""Turns a source of raw strings into one of a preset's tokens, on the host and as the examples are read."""

import dataclasses
import functools
import inspect
from typing import Any

import numpy as np

from distamp.config.schema import Preset
from distamp.data.source import SAMPLE_SIZE, Array, ArraySource, DataSet, Spec, read_checked
from distamp.data.sources.presets import from_preset
from distamp.errors import DistampError
from distamp.structure import map_leaves


def is_text(specs: Any) -> bool:
    """Whether each example has one string, and nothing else."""
    return isinstance(specs, Spec) and not specs.shape and specs.dtype.kind in "OSU"


def tokenized(data: DataSet, preset: Preset | None) -> DataSet:
    """Where the targets are strings too, they are the answers that a language model learns to give."""
    if preset is None or not is_text(data.input_specs):
        return data
    if not hasattr(data.train, "read") or not hasattr(data.test, "read"):
        raise DistampError("data.name: a preset tokenizes text from read(indices), not from a tf.data pipeline")
    tokenizer = Tokenizer(preset, has_answers=is_text(data.specs[1]))
    if tokenizer.has_answers and data.num_outputs:
        raise DistampError("data.name: the targets are strings; give class numbers, or for answers num_outputs=0")
    return dataclasses.replace(data, train=Tokenized(data.train, tokenizer), test=Tokenized(data.test, tokenizer))


@dataclasses.dataclass(eq=False)
class Tokenizer:
    config: Preset
    has_answers: bool

    @functools.cached_property
    def _preprocessor(self) -> Any:
        """Loaded at first use, since data is read before the job is joined and TensorFlow is set up."""
        kind = "CausalLMPreprocessor" if self.has_answers else "TextClassifierPreprocessor"
        preprocessor = from_preset(kind, self.config.preset)
        preprocessor.sequence_length = self.config.length or preprocessor.sequence_length
        return preprocessor

    def for_classifier(self, texts: Array) -> dict[str, list[Array]]:
        """Without padding, which the pipeline adds as each batch needs it."""
        padded = {name: np.asarray(x, np.int32) for name, x in self._preprocessor(as_strings(texts)).items()}
        lengths = [np.flatnonzero(mask)[-1] + 1 for mask in padded["padding_mask"]]
        return {name: [row[:n] for row, n in zip(rows, lengths, strict=True)] for name, rows in padded.items()}

    def for_language_model(self, prompts: Array, answers: Array) -> tuple[Any, list[Array], list[Array]]:
        """Only the answer and the end token have weight. What is too long loses the prompt's start first."""
        tokenizer, length = self._preprocessor.tokenizer, self._preprocessor.sequence_length
        start = [tokenizer.start_token_id] if self._preprocessor.add_start_token else []
        rows, weights = [], []
        # Apart, so that no token spans both, and a prompt has the same tokens when it comes alone.
        for prompt, answer in zip(tokenizer(as_strings(prompts)), tokenizer(as_strings(answers)), strict=True):
            answer = [*answer, tokenizer.end_token_id]
            room = max(length + 1 - len(answer), length // 2) - len(start)
            context = [*start, *prompt[-room:]]
            rows.append(np.array([*context, *answer][: length + 1], np.int32))
            weights.append((np.arange(1, len(rows[-1])) >= len(context)).astype(np.float32))
        inputs = {"token_ids": [row[:-1] for row in rows], "padding_mask": [np.ones_like(row[1:]) for row in rows]}
        return inputs, [row[1:] for row in rows], weights


@dataclasses.dataclass(eq=False)
class Tokenized:
    texts: Any  # the source of the strings
    tokenizer: Tokenizer

    def __len__(self) -> int:
        return len(self.texts)

    def read(self, indices: Array, seeds: Array | None = None) -> tuple[Any, ...]:
        is_seeded = seeds is not None and "seeds" in inspect.signature(self.texts.read).parameters
        options: dict[str, Any] = {"seeds": seeds} if is_seeded else {}
        texts, targets, *weights = read_checked(self.texts, indices, **options)
        if not self.tokenizer.has_answers:
            return self.tokenizer.for_classifier(texts), targets, *weights
        inputs, targets, by_token = self.tokenizer.for_language_model(texts, targets)
        return inputs, targets, [a * b for a, b in zip(by_token, weights[0], strict=True)] if weights else by_token

    @functools.cached_property
    def specs(self) -> tuple[Any, ...]:
        """Tokens always vary in number, even if a sample's do not."""

        def spec_of(rows: Any) -> Spec:
            return Spec((None,) if isinstance(rows, list) else rows.shape[1:], rows[0].dtype)

        return tuple(map_leaves(spec_of, self.read(np.arange(1))))

    @property
    def sample(self) -> tuple[Any, ...]:
        """For the fingerprint, which so changes with the text and with the tokenizer."""
        some = self.read(np.linspace(0, len(self) - 1, SAMPLE_SIZE).astype(np.int64))
        return (*some, *self.texts.arrays) if isinstance(self.texts, ArraySource) else some


def as_strings(texts: Array) -> list[str]:
    return [text.decode() if isinstance(text, bytes) else str(text) for text in texts]
