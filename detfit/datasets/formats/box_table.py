"""A CSV file with a row for each box, as TensorFlow's tools, Roboflow and spreadsheets save it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from detfit.datasets.formats import split_files, tables
from detfit.datasets.formats.documents import MAX_TABLE_BYTES, number_in, read_text
from detfit.datasets.formats.names import folded, is_image
from detfit.datasets.formats.raw import RawSplit
from detfit.datasets.formats.shapes import UNNAMED_CLASS, Labelled, Shape, box_around, collect, rotated_box
from detfit.datasets.formats.tree import Tree
from detfit.datasets.problems import Problems
from detfit.errors import UserError
from detfit.messages import listing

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
    "angle": "angle rotation theta angledeg rotationdeg degrees",
    "split": "split subset set",
}
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_BOX_FORMS = (_CORNERS, ("xmin", "ymin", "width", "height"), ("xcentre", "ycentre", "width", "height"), ("bbox",))
_FROM_ZERO = {"x0": "x1", "y0": "y1", "x1": "x2", "y1": "y2"}
_CORNER = r"(?:corner|vertex|point|pt|p)?(\d+|[tb][lr]|[lr][tb]|(?:top|bottom)(?:left|right))"
_X_OF_CORNER = re.compile(f"x{_CORNER}|{_CORNER}x")
# RetinaNet's table has no header.
_RETINANET_ROW = re.compile(
    r"(?i)[^,;\t]+\.[a-z]{3,4}(?=([,;\t]))(((\1 *-?[\d.]+){4}){1,2}\1 *[^-\d,;\t][^,;\t]*|\1{5}|\1{9})"
)

Row = dict[str, str]  # the cells by column


class _Columns(NamedTuple):
    header: tables.Header
    places: dict[str, int]
    box: tuple[str, ...]  # the columns of a box, if it has them
    outline: tuple[str, ...]  # those of three or more corners, x and y in turn


def is_table(head: str) -> bool:
    return _columns(head) is not None


def subsets(path: Path) -> list[str]:
    return [row.get("split", "") for _, row in _table(path, None, Problems())[1]]


def read(path: Path, split: str, tree: Tree, problems: Problems, class_field: str | None = None) -> RawSplit:
    columns, rows = _table(path, class_field, problems)
    if columns.box and not problems.repairs("four_corners"):
        columns = columns._replace(outline=())
    split_of = split_files.of_subsets(row.get("split", "") for _, row in rows)
    by_file: dict[str, list[Shape]] = {}
    sizes: dict[str, set[tuple[float | None, float | None]]] = {}
    for line, row in rows:
        if split_of.get(row.get("split", ""), split) != split:
            continue
        where = f"{path}, line {line}"
        numbers = _numbers(row, columns.outline or columns.box, where)
        shapes = by_file.setdefault(row["file"], [])
        if numbers:  # a name alone is an image without objects
            box = box_around(numbers[::2], numbers[1::2]) if columns.outline else _box(columns.box, *numbers)
            shape = Shape(f"line {line}", row.get("class", UNNAMED_CLASS), box)
            if columns.outline:
                problems.add("four_corners", f"{path.name}, line {line}")
                shape = shape._replace(polygon=None if len(numbers) == 8 else numbers)
            elif degrees := number_in(row.get("angle"), f"{where}: angle"):
                problems.add("angle_column", f"{path.name}, line {line}")
                shape = shape._replace(box=rotated_box(box, degrees) if problems.repairs("angle_column") else box)
            shapes.append(shape)
            sizes.setdefault(row["file"], set()).add(_image_size(row, box, where))
    agreed = {file: own.pop() for file, own in sizes.items() if len(own) == 1}
    images = (Labelled(file, shapes, *agreed.get(file, (None, None))) for file, shapes in by_file.items())
    return replace(collect(path, images, problems), sides_as_written=not columns.outline and "bbox" in columns.box)


def _numbers(row: Row, form: tuple[str, ...], where: str) -> list[float]:
    cells = [(column, row[column]) for column in form]
    if "bbox" in form:
        cells = [("bbox", cell) for cell in re.findall(r"[^\s,;()\[\]]+", row["bbox"])]
    numbers = [number for column, cell in cells if (number := number_in(cell, f"{where}: {column}")) is not None]
    is_outline = len(form) > 4
    is_whole = len(numbers) >= 6 and len(numbers) % 2 == 0 if is_outline else len(numbers) == 4
    if not row["file"] or (numbers and not is_whole):
        needed = "an x and a y for each corner" if is_outline else "four numbers"
        raise UserError(f"{where}: it needs a file name and {needed}. Complete or remove it.")
    return numbers


def _image_size(row: Row, box: tuple[float, ...], where: str) -> tuple[float | None, float | None]:
    """Height and width. Under the same titles, other tables have the box's own sides."""
    height, width = (number_in(row.get(side), f"{where}: {side}") or 0 for side in ("height", "width"))
    is_box = abs(width - box[2]) <= 1 and abs(height - box[3]) <= 1
    return (None, None) if is_box else (height, width)


def _box(form: tuple[str, ...], x: float, y: float, third: float, fourth: float) -> tuple[float, ...]:
    if form == _CORNERS:
        return box_around((x, third), (y, fourth))
    return (x - third / 2, y - fourth / 2, third, fourth) if "xcentre" in form else (x, y, third, fourth)


def _table(path: Path, class_field: str | None, problems: Problems) -> tuple[_Columns, list[tuple[int, Row]]]:
    """With the number of each row's line."""
    text = read_text(path, problems, MAX_TABLE_BYTES)
    if (columns := _columns(text)) is None:
        raise UserError(f"{path} has no columns for an image and a box. Give it a header such as {EXPECTED_HEADER}.")
    titles, places = columns.header.titles, columns.places
    if class_field and folded(class_field) in map(folded, titles):
        places["class"] = [folded(title) for title in titles].index(folded(class_field))
    lines = list(tables.rows(text, columns.header, path))
    first = [lines[0][1][places[name]] for name in columns.outline or columns.box] if lines else [""]
    if all(first) and not any(is_image(cell) or re.search(r"\d", cell) for cell in lines[0][1]):  # a row of units
        del lines[0]
    if "class" not in places:
        others = [place for place in range(len(titles)) if place not in places.values()]
        named = [titles[place] for place in others if _could_be_classes([cells[place] for _, cells in lines])]
        if named:
            problems.add("guessed_class", f"{path.name} (none was taken, of {listing(named)})")
        problems.add("unnamed_class", path.name)
    rows = ((line, {name: cells[place] for name, place in places.items()}) for line, cells in lines)
    return columns, [(line, row) for line, row in rows if any(row.values())]


def _could_be_classes(cells: list[str]) -> bool:
    """Several words, of which some repeat."""
    words = [cell for cell in cells if cell[:1].isalpha()]
    return 1 < len(set(words)) < len(words)


def _columns(text: str) -> _Columns | None:
    for header in _headers(text):
        titles = [re.sub("[^a-z0-9]", "", title.lower()) for title in header.titles]
        corners = _corners(titles)
        if "x0" in titles:
            titles = [_FROM_ZERO.get(title, title) for title in titles]
        if "name" in titles and not set(titles).intersection(_TITLES["file"].split()):
            titles[titles.index("name")] = "file"
        found = {name: [titles.index(t) for t in known.split() if t in titles] for name, known in _TITLES.items()}
        places = {name: own[0] for name, own in found.items() if own}
        box = next((form for form in _BOX_FORMS if places.keys() >= set(form)), ())
        if "file" in places and (box or corners):
            return _Columns(header, places | corners, box, tuple(corners))
    return None


def _headers(text: str) -> Iterator[tables.Header]:
    """Those that the text may have, and then the one that RetinaNet's table leaves out."""
    yield from tables.possible_headers(text)
    for row in filter(None, map(_RETINANET_ROW.fullmatch, tables.first_lines(text))):
        corners = range(1, row[0].count(row[1]) // 2 + 1)
        yield tables.Header(0, row[1], ["file", *(f"{axis}{n}" for n in corners for axis in "xy"), "class"])


def _corners(titles: list[str]) -> dict[str, int]:
    """The places of x1, y1, x2, y2, x3 and so on, or of the like, if there are more corners than a box has."""
    pairs = [(x, y) for x in titles if _X_OF_CORNER.fullmatch(x) and (y := re.sub("^x|x$", "y", x)) in titles]
    if len(pairs) <= 2 or {"xmin", "xmax"} <= set(titles):
        return {}
    return {title: titles.index(title) for pair in pairs for title in pair}
