"""Heavy libraries that only one feature needs."""

import importlib.util
import shlex
from importlib import metadata

from packaging.requirements import Requirement

from distamp.errors import DistampError


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        # The extra may need more than these modules, and certain versions of them.
        needs = map(Requirement, metadata.requires("distamp") or [])
        packages = [f"{n.name}{n.specifier}" for n in needs if n.marker and n.marker.evaluate({"extra": extra})]
        raise DistampError(
            f"this needs {' and '.join(missing)}; run `pip install {shlex.join(packages)}`, "
            f"or in a clone `pip install '.[{extra}]'`"
        )
