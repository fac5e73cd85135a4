"""Heavy libraries that only one command needs."""

import importlib.util

from distamp.errors import DistampError


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise DistampError(
            f"this needs {' and '.join(missing)}; run `pip install {' '.join(missing)}`, "
            f"or in a clone `pip install '.[{extra}]'`"
        )
