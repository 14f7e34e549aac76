"""A CSV file with a row for each box, as TensorFlow's tools, Roboflow and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from detfit.data.formats import splits
from detfit.data.formats.documents import MAX_TABLE_BYTES, number_in, read_text
from detfit.data.formats.draft import Draft
from detfit.data.formats.shapes import UNNAMED_CLASS, Labelled, Shape, box_around, collect
from detfit.data.formats.tree import Tree
from detfit.data.problems import Problems
from detfit.errors import UserError

SUFFIXES = (".csv", ".tsv")
EXPECTED_HEADER = "filename,class,xmin,ymin,xmax,ymax"

# The titles of each column, in lower case and without punctuation. Where several occur, the first counts.
_TITLES = {
    "file": "filename filepath imagepath imagename imagefile imgpath imgname file image img path imageid frame",
    "class": "classname labelname categoryname class label category name classid categoryid",
    "xmin": "xmin x1 minx xtl bboxxmin bboxx1 left bboxleft bboxx x",
    "ymin": "ymin y1 miny ytl bboxymin bboxy1 top bboxtop bboxy y",
    "xmax": "xmax x2 maxx xbr bboxxmax bboxx2 right",
    "ymax": "ymax y2 maxy ybr bboxymax bboxy2 bottom",
    "xcentre": "xcenter xcentre centerx centrex cx xc",
    "ycentre": "ycenter ycentre centery centrey cy yc",
    "width": "bboxwidth boxwidth bboxw w width",
    "height": "bboxheight boxheight bboxh h height",
    "bbox": "bbox",  # "[x, y, width, height]" in one cell
    "split": "split subset set",
}
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_BOX_FORMS = (_CORNERS, ("xmin", "ymin", "width", "height"), ("xcentre", "ycentre", "width", "height"), ("bbox",))
_FROM_ZERO = {"x0": "x1", "y0": "y1", "x1": "x2", "y1": "y2"}
# RetinaNet's table has no header.
_RETINANET_ROW = re.compile(r"(?i)[^,;\t]+\.[a-z]{3,4}(?=([,;\t]))((\1 *[\d.]+){4}\1 *[^\d,;\t][^,;\t]*|\1{5})")
_MOST_TITLE_LINES = 20


class _Header(NamedTuple):
    lines: int  # before the first box
    delimiter: str
    columns: dict[str, int]
    box: tuple[str, ...]


def is_table(head: str) -> bool:
    return _header(head) is not None


def subsets(path: Path) -> list[str]:
    return [row.get("split", "") for _, row, _ in _rows(path, Problems())]


def read(path: Path, split: str, tree: Tree, problems: Problems) -> Draft:
    rows = list(_rows(path, problems))
    split_of = splits.of_subsets(row.get("split", "") for _, row, _ in rows)
    by_file: dict[str, list[Shape]] = {}
    sizes: dict[str, set[tuple[float | None, float | None]]] = {}
    for line, row, form in rows:
        if split_of.get(row.get("split", ""), split) != split:
            continue
        cells = [(column, row[column]) for column in form]
        if "bbox" in form:
            cells = [("bbox", cell) for cell in re.findall(r"[^\s,;()\[\]]+", row["bbox"])]
        numbers = [number_in(cell, f"{path}, line {line}: {column}") for column, cell in cells]
        given = [number for number in numbers if number is not None]
        if not row["file"] or len(given) not in (0, 4):
            raise UserError(f"{path}, line {line}: it needs a file name and four numbers. Complete or remove it.")
        shapes = by_file.setdefault(row["file"], [])
        if given:  # a name alone is an image without objects
            shapes.append(Shape(f"line {line}", row.get("class", UNNAMED_CLASS), _box(form, *given)))
            sizes.setdefault(row["file"], set()).add(_image_size(row, _box(form, *given), f"{path}, line {line}"))
    if rows and "class" not in rows[0][1]:
        problems.add("unnamed_class", path.name)
    agreed = {file: own.pop() for file, own in sizes.items() if len(own) == 1}
    images = (Labelled(file, shapes, *agreed.get(file, (None, None))) for file, shapes in by_file.items())
    return replace(collect(path, images, problems), sides_as_written=bool(rows) and "bbox" in rows[0][2])


def _image_size(row: dict[str, str], box: tuple[float, ...], where: str) -> tuple[float | None, float | None]:
    """Height and width. Under the same titles, other tables have the box's own sides."""
    height, width = (number_in(row.get(side), f"{where}: {side}") or 0 for side in ("height", "width"))
    is_box = abs(width - box[2]) <= 1 and abs(height - box[3]) <= 1
    return (None, None) if is_box else (height, width)


def _box(form: tuple[str, ...], x: float, y: float, third: float, fourth: float) -> tuple[float, ...]:
    if form == _CORNERS:
        return box_around((x, third), (y, fourth))
    return (x - third / 2, y - fourth / 2, third, fourth) if "xcentre" in form else (x, y, third, fourth)


def _rows(path: Path, problems: Problems) -> Iterator[tuple[int, dict[str, str], tuple[str, ...]]]:
    """The line number, the cells by column and the box's columns, for each row that is not empty."""
    text = read_text(path, problems, MAX_TABLE_BYTES)
    if (header := _header(text)) is None:
        raise UserError(f"{path} has no columns for an image and a box. Give it a header such as {EXPECTED_HEADER}.")
    lines: Iterator[str] = islice(io.StringIO(text, newline=None), header.lines, None)
    titles = "".join(text[: 2**16].splitlines()[header.lines - 1 : header.lines]).strip() if header.lines else None
    # Tables that were joined repeat their header.
    lines = ("" if line.strip().lstrip("\ufeff") == titles else line for line in lines)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            row = {name: "".join(cells[place : place + 1]).strip() for name, place in header.columns.items()}
            if any(row.values()):
                yield header.lines + reader.line_num, row, header.box
    except csv.Error as error:
        raise UserError(f"{path}, line {header.lines + reader.line_num}: {error}. Check its quotes.") from None


def _header(text: str) -> _Header | None:
    """The first line that has the titles of a file and of a box."""
    for number, line in enumerate(text[: 2**16].splitlines()[:_MOST_TITLE_LINES]):
        if row := _RETINANET_ROW.fullmatch(line):
            order = ("file", *_CORNERS, "class")
            return _Header(0, row[1], {name: place for place, name in enumerate(order)}, _CORNERS)
        try:
            delimiter = csv.Sniffer().sniff(line, delimiters=",;\t|").delimiter
            titles = [re.sub("[^a-z0-9]", "", cell.lower()) for cell in next(csv.reader([line], delimiter=delimiter))]
        except csv.Error:
            continue
        if "x0" in titles:
            titles = [_FROM_ZERO.get(title, title) for title in titles]
        if "name" in titles and not set(titles).intersection(_TITLES["file"].split()):
            titles[titles.index("name")] = "file"
        places = {name: [titles.index(t) for t in known.split() if t in titles] for name, known in _TITLES.items()}
        columns = {name: found[0] for name, found in places.items() if found}
        if forms := [form for form in _BOX_FORMS if columns.keys() >= {"file", *form}]:
            return _Header(number + 1, delimiter, columns, forms[0])
    return None
