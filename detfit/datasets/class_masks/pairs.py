"""Which pictures are class masks, which image each belongs to, and which split."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from detfit.config.data import Source
from detfit.datasets.formats.lists import listed_splits
from detfit.datasets.formats.mask_files import Mask
from detfit.datasets.formats.names import SPLITS, folded, folder_of, path_parts, split_named_in, stem_of, words
from detfit.datasets.formats.split_files import given_path
from detfit.datasets.formats.tree import Tree
from detfit.datasets.problems import Problems
from detfit.errors import UserError

_MASK = (
    "masks?|labels?|lbls?|annotations?|annots?|annos?|anns?|gtfine|gtcoarse|gts?|(?:ground_?)?truths?|"
    "segmentations?|segmaps?|segs?|semantics?|semseg|targets?|trimaps?"
)
_IMAGE = "images?|imgs?|photos?|leftimg8bit"
_SPLIT = "(?:train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)?"
_MASK_WORD, _IMAGE_WORD = re.compile(f"{_SPLIT}(?:{_MASK})|[a-z]+annot|classes"), re.compile(f"{_SPLIT}(?:{_IMAGE})")
_MASK_IN_NAME = re.compile(f"(?<![a-z])(?:{_MASK})(?![a-z])|_l$")
_MASK_AFFIX = re.compile(f"^(?:{_MASK})(?![a-z])[ _.-]?|[ _.-]?(?:{_MASK})$|_l$")
_IMAGE_AFFIX = re.compile(f"^(?:{_IMAGE})(?![a-z])[ _.-]?|[ _.-]?(?:{_IMAGE})$|[_-](?:sat|rgb)$")

_NO_CLASSES = re.compile(
    "instance|panoptic|overlay|preview|visuali|predict|depth|objects?(?![a-z])|(?<![a-z])(inst|vi[sz]|preds?)(?![a-z])"
)
_FOR_THE_EYE = re.compile("colou?r|rgb|human")
_SURELY_CLASSES = re.compile("class|semantic|labelid|index|machine|(?<![a-z])ids?(?![a-z])")
_MOST_NAMESAKES = 100
_SAMPLED_MASKS = 8
_MOST_VALUES_OF_A_DRAWING = 32


class Pair(NamedTuple):
    """Paths as the tree has them."""

    image: str
    mask: str
    ending: str = ""  # what the mask's name adds to the image's: `_gtfine_color`

    @property
    def own_folders(self) -> list[str]:
        """The names on the mask's path that the image's lacks."""
        return [name for name in path_parts(folder_of(self.mask)) if name not in path_parts(self.image)]

    @property
    def description(self) -> str:
        return folded("/".join([*self.own_folders, self.ending]))


def find_pairs(source: Source, tree: Tree, problems: Problems) -> dict[str, list[Pair]]:
    """By split, or nothing if the source has no class masks. Explicit paths count as they do in `find_layout`."""
    named_masks, named_images = (_named_pictures(source, key, tree) for key in ("annotations", "images"))
    if not all(named_masks.values()):  # a file or a folder in another format
        return {}
    pictures = list(dict.fromkeys([*tree.images, *(file for own in named_images.values() for file in own)]))
    all_named = {file for own in named_masks.values() for file in own}
    by_split = {}
    if "train" not in named_masks:
        pairs = _recognised([file for file in pictures if file not in all_named], tree, problems)
        if source.format or not _has_a_folder_for_each_class(pairs, tree):
            by_split = _divided(pairs, tree)
    for split in named_images.keys() - named_masks.keys():
        if split not in by_split:
            return {}
        by_split[split] = _chosen([pair.mask for pair in by_split[split]], named_images[split], problems)
    for split, masks in named_masks.items():
        others = [file for file in pictures if file not in all_named and not _in_mask_folder(file, tree)]
        images = named_images.get(split, others)
        by_split[split] = _recognised(masks, tree, problems) or _chosen(masks, images, problems)
        if not by_split[split]:
            return {}
    return {split: by_split[split] for split in SPLITS if by_split.get(split)}


def _named_pictures(source: Source, key: str, tree: Tree) -> dict[str, list[str]]:
    paths = {split: given_path(tree.root, getattr(getattr(source, split), key), split, key) for split in SPLITS}
    return {
        split: [tree.relative(path / file) for file in Tree(path).images] if path.is_dir() else []
        for split, path in paths.items()
        if path
    }


def _recognised(pictures: Sequence[str], tree: Tree, problems: Problems) -> list[Pair]:
    """Masks are told by their folder, or else by their own names or their file type."""
    for in_folder in (_in_mask_folder, _in_mask_folder_by_any_word):
        masks = [file for file in pictures if in_folder(file, tree)]
        images = [file for file in pictures if not in_folder(file, tree)]
        if pairs := _chosen(masks, images, problems):
            return pairs
    marked = [file for file in pictures if _MASK_IN_NAME.search(stem_of(file))]
    return _chosen(marked, pictures, problems, by_name=True) or _beside_jpegs(pictures, tree)


def _beside_jpegs(pictures: Sequence[str], tree: Tree) -> list[Pair]:
    """`a.png` beside `a.jpg`, unless it is the same photograph."""
    jpegs = {file.rpartition(".")[0]: file for file in pictures if _is_jpeg(file)}
    pairs = [Pair(jpegs[file[:-4]], file) for file in pictures if file.lower().endswith(".png") and file[:-4] in jpegs]
    return pairs if _have_few_values(pairs, tree, _MOST_VALUES_OF_A_DRAWING) else []


def _have_few_values(pairs: Sequence[Pair], tree: Tree, most: int) -> bool:
    with suppress(UserError):
        return all(len(set(Mask.read(tree.root / pair.mask).values)) <= most for pair in pairs[:_SAMPLED_MASKS])
    return False


def _in_mask_folder(file: str, tree: Tree) -> bool:
    """The later word counts: `mask_set/images` holds images, and `images/masks` masks."""
    return _telling_word(folder_of(file).removeprefix(tree.common_folder)) == "mask"


def _in_mask_folder_by_any_word(file: str, tree: Tree) -> bool:
    """As in `mask_images`."""
    return bool({"mask", "masks", "label", "labels", "gt"}.intersection(words(folder_of(file).rpartition("/")[2])))


@lru_cache(maxsize=4096)
def _telling_word(folder: str) -> str:
    for word in words(folder)[::-1]:
        if _MASK_WORD.fullmatch(word) or _IMAGE_WORD.fullmatch(word):
            return "mask" if _MASK_WORD.fullmatch(word) else "image"
    return ""


def _chosen(masks: Sequence[str], images: Sequence[str], problems: Problems, by_name: bool = False) -> list[Pair]:
    """One mask for each image. Of several kinds, such as Cityscapes' labelIds and color, all are of the best."""
    finder = _ImageFinder(images, by_name)
    matches = {mask: finder.pair(mask) for mask in sorted(masks, key=_is_jpeg)}
    usable = [pair for pair in matches.values() if pair and not _NO_CLASSES.search(pair.description)]
    best = min(map(_rank, usable), default=None)
    series: dict[tuple[str, str], dict[str, Pair]] = defaultdict(dict)
    for pair in usable:
        if _rank(pair) == best:
            series[folder_of(pair.mask), pair.ending].setdefault(pair.image, pair)
    taken: dict[str, Pair] = {}
    endings: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for (folder, ending), pairs in sorted(series.items()):
        if rival := next((pair for image, pair in pairs.items() if image in taken), None):
            first = taken[rival.image].mask
            # SegmentationClassAug lies beside SegmentationClass.
            is_derived = folder != folder_of(first) and folder.startswith(folder_of(first))
            problems.add("other_masks" if is_derived else "several_masks", f"{rival.mask}, beside {first}")
        else:
            taken |= pairs
            endings[folder] += (ending,)
    for mask, match in matches.items() if taken else ():
        if match is None and mask not in taken and not _NO_CLASSES.search(stem_of(mask)):
            if stem_of(mask).endswith(endings[folder_of(mask)]):
                problems.add("missing_image", f"{mask} (a mask without an image)")
            elif not endings[folder_of(mask)] and not by_name and not _NO_CLASSES.search(folded(mask)):
                problems.add("unread_file", f"{mask} has no image")
    return list(taken.values())


def _is_jpeg(file: str) -> bool:
    return file.lower().endswith((".jpg", ".jpeg"))


def _rank(pair: Pair) -> tuple[bool, ...]:
    """The lowest is read."""
    text = pair.description
    has_unknown_ending = bool(pair.ending) and not _MASK_IN_NAME.search(pair.ending)
    is_unsure = not _SURELY_CLASSES.search(text)
    return "coarse" in text, bool(_FOR_THE_EYE.search(text)), "trainid" not in text, is_unsure, has_unknown_ending


class _ImageFinder:
    """With `by_name`, masks lie among the images, and only their names set them apart."""

    def __init__(self, images: Sequence[str], by_name: bool) -> None:
        self._by_name = by_name
        self._by_key: dict[str, list[str]] = defaultdict(list)
        self._by_place: dict[tuple[str, frozenset[str]], list[str]] = defaultdict(list)
        for image in images:
            for key in {stem_of(image), _IMAGE_AFFIX.sub("", stem_of(image))}:
                self._by_key[key].append(image)
                self._by_place[key, _place(folder_of(image))].append(image)

    def pair(self, mask: str) -> Pair | None:
        place = _place(folder_of(mask))
        for key, ending in _keys(stem_of(stem_of(mask))):
            if self._by_name and not _MASK_IN_NAME.search(ending):
                continue
            images = self._by_place.get((key, place), [])
            if not images and key and len(self._by_key.get(key, ())) <= _MOST_NAMESAKES:
                images = [image for image in self._by_key.get(key, ()) if _splits_agree(image, mask)]
            if images:
                ranked = sorted((_likeness(image, key, place), image) for image in images)
                is_tied = len(ranked) > 1 and ranked[-1][0] == ranked[-2][0]
                is_prefix = stem_of(mask).startswith(ending)
                return None if is_tied else Pair(ranked[-1][1], mask, "" if is_prefix else ending)
        return None


def _keys(stem: str) -> Iterator[tuple[str, str]]:
    """What a mask's image may be called, the likeliest first, each with the rest of the mask's name."""
    yield stem, ""
    if affix := _MASK_AFFIX.search(stem):
        yield stem[: affix.start()] + stem[affix.end() :], affix[0]
    for separator in list(re.finditer("[ _.-]", stem))[::-1]:
        if re.search("[a-z]", ending := stem[separator.start() :]):  # a number would make it another image's
            yield stem[: separator.start()], ending


@lru_cache(maxsize=4096)
def _place(folder: str) -> frozenset[str]:
    """What a path says besides whether it holds images or masks: `train/city_2/masks` gives train, city and 2."""
    tokens = [token.lower() for token in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\dA-Za-z_]+", folder)]
    named = {split_named_in(token) or token for token in tokens}
    return frozenset(token for token in named if not _telling_word(token))


def _splits_agree(image: str, mask: str) -> bool:
    return len({split_named_in(folder_of(image)), split_named_in(folder_of(mask))} - {None}) < 2


def _likeness(image: str, key: str, place: frozenset[str]) -> tuple[int, ...]:
    folder = folder_of(image)
    own, is_picture = _place(folder), not _NO_CLASSES.search(folded(folder))
    return len(own & place), is_picture, _telling_word(folder) == "image", -len(own - place), stem_of(image) == key


def _has_a_folder_for_each_class(pairs: Sequence[Pair], tree: Tree) -> bool:
    """Binary masks in `masks/cat/` and `masks/dog/` are for the reader of instance masks."""
    folders = {folder_of(mask) for mask in tree.images if _in_mask_folder(mask, tree)}
    image_folders = {name for folder in tree.stems_by_folder.keys() - folders for name in path_parts(folder)}
    names = {folder.rpartition("/")[2] for folder in folders} - image_folders
    names = {name for name in names if not (_telling_word(name) or split_named_in(name))}
    is_used = any(folder_of(pair.mask).rpartition("/")[2] in names for pair in pairs)
    return len(names) > 1 and is_used and _have_few_values(pairs, tree, 2)


def _divided(pairs: Sequence[Pair], tree: Tree) -> dict[str, list[Pair]]:
    """By the names of the folders, and then by lists of images."""
    splits = [split_named_in(folder_of(mask)) or split_named_in(folder_of(image)) for image, mask, _ in pairs]
    lists = tree.with_suffix(".txt")
    # Pascal VOC divides its images in another way for each task.
    lists = [file for file in lists if "imagesets/segmentation/" in file.lower()] or lists
    undecided = [pair.image for pair, split in zip(pairs, splits, strict=True) if split in (None, "train")]
    listed = listed_splits(Tree(tree.root, [*lists, *undecided]), set(filter(None, splits)), _first_name)
    by_split: dict[str, list[Pair]] = {}
    for pair, split in zip(pairs, splits, strict=True):
        by_split.setdefault(listed.get(pair.image) or split or "train", []).append(pair)
    return by_split


def _first_name(line: str) -> str:
    """A line may name the mask after the image."""
    found = re.match(r"(.+?\.[A-Za-z]{3,4})[\s,;]+\S", line)
    return found[1] if found else line
