"""CSV files as spreadsheets save them: with any separator, a title above the header, and empty rows."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from detfit.datasets.formats.documents import MAX_TABLE_BYTES
from detfit.errors import UserError

SUFFIXES = (".csv", ".tsv")

_MOST_TITLE_LINES = 20

csv.field_size_limit(MAX_TABLE_BYTES)  # a cell can hold all the polygons of an image


class Header(NamedTuple):
    lines: int  # before the first row of data
    delimiter: str
    titles: list[str]


def first_lines(text: str) -> list[str]:
    return text[: 2**16].splitlines()[:_MOST_TITLE_LINES]


def possible_headers(text: str) -> Iterator[Header]:
    for number, line in enumerate(first_lines(text), 1):
        try:
            delimiter = csv.Sniffer().sniff(line, delimiters=",;\t|").delimiter
            titles = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            continue
        yield Header(number, delimiter, [title.strip() for title in titles])


def rows(text: str, header: Header, path: Path) -> Iterator[tuple[int, list[str]]]:
    """The line number and the stripped cells of each row that is not empty, with at least a cell for each title."""
    lines: Iterator[str] = islice(io.StringIO(text, newline=None), header.lines, None)
    titles = first_lines(text)[header.lines - 1].strip() if header.lines else None
    # Tables that were joined repeat their header.
    lines = ("" if line.strip().lstrip("\ufeff") == titles else line for line in lines)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    try:
        for written in reader:
            cells = [cell.strip() for cell in written]
            if any(cells):
                yield header.lines + reader.line_num, cells + [""] * (len(header.titles) - len(cells))
    except csv.Error as error:
        raise UserError(f"{path}, line {header.lines + reader.line_num}: {error}. Check its quotes.") from None
