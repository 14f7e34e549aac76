import os

import pytest
from PIL import ImageEnhance

from detfit.config.compose import compose
from detfit.config.objects import overrides_for
from detfit.datasets.intake import load_dataset
from detfit.datasets.splits import fingerprinting
from detfit.datasets.splits.leaks import training_fingerprints, was_trained_on, without_trained_images
from detfit.errors import UserError
from detfit.images.fingerprints import appearance_of, copies_in, from_records
from detfit.loading.own_datasets import read_own_dataset
from detfit.loading.step_plan import images_per_epoch
from tests.datasets.splits.pictures import names, picture, write_set
from tests.helpers import load, tiny_config


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(fingerprinting, "_MOST_DECODED_IMAGES", 0)
    return request.param


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that get decoded."""
    files, decode = [], fingerprinting.decode
    monkeypatch.setattr(fingerprinting, "decode", lambda path, **more: files.append(path.name) or decode(path, **more))
    return files


def write_split(root, split, pictures, places=None):
    """Each picture's box lies in a place of its own, or in the one that `places` gives it."""
    first = {"train": 0, "val": 20, "test": 40}[split]
    boxes = {name: [(places or {}).get(name, n), 20, 30, 40] for n, name in enumerate(pictures, first)}
    write_set(root / split, pictures, "_annotations.coco.json", boxes)


def test_training_images_with_a_copy_in_another_split_are_dropped(tmp_path, size, decoded):
    train = {f"{n}.png": picture(n) for n in range(8)} | {"dog_jpg.rf.1a.png": picture(8)}
    write_split(tmp_path, "train", train)
    write_split(tmp_path, "val", {"same.png": picture(0), "half.jpg": picture(1).resize((50, 40))}, {"half.jpg": 1})
    brighter = ImageEnhance.Brightness(picture(2)).enhance(1.1)
    write_split(
        tmp_path, "test", {"3.png": picture(30), "b.jpg": brighter, "dog_jpg.rf.2b.png": picture(31)}, {"b.jpg": 2}
    )
    dataset = load(tmp_path, with_validation=True)
    assert names(dataset, "train") == {f"train/{n}.png" for n in range(3, 8)}
    assert (len(dataset.splits["val"]), len(dataset.splits["test"])) == (2, 3)
    assert dataset.problems.counts["leaked_image"] == 4
    assert size == "small" or sorted(decoded) == ["1.png", "2.png", "b.jpg", "half.jpg"]
    assert len(load(tmp_path, "data.leaked_images=keep", with_validation=True).splits["train"]) == 9


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_a_validation_split_that_is_the_training_split_is_refused(tmp_path, suffix):
    write_split(tmp_path, "train", {f"{n}.png": picture(n) for n in range(3)})
    write_split(tmp_path, "val", {f"v{n}.{suffix}": picture(n) for n in range(3)})
    with pytest.raises(UserError, match=r"Every labelled training image has a copy.*data\.leaked_images=keep"):
        load(tmp_path, with_validation=True)


def test_a_source_that_is_all_copies_is_not_drawn_from(tmp_path):
    write_split(tmp_path / "a", "train", {"0.png": picture(0)})
    write_split(tmp_path / "a", "val", {"1.png": picture(1)})
    write_split(tmp_path / "b", "train", {"2.png": picture(2), "3.png": picture(3)})
    write_split(tmp_path / "b", "val", {"4.png": picture(0)})
    train = load_dataset(compose(["data.sources=[{root:a},{root:b}]"]).config.data, read_own=read_own_dataset).splits[
        "train"
    ]
    assert images_per_epoch(train) == [2] and train.path(0) == tmp_path / "b/train/2.png"


def test_a_picture_is_decoded_once_and_again_when_its_file_changes(tmp_path, decoded):
    write_split(tmp_path, "train", {f"{n}.bmp": picture(n) for n in range(3)})
    write_split(tmp_path, "val", {"v.bmp": picture(9)})
    training_fingerprints(load(tmp_path, with_validation=True))
    assert len(load(tmp_path, with_validation=True).splits["train"]) == 3 and len(decoded) == 4
    before = (tmp_path / "val/v.bmp").stat()
    picture(0).save(tmp_path / "val/v.bmp")
    os.utime(tmp_path / "val/v.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len(load(tmp_path, with_validation=True).splits["train"]) == 2 and decoded[4:] == ["v.bmp"]


def test_fingerprints_know_an_image_under_any_name_and_add_up(tmp_path, size):
    first = load(write_set(tmp_path / "a", {f"{n}.png": picture(n) for n in range(3)}))
    second = load(write_set(tmp_path / "b", {f"{n}.png": picture(n) for n in range(2, 5)}))
    trained_on = training_fingerprints(second, training_fingerprints(first))
    assert len(trained_on) == 5 and trained_on == training_fingerprints(first, trained_on)
    others = {"x/a.png": picture(0), "b.png": picture(4), "c.jpg": picture(1), "0.png": picture(7)}
    split = load(write_set(tmp_path / "c", others)).splits["train"]
    assert was_trained_on(split, trained_on).tolist() == [True, True, size == "small", False]


def test_stored_fingerprints_keep_their_meaning():
    stored = bytes.fromhex(
        "e4e68b7a0fa88ed6abac49cef90eeccebffae0bcaaf4d8820400277c550a17423dbd3a3f04452746224ad0c37436413e"
        "d03fa53d87c8974840c5c2bd08c40acafac2134920c42d46ca3defbfb6bfc4b926bf19be9245e0c50e47164512bf373f"
    )
    records = [bytes([number]) * 8 + appearance_of(picture(number)) for number in (1, 2, 3)]
    assert copies_in(from_records(records), from_records([b"\xff" * 8 + stored])) == {0: 0}


def test_validation_leaves_out_what_an_earlier_model_was_trained_on(tmp_path):
    trained_on = training_fingerprints(load(write_set(tmp_path / "a", {f"{n}.png": picture(n) for n in range(3)})))
    write_split(tmp_path / "b", "train", {"t.png": picture(5)})
    write_split(tmp_path / "b", "val", {"old.jpg": picture(1), "new.png": picture(6)})
    dataset, config = load(tmp_path / "b"), tiny_config().data
    assert names(without_trained_images(dataset, trained_on, config), "val") == {"val/new.png"}
    write_split(tmp_path / "b", "val", {"old.jpg": picture(1)})
    with pytest.raises(UserError, match="trained on every labelled validation image"):
        without_trained_images(load(tmp_path / "b"), trained_on, config)


def test_a_users_own_dataset_is_known_by_its_pixels_and_read_once(tmp_path):
    class Pictures:
        def __init__(self, seeds):
            self.seeds = seeds

        def __len__(self):
            return len(self.seeds)

        def __getitem__(self, index):
            with (tmp_path / "reads").open("a") as log:
                log.write(f"{self.seeds[index]} ")
            return picture(self.seeds[index]), {"boxes": [[9, 9, 60, 60]], "labels": [1]}

    with overrides_for({"data": {"train": Pictures(range(8)), "val": Pictures([0, 20, 21])}}) as overrides:
        dataset = load_dataset(compose(overrides).config.data, read_own=read_own_dataset)
        trained_on = training_fingerprints(dataset)
    assert len(dataset.splits["train"]) == 7 and (tmp_path / "reads").read_text().split().count("7") == 1
    files = load(write_set(tmp_path / "files", {f"{n}.png": picture(n) for n in (0, 5, 20)})).splits["train"]
    assert was_trained_on(files, trained_on).tolist() == [False, True, False]
