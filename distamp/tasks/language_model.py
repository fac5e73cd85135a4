"""The next token at each position."""

import numpy as np

from distamp.tasks.classification import Classification


class LanguageModel(Classification):
    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        with np.errstate(over="ignore"):
            return {"perplexity": float(np.exp(means["loss"]))}
