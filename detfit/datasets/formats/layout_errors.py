"""What to tell a user whose folder cannot be read, or can be read in several ways."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from detfit.datasets.formats import box_table, tables
from detfit.datasets.formats.documents import read_head, read_json, read_xml
from detfit.datasets.formats.names import folder_of, image_stem, mentions_test, split_named_in, words
from detfit.datasets.formats.split_files import Reading
from detfit.datasets.formats.tree import Tree
from detfit.datasets.formats.yolo_rows import looks_like_row
from detfit.datasets.problems import Problems
from detfit.errors import UserError

_MOST_CHOICES = 10
_ANNOTATION_WORDS = {"annotations", "annotation", "instances", "labels", "coco"}


class NothingFoundError(UserError):
    pass


def cause(file: str, format_name: str | None, tree: Tree) -> str:
    """Why a file of this format, or of none, is not read."""
    path = tree.root / file
    if format_name == "COCO results":
        return f"{file} has a model's detections and no labels; eval takes it as predictions={file}"
    if format_name:
        return f"{file} is in the format {format_name}, which detfit does not read; export it as COCO"
    if not (head := read_head(path).strip()):
        return f"{file} is empty"
    if head.startswith("version https://git-lfs"):
        return f"{file} is only a Git LFS pointer; run `git lfs pull`"
    if path.suffix.lower() in tables.SUFFIXES:
        return f"{file} has no header such as {box_table.EXPECTED_HEADER}"
    if head.startswith(("//", "/*", "#")):
        return f"{file} begins with a comment, which JSON does not allow; remove it"
    try:
        read_xml(path, Problems()) if path.suffix.lower() == ".xml" else read_json(path, object, Problems())
    except UserError as error:
        return str(error).removeprefix(f"{tree.root}/").rstrip(".")
    return f"{file} is in no format that detfit knows"


def looks_like_annotations(file: str, tree: Tree) -> bool:
    """By its name: a split's or an image's, or one such as `labels.json`."""
    if folder_of(file) in tree.derived_folders:  # a training run's tables and settings
        return False
    name = file.rpartition("/")[2]
    return bool(split_named_in(name) or _ANNOTATION_WORDS & set(words(name)) or image_stem(name) in tree.images_by_stem)


def nothing_found(wanted: str | None, unread: Mapping[str, str | None], others: Sequence[str], tree: Tree) -> UserError:
    """`unread` has the format of each file that has no reader, and `others` the formats that `wanted` ruled out."""
    likeliest = sorted(unread, key=lambda file: (not unread[file], not looks_like_annotations(file, tree)))
    causes = [cause(file, unread[file], tree) for file in likeliest[:5]] + list(_hints(tree))
    causes += [f"It has {name} annotations; set data.format={name}" for name in others]
    return NothingFoundError(
        f"No {f'{wanted} ' if wanted else ''}annotations were found under {tree.root}. Set data.root to the folder "
        "that holds both images and annotations, or name the file with data.train.annotations."
        + "".join(f"\n  {line}." for line in causes)
    )


def ambiguous(readings: Sequence[tuple[str, Reading]], are_parts: bool, tree: Tree) -> UserError:
    """`are_parts` says that the readings describe different images, as two exported tasks do."""
    trained = [tree.relative(reading["train"]) if "train" in reading else "" for _, reading in readings]
    # Where every path has the word, it is the name of the project and not of a split.
    safe = [pair for pair, path in zip(readings, trained, strict=True) if not mentions_test(path)] or list(readings)
    sources: list[dict[str, Any]] = [
        {"format": name} | {split: {"annotations": tree.relative(path) or "."} for split, path in reading.items()}
        for name, reading in safe
    ]
    choices = [shlex.join(_overrides("data", source)) for source in sources[:_MOST_CHOICES]]
    opening = f"{tree.root} can be read in more than one way. Choose by adding one of these:"
    if are_parts and len(safe) > 1:
        together = _as_yaml([{"root": str(tree.root)} | source for source in sources])
        choices.insert(0, shlex.join(["data.root=null", f"data.sources={together}"]))
        opening = f"{tree.root} holds several exports with different images. Add the first line for all, or another:"
    elif len(safe) < len(readings) and len(safe) == 1 and "test" not in safe[0][1]:
        test = next(path for path in trained if mentions_test(path))
        choices[0] += " " + shlex.join(_overrides("data.test", {"annotations": test}))
    return UserError("\n  ".join([opening, *choices]))


def _hints(tree: Tree) -> Iterator[str]:
    texts = [file for file in tree.with_suffix(".txt") if image_stem(file) in tree.images_by_stem][:20]
    if labels := [file for file in texts if looks_like_row(read_head(tree.root / file))]:
        yield f"{folder_of(labels[0]) or 'It'} has YOLO labels, but no class list; add classes.txt, with a name a line"
    elif texts:
        yield f"{texts[0]} is not in YOLO's form, and detfit reads no other text format, such as KITTI's or DOTA's"
    if masks := [file for file in tree.images if {"mask", "masks"} & set(words(file[len(tree.common_folder) :]))]:
        yield f"{masks[0]} is not read as a mask; masks are PNG files in a folder `masks`, named as their images are"
    for file in tree.with_suffix(".yaml", ".yml")[:3]:
        yield f"{file} has no `names:` or `nc:`, as YOLO's data.yaml does"
    for folder in tree.outputs_with_images[:5]:
        yield f"{folder} was written by detfit, and is read only as data.root or as one of data.sources"
    for file in tree.with_suffix(".zip")[:3]:
        yield f"{file} is not unpacked; set {shlex.join(_overrides('data', {'root': str(tree.root / file)}))}"


def _overrides(key: str, value: object) -> list[str]:
    if isinstance(value, dict):
        return [override for name, item in value.items() for override in _overrides(f"{key}.{name}", item)]
    return [f"{key}={_as_yaml(value)}"]


def _as_yaml(value: object) -> str:
    """In the form that the command line takes, with quotes only where they are needed."""
    if isinstance(value, list):
        return f"[{','.join(map(_as_yaml, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_as_yaml(item)}" for name, item in value.items()) + "}"
    return (
        str(value)
        if re.fullmatch(r"[A-Za-z_./][\w./-]*", str(value), re.ASCII)
        else json.dumps(value, ensure_ascii=False)
    )
