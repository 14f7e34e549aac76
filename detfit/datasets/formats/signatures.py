"""Telling a file's format from how it begins."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from detfit.datasets.formats import box_table, tables
from detfit.datasets.formats.documents import MAX_JSON_BYTES, read_head, read_text
from detfit.datasets.formats.names import folder_of, image_stem
from detfit.datasets.formats.tree import Tree
from detfit.datasets.problems import Problems
from detfit.errors import UserError

# For each extension, the first format whose patterns all occur. Those in capitals have no reader, and are only named.
_SIGNATURES: dict[str, Sequence[tuple[str, ...]]] = {
    ".json": [
        ("coco", r"\A\s*\{", r'"images"\s*:\s*\['),
        ("labelme", r"\A\s*\{", r'"shapes"\s*:\s*\[', r'"(points|imagePath|imageData)"'),
        ("labelme", r"\A\s*\{", r'"imageData"\s*:'),  # with sorted keys, the image comes before the shapes
        ("via", r"\A\s*\{", r'"_via_(settings|img_metadata)"|"(shape|file)_attributes"'),
        ("label_studio", r'"result"\s*:\s*\[|"original_width"', r'"(data|image|value)"\s*:'),
        ("Datumaro", r'"items"\s*:\s*\[|"label"\s*:\s*\{\s*"labels"'),
        ("Supervisely", r'"classTitle"'),
        ("CreateML", r"\A\s*\[", r'"coordinates"\s*:\s*\{'),
        ("GeoJSON", r'"FeatureCollection"'),
        ("VIA 3", r'"vid_list"'),
        ("COCO results", r"\A\s*\[", r'"image_id"', r'"score"'),
        ("coco", r"\A\s*\{", r'"annotations"\s*:\s*\['),
        # Categories alone are Label Studio's notes.json, unless they are so many that the images come later.
        ("coco", r"\A\s*\{", r'"categories"\s*:\s*\[', r"(?s)\A.{16000}"),
    ],
    **dict.fromkeys(
        tables.SUFFIXES,
        (
            ("label_studio", r'""original_width""|annotation_id\W+annotator\b'),
            ("VIA's CSV", "region_shape_attributes"),
        ),
    ),
    ".xml": [
        ("voc", r"(?i)<annotation[\s>]"),
        ("CVAT for video", r"<annotations[\s>]", r"<track\s"),
        ("cvat", r"(?i)<annotations[\s>]"),
    ],
}
_BY_SUFFIX = {
    ".tfrecord": "TFRecord", ".record": "TFRecord", ".jsonl": "JSON Lines", ".ndjson": "JSON Lines",
    ".manifest": "JSON Lines", ".geojson": "GeoJSON", ".shp": "Shapefile", ".parquet": "Parquet", ".mat": "MATLAB",
    ".xlsx": "Excel", ".xls": "Excel",
}  # fmt: skip
_OTHER_COCO_TASKS = re.compile(r"(^|/)(captions|person_keypoints|image_info|stuff|panoptic)_[^/]*$")

OTHER_COCO_TASK = "COCO for"  # how the name of such a format begins
SUFFIXES = (*_SIGNATURES, *_BY_SUFFIX)


def format_of(path: Path) -> str | None:
    suffix = path.suffix.lower()
    if suffix in tables.SUFFIXES and box_table.is_table(read_head(path)):
        return "csv"
    if suffix in _SIGNATURES:
        head = read_head(path)
        name = next((name for name, *marks in _SIGNATURES[suffix] if all(re.search(m, head) for m in marks)), None)
        return name or ("label_studio" if _has_regions_later(path, head) else None)
    return _BY_SUFFIX.get(suffix)


def _has_regions_later(path: Path, head: str) -> bool:
    """An export of Label Studio can begin with any number of tasks that nobody has labelled."""
    if not re.match(r"\s*\[\s*\{", head):
        return False
    with suppress(UserError):
        return '"original_width"' in read_text(path, Problems(), MAX_JSON_BYTES)
    return False


def survey(tree: Tree) -> dict[str | None, list[str]]:
    """The tree's possible annotation files by format. Of a folder with a file for each image, only one is opened."""
    by_format: dict[str | None, list[str]] = {}
    of_folder: dict[tuple[str, str], str] = {}
    for file in tree.with_suffix(*SUFFIXES):
        if task := _OTHER_COCO_TASKS.search(file):
            by_format.setdefault(f"{OTHER_COCO_TASK} {task[2]}", []).append(file)
            continue
        place = folder_of(file), file.rpartition(".")[2]
        known = of_folder.get(place) if image_stem(file) in tree.images_by_stem else None
        name = known or format_of(tree.root / file)
        if name in ("voc", "labelme"):
            of_folder[place] = name
        by_format.setdefault(name, []).append(file)
    return by_format
