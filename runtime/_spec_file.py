"""Reads a spec from YAML, and explains each mistake with its line. No message repeats a value: it may be a password."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from wakeline._spec import Spec
from wakeline.connectors.errors import SetupError

_LARGEST_FILE = 2**20
_MOST_VALUES = 50_000  # aliases can make a small file stand for a huge tree
_DEEPEST = 20
_VARIABLE = re.compile(r"\$\$\{|\$\{(\w+)(?::-([^}]*))?\}")

Place = tuple[str | int, ...]


def read_spec(path: Path) -> Spec:
    reader = _Reader(path)
    try:
        root = yaml.compose(_text_of(path), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        remedy = "Indent with spaces, and put quotes around a value that has : # * [ or { in it."
        raise SetupError(f"{path}, line {line}: this is not valid YAML ({error.problem})", remedy) from None
    except (yaml.YAMLError, RecursionError):
        raise SetupError(f"{path} is not a YAML text", "Save it as plain UTF-8.") from None
    if not isinstance(root, yaml.MappingNode):
        raise SetupError(f"{path} holds no spec", "It needs a `source:` and a `sink:` section, each with a `url:`.")
    return validate(reader.value(root, (), Spec), f"{path}, ", reader.lines)


def validate(tree: object, file: str = "", lines: Mapping[Place, int] | None = None) -> Spec:
    try:
        return Spec.model_validate(tree)
    except ValidationError as error:
        problems = []
        for found in sorted(error.errors(), key=lambda found: found["type"] == "missing"):
            place = tuple(found["loc"])
            line = next((lines[place[:n]] for n in range(len(place), 0, -1) if lines and place[:n] in lines), 1)
            problem = _problem(found["type"], place, found["msg"])
            problems.append(f"{file}line {line}: {problem}" if file else problem)
        raise SetupError("\n".join(problems[:10])) from None


def _text_of(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise SetupError(f"Cannot read the spec {path}: {error.strerror}", "Check the path.") from None
    if len(data) > _LARGEST_FILE:
        raise SetupError(f"{path} is larger than 1 MiB, the limit for a spec", "Use globs in source.tables.")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: this is not UTF-8", "Save the file as UTF-8.") from None
    return re.sub(r"[ \t]+(?=\r|\n|\Z)", "", text.removesuffix("\x1a"))  # YAML trips over a trailing tab


def _problem(kind: str, place: Place, message: str) -> str:
    key = ".".join(map(str, place))
    if kind == "missing":
        return f"{key} is missing."
    if kind in ("model_type", "dict_type"):
        return f"{key} must be a section, with its keys indented below it."
    if kind != "extra_forbidden":
        return f"{key} {message.removeprefix('Value error, ').replace('Input should', 'must').rstrip('.')}."
    section, name = ".".join(map(str, place[:-1])), str(place[-1])
    known = list(_known_keys(Spec, ""))
    if elsewhere := [other for other in known if other.rpartition(".")[2] == name]:
        return f"unknown key {key}. Did you mean {' or '.join(elsewhere)}? Check the indentation."
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == section]
    return f"unknown key {key}. The nearest known key is {difflib.get_close_matches(name, siblings, 1, 0)[0]}."


def _known_keys(model: type[BaseModel], prefix: str) -> list[str]:
    keys = []
    for name in model.model_fields:
        keys.append(prefix + name)
        if section := _section(model, name):
            keys += _known_keys(section, f"{prefix}{name}.")
    return keys


def _section(model: type[BaseModel] | None, name: str) -> type[BaseModel] | None:
    kind = model.model_fields[name].annotation if model and name in model.model_fields else None
    return kind if isinstance(kind, type) and issubclass(kind, BaseModel) else None


class _Reader:
    """Leaves every scalar but null as text, for the spec's own types to read: `no` may well be a table's name."""

    def __init__(self, path: Path) -> None:
        self.lines: dict[Place, int] = {}
        self._path, self._count = path, 0

    def value(self, node: yaml.Node, place: Place, model: type[BaseModel] | None) -> Any:
        self._count += 1
        if self._count > _MOST_VALUES or len(place) > _DEEPEST:
            raise self._error(node, f"a spec may have {_MOST_VALUES} values, nested {_DEEPEST} deep; this has more")
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, (*place, at), None) for at, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place, model)
        return None if node.tag.endswith(":null") else _VARIABLE.sub(lambda m: self._variable(m, node), node.value)

    def _mapping(self, node: yaml.MappingNode, place: Place, model: type[BaseModel] | None) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        found: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be plain text")
            if key.tag.endswith(":merge") and isinstance(value, yaml.MappingNode):
                merged |= self.value(value, place, model)
                continue
            name = key.value.strip().lower().replace("-", "_") if model else key.value
            if name in found:
                raise self._error(key, f"{name} is given twice; keep one")
            self.lines[*place, name] = key.start_mark.line + 1
            found[name] = self.value(value, (*place, name), _section(model, name))
        fields = model.model_fields if model else {}
        return {name: value for name, value in (merged | found).items() if value is not None or name not in fields}

    def _variable(self, match: re.Match[str], node: yaml.Node) -> str:
        name, default = match.groups()
        if name is None:
            return "${"
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            raise self._error(node, f"the variable {name} is not set. Export it, or write ${{{name}:-default}}")
        return os.environ[name]

    def _error(self, node: yaml.Node, problem: str) -> SetupError:
        return SetupError(f"{self._path}, line {node.start_mark.line + 1}: {problem}.")
