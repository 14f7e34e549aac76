"""Label Studio's tasks: from its JSON, or from JSON-MIN and CSV, which are flat and have a row for each annotation."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from detfit.datasets.formats import tables
from detfit.datasets.formats.documents import MAX_TABLE_BYTES, convert, read_json, read_text
from detfit.datasets.formats.names import without_credentials
from detfit.datasets.problems import Problems
from detfit.errors import UserError
from detfit.images.decoding import SUFFIXES

LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels", "choices")
FORM_KEYS = ("x", "y", "width", "height", "rotation", "radiusX", "radiusY", "points", "rle")

_USUAL_TITLES = {"annotation_id", "annotator", "id", "image"}

Region = dict[str, Any]
"""A result's value, with its `type`, its image's size, and as `target` the name that tells which image it is on."""


class Task(NamedTuple):
    images: dict[str, str]  # by field, the likeliest first; those of a list as `pages[0]`
    regions: list[Region]


class _Result(msgspec.Struct):
    value: dict[str, Any] = {}
    id: str | int | None = None
    type: str = ""
    to_name: str | None = None
    item_index: int | None = None
    original_width: float | None = None
    original_height: float | None = None


class _Annotation(msgspec.Struct):
    result: list[_Result] | None = None
    was_cancelled: bool | None = None
    skipped: bool | None = None
    ground_truth: bool | None = None


def finished_tasks(path: Path, problems: Problems) -> Iterator[Task]:
    """Each with the regions of one of its annotations."""
    flat: dict[object, list[tuple[str, Task]]] = {}
    for number, record in enumerate(_records(path, problems), 1):
        is_flat = not isinstance(record.get("data"), dict)
        images = _images(record if is_flat else record["data"])
        name = next(iter(images.values()), f"task {record.get('id', number)}")
        tasks = [Task(images, regions) for regions in (_flat if is_flat else _annotations)(record, path)]
        if is_flat and not images and not any(task.regions for task in tasks):
            continue  # a row of units or totals
        if not tasks and is_flat and not problems.repairs("unopened_task"):
            tasks = [Task(images, [])]
        if not tasks:
            problems.add("unopened_task" if is_flat else "unfinished_task", name)
        elif not images:
            raise UserError(f"{path}: {name} names no image. Remove it, or add data.image.")
        elif is_flat and problems.repairs("several_annotations"):
            key = str(record.get("id")), *images.values()
            flat.setdefault(key, []).append((str(record.get("created_at")), tasks[0]))
        else:
            yield _one_of(tasks, problems)
    for rows in flat.values():
        yield _one_of([task for _, task in sorted(rows, key=lambda row: row[0])], problems)


def _one_of(annotations: list[Task], problems: Problems) -> Task:
    """The last. An empty one beside others is more likely a slip of the submit button than a judgement."""
    if len(annotations) > 1 and problems.repairs("several_annotations"):
        problems.add("several_annotations", next(iter(annotations[0].images.values())))
        annotations = [task for task in annotations if task.regions] or annotations
    return annotations[-1]


def _records(path: Path, problems: Problems) -> list[dict[str, Any]]:
    if path.suffix.lower() not in tables.SUFFIXES:
        content = read_json(path, list[dict[str, Any]] | dict[str, Any], problems)  # type: ignore[arg-type]
        return content if isinstance(content, list) else [content]
    text = read_text(path, problems, MAX_TABLE_BYTES)
    for header in tables.possible_headers(text):
        titles = [title.lower() if title.lower() in _USUAL_TITLES else title for title in header.titles]
        if _USUAL_TITLES.intersection(titles):
            return [
                {title: _cell(cells[place], f"{path}, line {line}: {title}") for place, title in enumerate(titles)}
                for line, cells in tables.rows(text, header, path)
            ]
    raise UserError(f"{path} has no header with id and annotation_id, as Label Studio's has. Export it as JSON.")


def _cell(text: str, where: str) -> Any:
    """Lists are written as JSON."""
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text.replace("\N{NO-BREAK SPACE}", " ")) if text.startswith("[") else text
    if text.startswith("[{"):
        raise UserError(f"{where} is not valid JSON, as when a spreadsheet has cut a long cell. Export it as JSON.")
    return text


def _images(data: dict[str, Any]) -> dict[str, str]:
    """A project names its fields for itself."""
    fields = {"image": data.get("image")} | data
    for field, value in data.items():
        if isinstance(value, list):
            fields |= {f"{field}[{index}]": item for index, item in enumerate(value)}
    texts = {field: value for field, value in fields.items() if isinstance(value, str)}
    return {
        field: without_credentials(text)
        for field, text in texts.items()
        if any(suffix in text.lower() for suffix in SUFFIXES)
    }


def _annotations(task: dict[str, Any], path: Path) -> list[list[Region]]:
    """The regions of each that was submitted, or only of the last that is marked as ground truth."""
    annotations = convert(task.get("annotations") or task.get("completions") or [], list[_Annotation], path)
    done = [own for own in annotations if not (own.was_cancelled or own.skipped)]
    return [_regions(own.result or []) for own in [own for own in done if own.ground_truth][-1:] or done]


def _regions(results: list[_Result]) -> list[Region]:
    regions: dict[object, Region] = {}
    for number, result in enumerate(results):  # a region's shape and its label can be two results with one id
        target = (result.to_name or "") + ("" if result.item_index is None else f"[{result.item_index}]")
        sizes = {"original_width": result.original_width, "original_height": result.original_height}
        region = regions.setdefault((result.id or (number,), target), {"type": result.type, **sizes})
        region.update(result.value, target=target)
    return list(regions.values())


def _flat(row: dict[str, Any], path: Path) -> list[list[Region]]:
    """The same for a row, which is one annotation or none."""
    lists = {field: value for field, value in row.items() if isinstance(value, list)}
    regions = [
        {"type": "brushlabels" if "rle" in item else "region"} | item | {"target": field}
        for field, items in lists.items()
        for item in items
        if isinstance(item, dict) and item.keys() & FORM_KEYS
    ]
    # Where the shape and the label are two controls, each has a field with the region.
    labelled = {_form(region) for region in regions if region.keys() & LABEL_KEYS}
    regions = [region for region in regions if region.keys() & LABEL_KEYS or _form(region) not in labelled]
    marks = [row[key] for key in ("annotation_id", "annotator") if key in row]
    is_submitted = any(mark not in (None, "", {}) for mark in marks) if marks else [] in lists.values()
    is_cancelled = str(row.get("was_cancelled")).lower() == "true"
    return [regions] if (regions or is_submitted) and not is_cancelled else []


def _form(region: Region) -> str:
    return str([region.get(key) for key in FORM_KEYS])
