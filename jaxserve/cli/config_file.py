"""Read a --config file. Each value is the text that would follow its flag on the command line."""

import json
from collections.abc import Iterator
from pathlib import Path

import yaml

from jaxserve.errors import StartError

_NULL = "tag:yaml.org,2002:null"


def read_config(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each key of the file with its values. A blank key has none.

    A value of `models` is one entry's own keys and values, in JSON.

    An error says where the fault is and quotes nothing, since the file may hold keys.
    """
    try:
        loader = yaml.SafeLoader(path.read_bytes())
        if (root := loader.get_single_node()) is None:
            return
        if not isinstance(root, yaml.MappingNode):
            raise StartError(f"--config {path} must be YAML that maps flags to their values")
        yield from _pairs(loader, root)
    except OSError as error:
        raise StartError(f"cannot read --config {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise StartError(
            f"cannot read --config {path}: it is not valid YAML{where}; "
            "quote a value that starts with a sign such as * or @"
        ) from None


def _pairs(loader: yaml.SafeLoader, node: yaml.MappingNode) -> Iterator[tuple[str, list[str]]]:
    loader.flatten_mapping(node)
    for key, value in node.value:
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        read = _entry if key.value == "models" else _text
        yield str(key.value), [read(loader, item) for item in items if item.tag != _NULL]


def _entry(loader: yaml.SafeLoader, node: yaml.Node) -> str:
    if isinstance(node, yaml.MappingNode):
        return json.dumps([*_pairs(loader, node)])
    return json.dumps([("model", [_text(loader, node)])])


def _text(loader: yaml.SafeLoader, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        return json.dumps(loader.construct_object(node, deep=True), default=str)
    if node.tag.startswith("!"):  # it would be a part of the value on a command line
        raise yaml.MarkedYAMLError(problem_mark=node.start_mark)
    return node.value
