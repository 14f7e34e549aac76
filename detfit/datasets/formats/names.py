"""What the names of files and folders say about their content."""

import re
import unicodedata
from functools import lru_cache
from itertools import takewhile
from urllib.parse import urlsplit, urlunsplit

from detfit.images.decoding import SUFFIXES

SPLITS = ("train", "val", "test")

_SPLIT_WORDS = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val",
    "test": "test", "testing": "test",
}  # fmt: skip
_RARER_SPLIT_WORDS = _SPLIT_WORDS | dict.fromkeys(("eval", "evaluation", "validate", "dev", "holdout"), "val")
_COLLECTION = re.compile(r"((data)?set|data|split|im(age|g)s?|labels?|masks?|ann(otation|ot|o)?s?)$")
_DERIVED = re.compile(
    r"(mask|preview|thumb|thumbnail|overlay|plot|run|result|output|pred|predict|prediction|visuali[sz]ation)s?"
    r"|vis|viz|visuali[sz]ed|drawn|debug|segmentation|wandb"
)


@lru_cache(maxsize=4096)
def split_named_in(relative_path: str) -> str | None:
    """The split that the innermost part of a path speaks of: `instances_val2017.json` and `valset` give val."""
    parts = path_parts(relative_path)[::-1]
    plain = [{_SPLIT_WORDS.get(word) for word in re.findall("[a-z]+", part.lower())} for part in parts]
    joined = [{_RARER_SPLIT_WORDS.get(_COLLECTION.sub("", word)) for word in words(part)} for part in parts]
    return next((splits.pop() for found in plain + joined if len(splits := found - {None}) == 1), None)


def is_split_name(name: str) -> bool:
    """`valid` or `test2017`, and not `test_project`."""
    return "".join(words(name)) in _SPLIT_WORDS


def mentions_test(path: str) -> bool:
    """Also inside a longer word, where it is too unsure to name a split."""
    return re.search("(?<!la)(?<!con)test", path, re.IGNORECASE) is not None


def is_derived(folder: str) -> bool:
    """Whether the name suggests pictures that were made from the images, such as masks, previews and plots."""
    return any(map(_DERIVED.fullmatch, words(folder)))


def words(name: str) -> list[str]:
    """`JPEGImages/train_2` gives jpeg, images and train."""
    return [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def path_parts(written: str) -> list[str]:
    """The names in a path from any operating system."""
    return [part for part in written.strip().replace("\\", "/").split("/") if part not in ("", ".", "..")]


def is_image(name: str) -> bool:
    return name.lower().endswith(tuple(SUFFIXES))


def without_credentials(name: str) -> str:
    """A URL without its user info and its query, where a signature would be. Any other name stays as it is."""
    if "?" not in name and "@" not in name:
        return name
    try:
        url = urlsplit(name.strip())
        _ = url.port
    except ValueError:  # a password with a bracket, a slash or the like, which should have been escaped
        return name.rpartition("@")[2].partition("?")[0]
    names_image = is_image(url.path)
    if not (url.netloc or names_image or "=" in url.query):
        return name  # a file with a question mark in its name
    # Label Studio's local files are `/data/local-files/?d=name`, and other servers name the file there too.
    files = [pair for pair in url.query.split("&") if is_image(pair)]
    query = "" if names_image else "&".join(files[:1])
    return urlunsplit((url.scheme, url.netloc.rpartition("@")[2], url.path, query, "" if url.query else url.fragment))


def shared_folders(file: str, written: str) -> int:
    """How many of the innermost folders are the same."""
    ours, theirs = (path_parts(folded(path))[-2::-1] for path in (file, written))
    return sum(takewhile(bool, map(str.__eq__, ours, theirs)))


def folder_of(file: str) -> str:
    return file.rpartition("/")[0]


def folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def stem_of(file: str) -> str:
    """A file's name without its folder and its image extension, ignoring letter case."""
    name = folded(file.rpartition("/")[2])
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix in SUFFIXES else name


def image_stem(annotation_file: str) -> str:
    """The stem of the image that `a.xml` or `a.jpg.xml` is named after."""
    return stem_of(annotation_file.rpartition(".")[0])
