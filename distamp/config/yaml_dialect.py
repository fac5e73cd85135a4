"""YAML as people expect it: 1e-3 is a number, 010 and 1:30 are not, and a key may not come twice."""

import re
from typing import Any

import yaml

from distamp.errors import DistampError

MAX_BYTES = 100_000
MAX_DEPTH = 20
MAX_VALUES = 10_000  # counted with aliases written out, since a few lines of them can stand for billions

_TAG = "tag:yaml.org,2002:"
_NUMBERS = {
    "int": r"[-+]?(0|[1-9]\d{0,30}(_\d{3}){0,10})",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
}


class _Resolver(yaml.resolver.Resolver):
    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag[len(_TAG) :] in ("bool", "null", "merge")]
        for first, resolvers in yaml.resolver.Resolver.yaml_implicit_resolvers.items()
    }


for _kind, _pattern in _NUMBERS.items():
    _Resolver.add_implicit_resolver(_TAG + _kind, re.compile(f"({_pattern})$", re.ASCII), list("-+.0123456789"))


class _Dumper(_Resolver, yaml.SafeDumper):
    pass


class _Loader(_Resolver, yaml.SafeLoader):
    def __init__(self, stream: bytes | str) -> None:
        yaml.SafeLoader.__init__(self, stream)
        self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _error(f"nested more than {MAX_DEPTH} deep", self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


def _error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _check_tree(root: yaml.Node) -> None:
    pending: list[tuple[yaml.Node, tuple[str, ...]]] = [(root, ())]
    for count, (node, path) in enumerate(pending):
        if len(path) > MAX_DEPTH or max(count, len(pending)) > MAX_VALUES:
            raise _error(f"more than {MAX_VALUES} values, or nested more than {MAX_DEPTH} deep", node.start_mark)
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, (*path, str(index))) for index, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for key, value in node.value:
                name = ".".join((*path, str(key.value)))
                if name in lines:
                    raise _error(f"{name} is repeated from line {lines[name]}; keep one", key.start_mark)
                if len(path) < 2 and key.tag not in (_TAG + "str", _TAG + "merge"):
                    key.tag = _TAG + "str"  # so that a key such as 1 or `on` is reported as it was written
                lines[name] = key.start_mark.line + 1
                pending.append((value, (*path, str(key.value))))


def parse(text: bytes | str, origin: str) -> Any:
    if len(text) > MAX_BYTES:
        raise DistampError(f"{origin}: a config may hold at most {MAX_BYTES:,} bytes")
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_tree(root)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise DistampError(f"{origin}{line}: {' '.join(filter(None, [error.context, error.problem]))}") from None
    except yaml.reader.ReaderError as error:
        raise DistampError(f"{origin}: {error.reason} at byte {error.position}; save it as UTF-8 text") from None
    except ValueError as error:  # from an explicit tag, such as `!!int x`
        raise DistampError(f"{origin}: {error}") from None


def parse_argument(text: str, origin: str) -> Any:
    """A value from the command line. Text such as `runs/a #1: b` stays text."""
    is_plain_text = _Resolver().resolve(yaml.ScalarNode, text, (True, False)) in (_TAG + "str", _TAG + "merge")
    return text if is_plain_text and not text.startswith(("[", "{", '"', "'")) else parse(text, origin)


def dump(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
