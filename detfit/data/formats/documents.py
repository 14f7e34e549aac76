"""Reading text, JSON, YAML and XML that other people's tools wrote, within limits and without running any of it."""

import codecs
import io
import json
import re
from pathlib import Path
from typing import Any, TypeVar
from xml.etree.ElementTree import Element, ParseError

import msgspec
import yaml
from defusedxml import DefusedXmlException, ElementTree

from detfit.data.problems import Problems
from detfit.errors import UserError, first_line

MAX_JSON_BYTES = 4 * 2**30
MAX_TEXT_BYTES = 64 * 2**20
MAX_YAML_BYTES = 4 * 2**20
MAX_DEPTH = 100

T = TypeVar("T")


def read_text(path: Path, problems: Problems, limit: int = MAX_TEXT_BYTES) -> str:
    return _decode(_read_bytes(path, limit), path, problems)


def _decode(raw: bytes, path: Path, problems: Problems) -> str:
    encoding = _encoding(raw)
    try:
        return raw.decode(encoding)
    except (UnicodeError, LookupError):
        if encoding != "utf-8-sig":
            raise UserError(f"{path} is not valid {encoding}. Save it as UTF-8.") from None
    problems.add("legacy_encoding", str(path))
    return raw.decode("cp1252", errors="replace")


def read_lines(path: Path, problems: Problems) -> list[str]:
    """The lines that are not blank, stripped."""
    return [line.strip() for line in read_text(path, problems).splitlines() if line.strip()]


def read_head(path: Path) -> str:
    """The start of a file, to recognise its format by."""
    try:
        with path.open("rb") as file:
            raw = file.read(2**16)
        return raw.decode(_encoding(raw), errors="ignore")
    except (OSError, LookupError, UnicodeError):
        return ""


def read_json(path: Path, shape: type[T], problems: Problems) -> T:
    """Parse into `shape`, taking numbers written as strings too."""
    raw = _read_bytes(path, MAX_JSON_BYTES)
    is_plain = raw.isascii() and _encoding(raw) == "utf-8-sig"  # and can be parsed without a copy
    text = raw if is_plain else _decode(raw, path, problems)
    try:
        try:
            return msgspec.json.decode(text, type=shape, strict=False)
        except (msgspec.DecodeError, UnicodeError):
            # The slow parser takes the NaN that Python writes, and gives a syntax error's line.
            return msgspec.convert(json.loads(text), shape, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} has a record of the wrong form: {error}. Correct or remove that record.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {first_line(error)}. Mend it or export it again.") from None
    except RecursionError:
        raise _too_deep(path) from None


def read_yaml(path: Path, problems: Problems) -> Any:
    """Every scalar stays a string, so that classes called `no` or `007` keep their names, and no object is built."""
    text = read_text(path, problems, MAX_YAML_BYTES)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise _too_deep(path)
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())[:300]}. Mend that line.") from None


def read_xml(path: Path, problems: Problems) -> Element:
    text = re.sub(r"^\s*<\?xml[^>]*>", "", read_text(path, problems))
    try:
        depth = 0
        events = ElementTree.iterparse(io.StringIO(text), events=("start", "end"))
        for event, element in events:
            depth += 1 if event == "start" else -1
            element.tag = element.tag.rpartition("}")[2]
            if depth > MAX_DEPTH:
                raise _too_deep(path)
        return events.root
    except DefusedXmlException:
        raise UserError(f"{path} declares XML entities, which are not expanded. Remove its DOCTYPE.") from None
    except (ParseError, ValueError) as error:
        raise UserError(f"{path} is not valid XML: {error}. Mend it or export it again.") from None


def _too_deep(path: Path) -> UserError:
    return UserError(f"{path} is nested more than {MAX_DEPTH} levels deep, as no annotation file is. Export it again.")


def _read_bytes(path: Path, limit: int) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise UserError(f"{path} is larger than the limit of {limit // 2**20} MiB. Split it into several sources.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def _encoding(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in raw[:2]:
        return "utf-16-be" if raw[0] == 0 else "utf-16-le"
    declared = re.match(rb"""\s*<\?xml[^>]*encoding=["']([\w-]+)""", raw[:200])
    return declared[1].decode() if declared and not declared[1].lower().startswith(b"utf") else "utf-8-sig"
