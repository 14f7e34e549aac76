"""The rows of YOLO's label files: a box or a polygon, and whatever other tools append to them."""

import math
import re
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detfit.datasets.formats.documents import read_text
from detfit.datasets.formats.raw import NO_BOX, RawObject, packed
from detfit.datasets.problems import Problems
from detfit.errors import UserError

_LARGEST_FRACTION = 2.0  # beyond this a coordinate is in pixels, not a box that overhangs the edge
_SLACK = 0.02  # of the image's side: how far a box may overhang it, or a keypoint its box


class Row(NamedTuple):
    file: Path
    line: int
    image: int
    category: int
    values: Sequence[float]  # after the class


def read_rows(file: Path, image: int, categories: dict[int, int], problems: Problems) -> Iterator[Row]:
    for line, text in enumerate(read_text(file, problems).splitlines(), 1):
        if not (fields := _fields(text)):
            continue
        try:
            number, *values = map(float, fields)
        except ValueError:
            raise _refusal(file, line, f"{' '.join(fields)[:60]!r} is not a row of numbers") from None
        if number not in categories:
            raise UserError(
                f"{file}, line {line}: class {fields[0]} is not in the class list. Add it or remove the line."
            )
        yield Row(file, line, image, categories[int(number)], array("d", values))


def looks_like_row(head: str) -> bool:
    return re.match(r"\s*\d+([\s,;]+[-+\d.eE]+){4}", head) is not None


def to_objects(rows: Sequence[Row], has_keypoints: bool, problems: Problems) -> list[RawObject]:
    """A row alone cannot tell a polygon from a box with more columns, so a split's rows are judged together."""
    with_long_rows = {row.file for row in rows if len(row.values) > 4}
    judged = [row for row in rows if row.file in with_long_rows]  # a tool writes all rows of a file alike
    end, kind = (4, "keypoints") if has_keypoints else _geometry([row.values for row in judged])
    # The user's word also holds for a split that is too small to raise the doubt.
    if end is None and problems.repairs("keypoints_or_polygon") and len({len(row.values) for row in judged}) == 1:
        end, kind = 4, "keypoints_or_polygon"
    if kind:
        problems.add_many(kind, len(judged), (f"{row.file.name}, line {row.line}" for row in judged))
    return [_object(row, row.values[:end] if row.file in with_long_rows else row.values) for row in rows]


def _geometry(rows: Sequence[Sequence[float]]) -> tuple[int | None, str]:
    """Where the geometry ends in each row, and the kind of problem that says so."""
    lengths = set(map(len, rows))
    # Five numbers are no polygon, and a tracker adds its id only to the objects that it follows.
    if lengths == {5, 6} and _are_ids(np.array([row[5] for row in rows if len(row) == 6])):
        return 4, "extra_columns"
    if min(lengths, default=0) <= 4:
        return None, ""
    if len(lengths) == 1 and (found := _after_box(np.array(rows))):
        return found
    if all(length % 2 and length > 6 for length in lengths):  # a polygon, and a confidence or a track id
        return -1, "extra_columns"
    last = np.array([row[-1] for row in rows])
    if min(lengths) >= 8 and _are_ids(last) and last.max() > 1:  # a polygon and both; a point can end at 1
        return -2, "extra_columns"
    return None, ""


def _after_box(table: np.ndarray) -> tuple[int | None, str] | None:
    """The same for rows of one length, if they begin with a box."""
    centres, halves, rest = table[:, None, :2], table[:, None, 2:4] / 2, table[:, 4:]
    count = rest.shape[1]

    def holds_points(step: int) -> bool:
        points = rest[:, : count // step * step].reshape(len(rest), -1, step)[..., :2]
        inside = (np.abs(points - centres) <= halves + _SLACK).all(axis=2) | (points == 0).all(axis=2)
        return bool(fits and inside.mean() > 0.9)

    with np.errstate(all="ignore"):
        fits = (np.abs(centres - 0.5) + halves <= 0.5 + _SLACK).all()
        if count == 1 or (count == 2 and any(_are_ids(ids) and (fits or ids.max() > 1) for ids in rest.T)):
            return 4, "extra_columns"
        visibility = rest[:, 2::3]
        if count % 3 == 0 and np.isin(visibility, (0, 1, 2)).all() and (fits or count % 2 or visibility.max() == 2):
            return 4, "keypoints"
        if count % 2 and holds_points(3):  # predicted keypoints have a confidence in place of the visibility
            return 4, "keypoints"
        is_oriented_box = count == 4 and np.allclose(table[:, :2] + rest[:, :2], table[:, 2:4] + rest[:, 2:], atol=0.01)
        if count % 2 == 0 and len(table) > 1 and not is_oriented_box and any(map(holds_points, (2, 3)[: count // 2])):
            return None, "keypoints_or_polygon"
    return None


def _are_ids(column: np.ndarray) -> bool:
    return bool(((column >= 1) & (column == column.round())).all())


def _object(row: Row, values: Sequence[float]) -> RawObject:
    if len(values) < 4 or len(values) % 2:
        extra = ", and not every row has such extra columns or keypoints" if len(values) > 4 else ""
        raise _refusal(row.file, row.line, f"it has {len(row.values) + 1} numbers{extra}")
    if any(math.isfinite(value) and abs(value) > _LARGEST_FRACTION for value in values):
        raise _refusal(row.file, row.line, "its coordinates look like pixels")
    record = f"line {row.line}"
    if len(values) > 4:
        return RawObject(record, row.image, row.category, NO_BOX, [packed(values)])
    x, y, width, height = values
    return RawObject(record, row.image, row.category, (x - width / 2, y - height / 2, width, height))


def _fields(line: str) -> list[str]:
    """Split at spaces or semicolons, where a comma is a decimal mark, or else at commas."""
    line = line.partition("#")[0].strip(" \t,;\x1a\ufeff")
    fields = line.replace(";", " ").replace(", ", " ").split()
    return line.split(",") if len(fields) == 1 else [field.replace(",", ".") for field in fields]


def _refusal(file: Path, line: int, cause: str) -> UserError:
    form = "`class x_centre y_centre width height` or `class x1 y1 x2 y2 x3 y3 ...`, as fractions of the image"
    return UserError(f"{file}, line {line}: {cause}. Write {form}.")
