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
_SEPARATOR = re.compile(r"[,;:|=\t]|[(\[](?=\s*[\d#])|(?<=\d)\s*[)\]]")
_COMMENT = re.compile(r"\W*#(?![0-9a-fA-F]{6}\b)|sep=.$")
_LIST_TITLE = re.compile(r"(?i)\W*(names?|class(es)?|labels?|category|(class|label).?names?)\W*|.*:|__ignore__")
_MOST_TITLE_ROWS = 3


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
    return _colour([int(number) for number in re.findall(r"(\d{1,9})(?:\.0*)?", text)])


def _colour(levels: Sequence[int | None]) -> int | None:
    """A fourth level is the opacity."""
    known = [level for level in levels if level is not None and 0 <= level <= 255]
    return int.from_bytes(bytes(known[:3])) if len(known) == len(levels) and len(known) in (3, 4) else None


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
        lines = [line.strip() for line in text.splitlines() if re.search(r"\w", line)]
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
        colour = colour_in(row["colour"]) if row["colour"] else _colour([_whole_number(row[own]) for own in "rgb"])
        if row["name"]:
            entries.append((where, Entry(row["name"], _whole_number(row["value"]), colour)))
    keyed = [entry for _, entry in entries if entry.has_key]
    # A row of units may follow the header, and one of totals the rest.
    for where, entry in entries[1:-1] if keyed else ():
        if not entry.has_key:
            raise UserError(f"{where}: the class {entry.name!r} has no value or colour. Complete or remove that row.")
    return keyed or [entry for _, entry in entries]


def _whole_number(text: str) -> int | None:
    """Also as a spreadsheet writes it: `2,0` or `1.28E+02`."""
    if not re.fullmatch(r"-?\d{1,9}([.,]\d*)?([eE]\+?0?\d)?", text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def _from_lines(lines: Sequence[str]) -> list[Entry]:
    """Without a header: each line is a name, with a value, a colour or both before or after it."""
    if lines and _LIST_TITLE.fullmatch(lines[0]) and not _entry(lines[0]).has_key:  # LabelMe's __ignore__ is -1
        lines = lines[1:]
    entries = list(map(_entry, lines))
    keyed = [entry for entry in entries if entry.has_key]
    titles = len(entries) - len(keyed)
    if titles <= min(_MOST_TITLE_ROWS, len(keyed) - 1) and entries[titles:] == keyed:
        if with_colours := [entry for entry in keyed if entry.colour is not None]:
            return with_colours
        # In `grade 1` and `grade 2` the number is part of the name.
        end_in_numbers = all(re.fullmatch(r"[^\d,;:=\t]+ \d+", line) for line in lines[titles:])
        if not end_in_numbers or (not titles and len({entry.name for entry in keyed}) == len(keyed)):
            return keyed
    if lines and _is_header(_SEPARATOR.split(lines[0])):  # of a table that names nothing
        return []
    names = re.split("[,;\t]", lines[0]) if len(lines) == 1 else lines
    return [Entry(name) for written in names if (name := written.strip(" \t,;\"'"))]


def _entry(line: str) -> Entry:
    cells = [words for cell in _SEPARATOR.split(line) if (words := cell.strip(" \"'").split())]
    texts = [words for words in cells if not all(map(_is_key, words))]
    if not texts:
        return Entry(line)
    name, keys = texts[0], [word for words in cells if words not in texts for word in words]
    if len(keys) in (0, 2):  # so spaces separate the fields, or the name from the first of three levels
        first = next(place for place, word in enumerate(name) if not _is_key(word))
        last = next(place for place in range(len(name), 0, -1) if not _is_key(name[place - 1]))
        trailing = len(name) - last + len(keys)
        if trailing >= 3:
            last = len(name) - 3 + len(keys)
        elif first and not name[-1].startswith("#"):  # as in `1 grade 2`
            last = len(name)
        name, keys = name[first:last], [*name[:first], *name[last:], *keys]
    numbers = [_whole_number(key) for key in keys if not key.startswith("#")]
    colour = next((colour_in(key) for key in keys if key.startswith("#")), None)
    if len(numbers) >= 3:
        colour, numbers = _colour(numbers[-3:]), numbers[:-3]
    return Entry(" ".join(name).strip(" -"), numbers[0] if numbers else None, colour)


def _is_key(word: str) -> bool:
    return _whole_number(word) is not None or re.fullmatch("#[0-9a-fA-F]{6}", word) is not None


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
    keyed = [entry for entry in entries if entry.has_key and entry.name and not is_image(entry.name)]
    return keyed if 2 * len(keyed) > len(entries) else []


def _from_map(content: Mapping[str, Any]) -> Iterator[Entry]:
    """From values to names, or from names to values or colours."""
    for key, item in content.items():
        if _whole_number(key) is not None and isinstance(item, str):
            yield Entry(item, _whole_number(key))
        elif _whole_number(str(item)) is not None:
            yield Entry(key, _whole_number(str(item)))
        else:
            yield Entry(key, colour=None if isinstance(item, dict) else colour_in(str(item)))
