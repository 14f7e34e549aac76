"""The files that name the classes of masks: lists, tables of values or colours, and JSON or YAML maps."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from detfit.datasets.formats import tables
from detfit.datasets.formats.documents import read_json, read_text, read_yaml
from detfit.datasets.formats.names import is_image
from detfit.datasets.formats.raw import class_name
from detfit.datasets.formats.tree import Tree
from detfit.datasets.problems import Problems
from detfit.errors import UserError

_FILE_NAME = re.compile(
    r"(?:^|[/ _-])(?:class(?:es)?|labels?|categories|colou?rs?|palette|legend|codes|names|id2label|objectinfo)"
    r"(?:[ _-]?(?:names?|map|mapping|dict|colou?rs?|list|ids?|index|values|info|rgb|seg|\d++))*\.\w+$"
    r"|\.names$|(?:^|/)(?:data|dataset|dataset_meta)\.(?:json|ya?ml)$"
)
_DOCUMENTS = (".json", ".yaml", ".yml")
_MOST_BYTES = 2**20
_MOST_FILES = 64

# The titles of each column, in lower case and without punctuation. Where several occur, the first counts.
_TITLES = {
    "name": "name classname labelname categoryname names title class classes label labels category description",
    "value": "pixelvalue maskvalue value pixel grey gray id idx index classid labelid classindex code class label",
    "colour": "colour color rgb hex colorrgb colourrgb rgbvalues hexcolor hexcode colorcode",
    "r": "r red",
    "g": "g green",
    "b": "b blue",
}
_SECTIONS = ("names", "classes", "labels", "id2label", "label_map", "categories")
_GAP = r"""[\s,;:|="'()\[\]]"""
_NUMBER = rf"(?<![^\s,;:|=\"'(\[])(?:-?\d{{1,5}}(?:\.0*)?|#[0-9a-fA-F]{{6}})(?={_GAP}|$)"
_ROW = re.compile(rf"((?:{_GAP}*+{_NUMBER})*+){_GAP}*+(.*?)((?:{_GAP}++{_NUMBER})*+){_GAP}*+")
_CVAT_ROW = re.compile(rf"([^:]+:(?:{_GAP}*{_NUMBER}){{3}})\s*:.*")  # parts and actions follow
_COMMENT = re.compile(r"\W*#(?![0-9a-fA-F]{6}\b)|sep=.$")
_LIST_TITLE = re.compile(r"(?i)\W*(names?|class(es)?|labels?|category|(class|label).?names?)\W*|.*:|__ignore__")
_MOST_TITLE_ROWS = 3
_LONGEST_ROW = 1000


class Entry(NamedTuple):
    name: str
    value: int | None = None
    colour: int | None = None  # 0xRRGGBB

    @property
    def has_key(self) -> bool:
        """Without one, its place in the list is its value."""
        return self.value is not None or self.colour is not None


class Legend(NamedTuple):
    file: str
    entries: Sequence[Entry]
    void: frozenset[str] = frozenset()  # the names that its dataset leaves unscored, besides those such as `void`
    is_complete: bool = True


def legend_files(tree: Tree) -> list[str]:
    """The nearest to the root first, and tables before YAML and JSON."""
    files = tree.with_suffix(".txt", ".names", *_DOCUMENTS, *tables.SUFFIXES)
    files = [file for file in files if _FILE_NAME.search(file.lower())]
    files.sort(key=lambda file: (file.lower().endswith(_DOCUMENTS), file.count("/")))
    return [file for file in files[:_MOST_FILES] if (tree.root / file).is_file()]


def read_legends(files: Sequence[str], root: Path, problems: Problems) -> list[Legend]:
    """Files of one name, such as one in each split's folder, make one legend."""
    by_name: dict[str, Legend] = {}
    for file in files:
        if not (entries := _entries(root / file, problems)):
            continue
        first = by_name.setdefault(name := file.rpartition("/")[2].lower(), Legend(file, entries))
        known, own = _by_key(first.entries), _by_key(entries)
        if any(known.get(key, entry).name != entry.name for key, entry in own.items()):
            problems.add("other_class_list", f"{file}, unlike {first.file}")
        elif own.keys() - known.keys():
            by_name[name] = first._replace(entries=list((known | own).values()))
    return list(by_name.values())


def colour_in(text: str) -> int | None:
    """Of `#ff8000`, `255,128,0` or `(255 128 0)`."""
    if found := re.fullmatch(r"\W*(?:0x)?([0-9a-f]{6})\W*", text.lower()):
        return int(found[1], 16)
    numbers = [int(number) for number in re.findall(r"(\d+)(?:\.0*)?", text)]
    if len(numbers) in (3, 4) and max(numbers) <= 255:
        return numbers[0] << 16 | numbers[1] << 8 | numbers[2]
    return None


def _by_key(entries: Sequence[Entry]) -> dict[object, Entry]:
    return {(entry.value, entry.colour) if entry.has_key else place: entry for place, entry in enumerate(entries)}


def _entries(path: Path, problems: Problems) -> list[Entry]:
    """Nothing if the file is something else, such as a table with a row for each image."""
    if path.stat().st_size > _MOST_BYTES:
        return []
    if path.suffix.lower() in _DOCUMENTS:
        content = read_json(path, object, problems) if path.suffix.lower() == ".json" else read_yaml(path, problems)
        entries = _from_document(content, path)
    else:
        text = read_text(path, problems)
        lines = [line.strip()[:_LONGEST_ROW] for line in text.splitlines() if re.search(r"\w", line)]
        if any(is_image(cell) for line in lines[:5] for cell in re.split(r"[\s,;\"]", line)):
            return []
        if path.name.lower().startswith("objectinfo"):
            entries = _of_ade20k(lines)
        else:
            entries = _from_table(text, path) or _from_lines([line for line in lines if not _COMMENT.match(line)])
    return [entry._replace(name=" ".join(class_name(entry.name).split())) for entry in entries]


def _of_ade20k(lines: Sequence[str]) -> list[Entry]:
    """A row has the value, some statistics and several synonyms."""
    rows = filter(None, (re.match(r'"?(\d+)[\d.,;"\s]+([^,;"\t]+)', line) for line in lines))
    return [Entry("unlabelled", 0), *(Entry(row[2], int(row[1])) for row in rows)]


def _from_table(text: str, path: Path) -> list[Entry]:
    for header in tables.possible_headers(text):
        if not _COMMENT.match(header.titles[0]) and _is_header(header.titles):
            rows = [(f"{path}, line {line}", cells) for line, cells in tables.rows(text, header, path)]
            return _from_records(header.titles, rows)
    return []


def _is_header(titles: Sequence[str]) -> bool:
    return len({place for column in _TITLES for place in _places(titles, column)}) > 1


def _places(titles: Sequence[str], column: str) -> list[int]:
    plain = [re.sub("[^a-z]", "", title.lower()) for title in titles]
    return [plain.index(title) for title in _TITLES[column].split() if title in plain]


def _from_records(titles: Sequence[str], rows: Sequence[tuple[str, Sequence[str]]]) -> list[Entry]:
    """A column called `class` or `label` has the values if it has numbers, and else the names."""

    def has_numbers(place: int) -> bool:
        return 2 * sum(_whole_number(cells[place]) is not None for _, cells in rows) > len(rows)

    found = {column: _places(titles, column) for column in _TITLES}
    found["name"].sort(key=has_numbers)
    found["value"] = [place for place in found["value"] if has_numbers(place) and place not in found["name"][:1]]
    entries = []
    for where, cells in rows:
        row = {column: cells[places[0]] if places else "" for column, places in found.items()}
        colour = colour_in(row["colour"] or " ".join(row[channel] for channel in "rgb"))
        if row["name"]:
            entries.append((where, Entry(row["name"], _whole_number(row["value"]), colour)))
    keyed = [entry for _, entry in entries if entry.has_key]
    # A row of units may follow the header, and one of totals the rest.
    for where, entry in entries[1:-1] if keyed else ():
        if not entry.has_key:
            raise UserError(f"{where}: the class {entry.name!r} has no value or colour. Complete or remove that row.")
    return keyed or [entry for _, entry in entries]


def _whole_number(text: str) -> int | None:
    found = re.fullmatch(r"(-?\d{1,9})([.,]0*)?", text)
    return int(found[1]) if found else None


def _from_lines(lines: Sequence[str]) -> list[Entry]:
    """Without a header: each line is a name, with a value, a colour or both before or after it."""
    if lines and _LIST_TITLE.fullmatch(lines[0]) and not _CVAT_ROW.fullmatch(lines[0]):  # LabelMe's __ignore__ is -1
        lines = lines[1:]
    entries = [_entry(cvat[1] if (cvat := _CVAT_ROW.fullmatch(line)) else line) for line in lines]
    keyed = [entry for entry in entries if entry.has_key]
    titles = len(entries) - len(keyed)
    # In `grade 1` and `grade 2` the number is part of the name.
    are_numbered_names = all(re.search(r"[^\W\d] \d+$", line) for line in lines[titles:]) and (
        titles or len({entry.name for entry in keyed}) < len(keyed)
    )
    has_title_rows = titles <= min(_MOST_TITLE_ROWS, len(keyed) - 1) and entries[titles:] == keyed
    if has_title_rows and not (are_numbered_names and keyed[0].colour is None):
        return keyed
    names = [line.strip(" \t,;\"'") for line in lines]
    if len(names) == 1:
        names = re.split(r"""["']?\s*[,;\t]\s*["']?""", names[0])
    return [Entry(name) for name in names]


def _entry(line: str) -> Entry:
    row = _ROW.fullmatch(line)
    assert row  # every part of the pattern may be empty
    name, numbers = row[2].strip(" -"), []
    if name.count("(") > name.count(")"):
        name += ")"
    colour = None
    for token in re.findall(_NUMBER, f"{row[1]} {row[3]}"):
        if token.startswith("#"):
            colour = colour_in(token)
        else:
            numbers.append(int(float(token)))
    if len(numbers) >= 3:
        colour, numbers = colour_in(str(numbers[-3:])), numbers[:-3]
    if numbers[1:] and colour is None:  # as in `1 grade 2`
        name = f"{name} {numbers[1]}"
    return Entry(name, numbers[0] if numbers else None, colour) if name else Entry(line)


def _from_document(content: Any, path: Path) -> list[Entry]:
    if isinstance(content, dict) and "annotations" not in content:
        if section := next((content[key] for key in _SECTIONS if content.get(key)), None):
            content = section
        elif path.stem.lower().startswith("data"):
            return []
    if isinstance(content, list) and all(isinstance(item, dict) for item in content):
        titles = list(dict.fromkeys(key for item in content for key in item))
        return _from_records(titles, [(str(path), [str(item.get(key, "")) for key in titles]) for item in content])
    if isinstance(content, list):
        return [Entry(str(name)) for name in content]
    entries = list(_from_map(content)) if isinstance(content, dict) else []
    return entries if all(entry.has_key and not is_image(entry.name) for entry in entries) else []


def _from_map(content: Mapping[str, Any]) -> Iterator[Entry]:
    """From values to names, or from names to values or colours."""
    for key, item in content.items():
        if _whole_number(key) is not None and isinstance(item, str):
            yield Entry(item, _whole_number(key))
        elif _whole_number(str(item)) is not None:
            yield Entry(key, _whole_number(str(item)))
        else:
            yield Entry(key, colour=None if isinstance(item, dict) else colour_in(str(item)))
