"""Text files such as `val.txt`, which set some images of one annotation set apart, whatever its format."""

from collections.abc import Callable, Collection

from detfit.datasets.formats.documents import read_head, read_lines
from detfit.datasets.formats.names import image_stem, path_parts, split_named_in, stem_of, without_credentials
from detfit.datasets.formats.search import ImageSearch
from detfit.datasets.formats.tree import Tree
from detfit.datasets.problems import Problems


def listed_splits(tree: Tree, annotated: Collection[str], name_in: Callable[[str], str] = str) -> dict[str, str]:
    """The split of each image that is listed for one without annotations of its own, and not for training too."""
    lists = [
        (file, split)
        for file in tree.with_suffix(".txt")
        if image_stem(file) not in tree.images_by_stem and (split := split_named_in(file.rpartition("/")[2]))
        if (split == "train" or split not in annotated) and _lists_images(file, tree, name_in)
    ]
    if all(split == "train" for _, split in lists):
        return {}
    splits: dict[str, str] = {}
    for file, split in sorted(lists, key=lambda pair: ("test", "val", "train").index(pair[1])):
        names = [without_credentials(name_in(line)) for line in read_lines(tree.root / file, Problems())]
        search = ImageSearch(tree, split, tree.place_of(tree.root / file), annotated)
        splits |= {image: split for image, _ in search.find(names) if image}
    return {image: split for image, split in splits.items() if split != "train"}


def _lists_images(file: str, tree: Tree, name_in: Callable[[str], str]) -> bool:
    lines = read_head(tree.root / file).splitlines()[:20]
    return any(stem_of("/".join(path_parts(name_in(line)))) in tree.images_by_stem for line in lines)
