"""Reading text, JSON, YAML and XML that other people's tools wrote, within limits and without running any of it."""

import io
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from xml.etree.ElementTree import Element, ParseError

import chardet
import msgspec
import yaml
from defusedxml import DefusedXmlException, ElementTree

from detfit.datasets.problems import Problems
from detfit.errors import UserError, first_line

MAX_JSON_BYTES = 4 * 2**30
MAX_TABLE_BYTES = 2**30  # XML and CSV
MAX_TEXT_BYTES = 64 * 2**20
MAX_YAML_BYTES = 4 * 2**20
MAX_DEPTH = 100

T = TypeVar("T")

# Class names are too short to tell the other legacy encodings from these two.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "gb18030")
_STRING_OR_NON_FINITE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|(NaN|-?Infinity)')
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\]++|\\.)*+"?|((?<![\w:])(?://|/\*|#))')


def encoding_of(raw: bytes) -> str:
    return chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)["encoding"] or "utf-8"


def read_text(path: Path, problems: Problems, limit: int = MAX_TEXT_BYTES, encoding: str = "") -> str:
    try:
        if path.stat().st_size > limit:
            raise UserError(f"{path} is larger than the limit of {limit // 2**20} MiB. Split it into several sources.")
        raw = path.read_bytes()
        if not encoding and not (encoding := encoding_of(raw)).lower().startswith(("ascii", "utf")):
            problems.add("legacy_encoding", f"{path} ({encoding})")
        return raw.decode(encoding)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except (UnicodeError, LookupError):
        raise UserError(f"{path} is not valid {encoding}. Save it as UTF-8.") from None


def read_lines(path: Path, problems: Problems) -> list[str]:
    """The lines that are not blank, stripped."""
    return [line.strip() for line in read_text(path, problems).splitlines() if line.strip()]


def read_head(path: Path) -> str:
    """The start of a file, to recognise its format by."""
    with suppress(OSError), path.open("rb") as file:
        return (raw := file.read(2**16)).decode(encoding_of(raw), errors="ignore")
    return ""


def read_json(path: Path, shape: type[T], problems: Problems) -> T:
    """Parse into `shape`, taking numbers written as strings too."""
    text = read_text(path, problems, MAX_JSON_BYTES)
    if "NaN" in text or "Infinity" in text:  # Python writes these bare, and msgspec reads them only as strings
        text = _STRING_OR_NON_FINITE.sub(lambda found: f'"{found[1]}"' if found[1] else found[0], text)
    try:
        return msgspec.json.decode(text, type=shape, strict=False)
    except msgspec.ValidationError as error:
        raise _wrong_form(path, error) from None
    except (msgspec.DecodeError, ValueError) as error:
        if comment := next((found for found in _STRING_OR_COMMENT.finditer(text) if found[1]), None):
            line = text.count("\n", 0, comment.start()) + 1
            raise UserError(f"{path} is not valid JSON: line {line} has a comment. Remove it.") from None
        raise UserError(f"{path} is not valid JSON: {first_line(error)}. Mend it or export it again.") from None
    except RecursionError:
        raise _too_deep(path) from None


def convert(value: object, shape: type[T], path: Path) -> T:
    """The same for a part of the file, whose shape depends on the rest."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        raise _wrong_form(path, error) from None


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
    declared = re.match(r"""\s*<\?xml[^>]*encoding=["'](?!utf)([\w-]+)""", read_head(path), re.IGNORECASE)
    text = re.sub(r"^\s*<\?xml[^>]*>", "", read_text(path, problems, MAX_TABLE_BYTES, declared[1] if declared else ""))
    try:
        depth = 0
        events = ElementTree.iterparse(io.StringIO(text), events=("start", "end"))
        for event, element in events:
            depth += 1 if event == "start" else -1
            element.tag = element.tag.rpartition("}")[2].lower()
            if depth > MAX_DEPTH:
                raise _too_deep(path)
        return events.root
    except DefusedXmlException:
        raise UserError(f"{path} declares XML entities, which are not expanded. Remove its DOCTYPE.") from None
    except (ParseError, ValueError) as error:
        raise UserError(f"{path} is not valid XML: {error}. Mend it or export it again.") from None


def number_in(text: str | None, where: str) -> float | None:
    """With a decimal point or comma. None if there is no text."""
    text = (text or "").strip()
    could_be_thousands = re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text)
    try:
        return float(text if could_be_thousands else text.replace(",", ".")) if text else None
    except ValueError:
        raise UserError(f"{where} is {text[:40]!r}. Write a plain number, such as 120.5.") from None


def _wrong_form(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} has a record of the wrong form: {error}. Correct or remove that record.")


def _too_deep(path: Path) -> UserError:
    return UserError(f"{path} is nested more than {MAX_DEPTH} levels deep, as no annotation file is. Export it again.")
