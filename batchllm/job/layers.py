"""A spec's raw values: its file on top of those that it extends, and `--set` on top of that."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from batchllm.errors import SpecError
from batchllm.job.values import folder_of
from batchllm.job.yaml_source import Place, Text, parse, read_text

_MERGED = ("resources", "slurm", "penalties", "options")
_SHORT_FORMS = {"models": "source", "inputs": "path", "model": "source"}
_LISTS = ("models", "inputs", "steps")


def read_layers(
    job: Path | Mapping[str, Any], settings: Iterable[str], problems: list[str]
) -> dict[str, Any]:
    if isinstance(job, Path):
        raw, folder = _read_file(job, (), problems), job.absolute().parent
    else:
        raw, folder = _extended(dict(job), (), problems), Path.cwd()
    for setting in settings:
        key, equals, value = setting.partition("=")
        place = Place(f"--set {key}", folder)
        if not equals:
            problems.append(f"{place.label}: expected KEY=VALUE, as in resources.slots=8.")
            continue
        if key == "extends":
            problems.append(f"{place.label}: this key works only in a file.")
        structured = value.startswith(("[", "{", '"', "'")) and not value.startswith(("{{", "{%"))
        parsed = parse(value, place.label, folder, problems) if structured else Text(value, place)
        raw = _with(raw, [Text(part, place) for part in key.strip().split(".")], parsed, "")
    return raw


def _read_file(path: Path, seen: tuple[Path, ...], problems: list[str]) -> dict[str, Any]:
    if path.resolve() in seen:
        raise SpecError(f"{path} extends itself, through {seen[-1]}.")
    text = read_text(path)
    if path.name.endswith(".frozen.json"):
        return dict(json.loads(text))
    raw = parse(text, str(path), path.absolute().parent, problems)
    if not isinstance(raw, dict):
        raise SpecError(f"{path}:1: a job is a list of `key: value` lines, such as `output: out`.")
    return _extended(raw, (*seen, path.resolve()), problems)


def _extended(raw: dict[str, Any], seen: tuple[Path, ...], problems: list[str]) -> dict[str, Any]:
    parents = raw.pop("extends", None) or []
    merged: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        path = Path(os.path.normpath(folder_of(parent) / os.path.expanduser(str(parent))))
        if not path.is_file():
            where = parent.place.label if isinstance(parent, Text) else "job"
            raise SpecError(f"{where}: extends: there is no file {path}.")
        merged = _merge(merged, _read_file(path, seen, problems))
    return _merge(merged, raw)


def _merge(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    # Keys carry their line, so an overridden key must go along with its value.
    merged = {key: value for key, value in under.items() if key not in over}
    for key, value in over.items():
        nested = key in _MERGED and isinstance(value, dict) and isinstance(under.get(key), dict)
        merged[key] = _merge(under[key], value) if nested else value
    return merged


def _with(node: Any, keys: list[Text], value: Any, parent: str) -> Any:
    if not keys:
        return value
    key, *rest = keys
    if parent in _LISTS and not isinstance(node, list):
        node = [] if node is None else [node]
    if isinstance(node, list):
        if not key.isdecimal() or int(key) > len(node):
            raise SpecError(
                f"{key.place.label}: {parent} is a list. Name an item, from {parent}.0."
            )
        items = [*node, None][: max(len(node), int(key) + 1)]
        items[int(key)] = _with(_long_form(items[int(key)], parent, rest), rest, value, "")
        return items
    node = _long_form(node, parent, keys)
    mapping = node if isinstance(node, dict) else {}
    updated = _with(mapping.get(key), rest, value, key)
    if rest:
        return {**mapping, key: updated}
    return {**{other: item for other, item in mapping.items() if other != key}, key: updated}


def _long_form(node: Any, parent: str, keys: list[Text]) -> Any:
    short = keys and isinstance(node, str) and parent in _SHORT_FORMS
    return {_SHORT_FORMS[parent]: node} if short else node
