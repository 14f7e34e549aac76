"""A run's JSON-lines files. metrics.jsonl gains a row with every step, so resumes and reports parse only part of it."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from detfit.storage import write_file

Record = dict[str, Any]

METRICS, SYSTEM = "metrics.jsonl", "system.jsonl"
_IN_STEP_ROWS = "train/lr"  # the key that tells a step's row from the row that closes an epoch


def read_rows(path: Path) -> list[Record]:
    return list(_parsed(_content(path).splitlines()))


def sampled_metrics(folder: Path, steps: int) -> list[Record]:
    """Every epoch's row, the last row, and the rows of at most `steps` steps that are spread evenly."""
    lines, key = _content(folder / METRICS).splitlines(), json.dumps(_IN_STEP_ROWS).encode()
    of_steps = [number for number, line in enumerate(lines[:-1]) if key in line]
    left_out = set(of_steps) - set(of_steps[:: math.ceil(len(of_steps) / steps) or 1])
    return list(_parsed(line for number, line in enumerate(lines) if number not in left_out))


def metrics_from(folder: Path, step: int) -> list[Record]:
    newest_first = (row for row, _ in _from_the_end(_content(folder / METRICS)))
    return list(takewhile(lambda row: row["step"] >= step, newest_first))[::-1]


def last_saved_step(folder: Path) -> int:
    """By the records, which have a `time` event for each save. A start is at a checkpoint too, or at step 0."""
    events = (row for row, _ in _from_the_end(_content(folder / SYSTEM)))
    return next((row["step"] for row in events if row["event"] in ("time", "start")), 0)


def append_rows(path: Path, rows: list[Record], sync: bool = False) -> None:
    """All of them or none, so that it can be tried again when the disk is full."""
    with path.open("ab") as file:
        length = file.tell()
    try:
        with path.open("ab") as file:
            file.write(_as_lines(rows))
            if sync:
                file.flush()
                os.fsync(file.fileno())
    except OSError:
        os.truncate(path, length)
        raise


def copy_records(source: Path, folder: Path, step: int, epochs_closed: int, validated_step: int = 0) -> None:
    """Make `folder`'s records those of `source` up to a checkpoint. What came after it is about to happen again."""

    def is_saved(row: Record) -> bool:
        validated = row["step"] == validated_step
        return bool(row["step"] <= step and (_IN_STEP_ROWS in row or row["epoch"] < epochs_closed or validated))

    metrics = _content(source / METRICS)
    saved = next((metrics[:end] + b"\n" for row, end in _from_the_end(metrics) if is_saved(row)), b"")
    events = [row for row in read_rows(source / SYSTEM) if source == folder or row["step"] <= step]
    write_file(folder / METRICS, saved)
    write_file(folder / SYSTEM, _as_lines(events))


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _from_the_end(content: bytes) -> Iterator[tuple[Record, int]]:
    """Each row with the place where its text ends."""
    end = len(content)
    while end > 0:
        start = content.rfind(b"\n", 0, end) + 1
        yield from ((row, end) for row in _parsed([content[start:end]]))
        end = start - 1


def _parsed(lines: Iterable[bytes]) -> Iterator[Record]:
    for line in lines:
        with suppress(ValueError):  # a kill cut the line short
            yield json.loads(line)


def _as_lines(rows: list[Record]) -> bytes:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode()
