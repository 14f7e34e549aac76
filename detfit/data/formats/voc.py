"""Pascal VOC: an XML file for each image, split by ImageSets/Main or by folder."""

import os
import re
from pathlib import Path
from xml.etree.ElementTree import Element

from detfit.data.formats.documents import read_head, read_lines, read_xml
from detfit.data.formats.draft import Draft, DraftCategory, DraftImage, DraftObject, class_name, ids_from_files
from detfit.data.formats.tree import Tree, folded, path_parts, split_named_in, stem_of
from detfit.data.problems import Problems
from detfit.errors import UserError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def recognise(tree: Tree, problems: Problems) -> list[dict[str, Path]]:
    """Each split's annotations are a list from ImageSets/Main, or a folder of XML files."""
    first_in_folder = {file.rpartition("/")[0]: file for file in reversed(tree.with_suffix(".xml"))}
    heads = {name: read_head(tree.root / file) for name, file in first_in_folder.items()}
    folders = [name for name, head in heads.items() if re.search(r"<annotation[\s>]", head)]
    if not folders:
        return []
    lists: dict[Path, dict[str, Path]] = {}
    for file in tree.with_suffix(".txt"):
        if match := re.search(r"(?:^|/)imagesets/(?:main/)?(train|trainval|val|test)\.txt$", file.lower()):
            lists.setdefault((tree.root / file).parent, {})[match[1]] = tree.root / file
    for splits in lists.values():
        if (both := splits.pop("trainval", None)) and not {"train", "val"} <= splits.keys():
            splits.pop("val", None)
            splits["train"] = both
    if lists:
        return list(lists.values())
    by_split: dict[str, list[Path]] = {}
    for folder in folders:
        by_split.setdefault(split_named_in(folder) or "train", []).append(tree.root / folder)
    return [{split: Path(os.path.commonpath(places)) for split, places in by_split.items()}]


def read(path: Path, split: str, tree: Tree, problems: Problems) -> Draft:
    """Corners are taken as written, with width = xmax - xmin, as labelling tools mean them."""
    files = _listed(path, tree, problems) if not path.is_dir() else _in_folder(path, split)
    draft = Draft(path)
    categories: dict[str, int] = {}
    for position, (image_id, file) in enumerate(
        zip(ids_from_files([os.path.relpath(f, tree.root) for f in files]), files, strict=True)
    ):
        root = read_xml(file, problems)
        # Files get renamed in pairs, and the <filename> inside goes stale.
        written = (root.findtext("filename") or "").strip()
        if folded(file.stem) in tree.images_by_stem and stem_of(written) != folded(file.stem):
            written = ""
        height, width = (_number(root, f"size/{side}", file, "<size>") for side in ("height", "width"))
        beside = file.with_name(path_parts(written)[-1]) if path_parts(written) else None
        known = beside if beside and os.path.isfile(beside) else None  # noqa: PTH113 (no raise on odd names)
        draft.images.append(DraftImage(image_id, written or file.stem, height, width, known))
        for number, element in enumerate(root.findall("object"), 1):
            record = f"object {number}"
            name = class_name(element.findtext("name") or "")
            x1, y1, x2, y2 = (_number(element, f"bndbox/{tag}", file, record) for tag in _CORNERS)
            if not name or x1 is None or y1 is None or x2 is None or y2 is None:
                raise UserError(
                    f"{file}, {record}: it needs a <name> and a <bndbox> with four corners. Complete or remove it."
                )
            box = (min(x1, x2), min(y1, y2), abs(x2 - x1), abs(y2 - y1))
            draft.objects.append(DraftObject(record, position, categories.setdefault(name, len(categories)), box))
    draft.categories = [DraftCategory(None, name) for name in categories]
    return draft


def _in_folder(folder: Path, split: str) -> list[Path]:
    files = Tree(folder).with_suffix(".xml")
    return [folder / file for file in files if split_named_in(file.rpartition("/")[0]) in (None, split)]


def _listed(list_file: Path, tree: Tree, problems: Problems) -> list[Path]:
    by_stem: dict[str, list[Path]] = {}
    for file in tree.with_suffix(".xml"):
        by_stem.setdefault(folded(Path(file).stem), []).append(tree.root / file)
    files = []
    for name in dict.fromkeys(read_lines(list_file, problems)):
        candidates = by_stem.get(stem_of("/".join(path_parts(name))))
        if candidates:
            files.append(max(candidates, key=lambda file: len(os.path.commonpath([file, list_file]))))
        else:
            problems.add("missing_image", f"{name} (listed in {list_file.name}, but it has no XML file)")
    return files


def _number(element: Element, path: str, file: Path, record: str) -> float | None:
    text = (element.findtext(path) or "").strip()
    # Three digits after a comma could be thousands or decimals.
    decimal = text if re.search(r",\d{3}$", text) else text.replace(",", ".")
    try:
        return float(decimal) if text else None
    except ValueError:
        raise UserError(f"{file}, {record}: {path} is {text[:40]!r}. Write a plain number, such as 120.5.") from None
