"""The exceptions that are shown without a traceback."""

import difflib
from collections.abc import Iterable


class DistampError(ValueError):
    """A fault that the user can fix. Its message names the cause and the fix."""

    ag_pass_through = True  # or AutoGraph would wrap it in an error of its own


class Stopped(BaseException):
    """Leaves the user's training function, so that what follows its loop never sees a half-trained model."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest choice, or else all of them."""
    choices = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(choices)}"
