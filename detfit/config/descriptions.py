"""The keys of a shipped YAML file with their defaults and comments, for `--help` and the reference."""

import re
from importlib import resources
from typing import NamedTuple

_LINE = re.compile(r"(?P<indent> *)(?P<name>\w+): *(?P<default>.*?)(?: +# (?P<meaning>.*))?")


class Description(NamedTuple):
    default: str
    meaning: str


def describe_keys(file: str) -> dict[str, Description]:
    """By dotted key. `file` is relative to configs/, and need not exist."""
    path, section, found = resources.files("detfit.configs").joinpath(file), "", {}
    for line in path.read_text("utf-8").splitlines() if path.is_file() else ():
        if not (parts := _LINE.fullmatch(line)):
            continue
        if not parts["indent"]:
            section = "" if parts["default"] else f"{parts['name']}."
        if parts["default"]:
            found[section + parts["name"]] = Description(parts["default"], parts["meaning"] or "")
    return found
