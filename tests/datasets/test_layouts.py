"""Recognising formats and splits, YOLO and VOC, holding out, and combining."""

import json
import shlex
import time
from contextlib import nullcontext

import numpy as np
import pytest

from detfit.config.compose import compose
from detfit.datasets.formats import documents
from detfit.datasets.intake import load_dataset
from detfit.datasets.splits.groups import source_image
from detfit.errors import UserError
from detfit.loading.flip_pairs import require_safe_flips
from tests.helpers import coco, load, tiny_config, write_coco, write_image, write_text

VOC = """<?xml version="1.0" encoding="{encoding}"?>
<annotation><filename>{file}</filename><size><width>100</width><height>80</height></size>
<object><name>{name}</name><bndbox><xmin>10</xmin><ymin>20.0</ymin><xmax>40</xmax><ymax>60</ymax></bndbox>
<part><name>paw</name><bndbox><xmin>1</xmin><ymin>2</ymin><xmax>3</xmax><ymax>4</ymax></bndbox></part></object>
</annotation>"""
ROW = "0 0.25 0.5 0.3 0.5"


def write_voc(root, stem="1", folder="Annotations", images="JPEGImages", name="cat", encoding="utf-8", file=None):
    write_image(root / images / f"{stem}.jpg")
    write_text(
        root / folder / f"{stem}.xml", VOC.format(file=file or f"{stem}.jpg", name=name, encoding=encoding), encoding
    )
    return root


def write_yolo(root, rows=ROW, names="[cat]", encoding="utf-8", train="images"):
    write_image(root / "images/1.jpg")
    write_text(root / "labels/1.txt", rows, encoding)
    write_text(root / "data.yaml", f"train: {train}\nnames: {names}\n", encoding)
    return root


def files(dataset):
    return {name: [split.name(position) for position in range(len(split))] for name, split in dataset.splits.items()}


def test_one_dataset_as_coco_yolo_and_voc_gives_the_same_boxes(tmp_path):
    for write in (write_coco, write_yolo, write_voc):
        dataset = load(write(tmp_path / write.__name__))
        split = dataset.splits["train"]
        assert (dataset.classes, split.size(0), split.image_id(0), dataset.problems.counts) == (
            ("cat",),
            (80, 100),
            1,
            {},
        )
        np.testing.assert_allclose(split.objects.boxes, [[10, 20, 30, 40]])


@pytest.mark.parametrize(
    ("annotations", "images"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),
        ("{}/_annotations.coco.json", "{}"),
        ("{}/labels.json", "{}/data"),
        ("{}/annotations/instances_default.json", "{}/images"),
        ("annotations/instances_{}.json", "images/{}"),
        ("export/{}.json", "export/{}"),
    ],
)
def test_coco_layouts(tmp_path, annotations, images):
    words = {"train": "Train", "val": "valid", "test": "test"}
    for word in words.values():
        write_coco(tmp_path, file=annotations.format(word), folder=images.format(word))
    write_coco(tmp_path, file="annotations/captions_train2017.json", folder=images.format("Train"))
    assert files(load(tmp_path)) == {split: [f"{images.format(word)}/1.jpg"] for split, word in words.items()}


@pytest.mark.parametrize("file", ["result.json", "annotations/instances_default.json", "trainval.json"])
def test_a_single_annotation_set_is_train(tmp_path, file):
    assert files(load(write_coco(tmp_path, file=file))) == {"train": ["images/1.jpg"]}


@pytest.mark.parametrize("second", [write_yolo, lambda root: write_coco(root, file="other set.json")])
def test_two_readings_are_both_listed_and_either_remedy_works(tmp_path, second):
    second(write_coco(tmp_path))
    with pytest.raises(UserError, match="more than one way") as caught:
        load(tmp_path)
    remedies = str(caught.value).splitlines()[1:]
    assert len(remedies) == 2
    for remedy in remedies:
        assert load(tmp_path, *shlex.split(remedy)).splits["train"].counts()["instances"] == 1


def test_a_file_that_was_not_recognised_is_named(tmp_path):
    write_text(tmp_path / "export.json", "")
    with pytest.raises(UserError, match=r"export\.json is empty"):
        load(tmp_path)


def test_explicit_paths_override_the_guess(tmp_path):
    write_coco(tmp_path, file="train.json", folder="train")
    write_coco(tmp_path, coco([{}, {}]), "extra/b.json", "extra/pictures")
    dataset = load(tmp_path, "data.val.annotations=extra/b.json", "data.val.images=extra/pictures")
    assert files(dataset) == {"train": ["train/1.jpg"], "val": ["extra/pictures/1.jpg"]}


@pytest.mark.parametrize(("root", "complaint"), [("nowhere", "does not exist"), (".", "No annotations were found")])
def test_no_dataset(root, complaint):
    with pytest.raises(UserError, match=complaint):
        load(root)


@pytest.mark.parametrize(
    ("rows", "encoding"),
    [
        (f"\r\n{ROW} \r\n\r\n", "utf-8-sig"),
        (ROW.replace(" ", "\t"), "utf-16"),
        ("0.0 0,25 0,5 0,3 5e-1", "utf-8"),
        (ROW.replace(" ", ","), "utf-8"),
        ("0 0.1 0.25 0.4 0.25 0.4 0.75 0.1 0.75", "utf-8"),
    ],
)
def test_yolo_rows(tmp_path, rows, encoding):
    dataset = load(write_yolo(tmp_path, rows, "{0: no, 3: 007, 4: été}", encoding))
    assert (dataset.classes, dataset.category_ids) == (("no", "007", "été"), [0, 3, 4])
    objects = dataset.splits["train"].objects
    np.testing.assert_allclose(objects.boxes, [[10, 20, 30, 40]])
    assert objects.has_mask.tolist() == [len(rows.split()) == 9]


@pytest.mark.parametrize(
    "train", ["../images", "/content/set/images", r"C:\set\images", "[images]", "IMAGES", "list.txt"]
)
def test_yolo_paths(tmp_path, train):
    root = write_yolo(tmp_path / "set", train=train)
    write_text(root / "list.txt", "data/images/1.jpg\n")
    assert load(root).splits["train"].counts() == {"images": 1, "instances": 1, "negatives": 0}


def test_yolo_with_classes_txt_a_negative_and_labels_without_an_image(tmp_path):
    for split in ("train", "val"):
        write_image(tmp_path / f"images/{split}/a.jpg")
        write_text(tmp_path / f"labels/{split}/a.txt", ROW)
    write_image(tmp_path / "images/train/b.jpg")
    write_text(tmp_path / "labels/train/c.txt", ROW)
    write_text(tmp_path / "classes.txt", "cat\n")
    dataset = load(tmp_path)
    assert dataset.splits["train"].counts() == {"images": 2, "instances": 1, "negatives": 1}
    assert dataset.problems.counts == {"missing_labels": 1, "missing_image": 1}


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("3 .5 .5 .1 .1", "class 3 is not"),
        ("0 50 40 30 20", "look like pixels"),
        (f"{ROW} 0.9", "6 numbers"),
        ("cat 1 1 1 1", "not a row"),
    ],
)
def test_bad_yolo_rows_are_refused_by_line(tmp_path, row, complaint):
    with pytest.raises(UserError, match=f"1.txt, line 2: .*{complaint}"):
        load(write_yolo(tmp_path, f"{ROW}\n{row}"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "gbk", "Shift_JIS"])
def test_voc_encodings_and_a_stale_filename(tmp_path, encoding):
    dataset = load(write_voc(tmp_path, name="猫", encoding=encoding, file="old name.jpg"))
    assert (dataset.classes, files(dataset)) == (("猫",), {"train": ["JPEGImages/1.jpg"]})


@pytest.mark.parametrize(
    ("names", "encoding"), [("señal, été, cœur", "cp1252"), ("Käfer", "cp1252"), ("行人, 汽车, 自行车", "gbk")]
)
def test_names_in_a_legacy_encoding_are_read_and_the_guess_is_named(tmp_path, names, encoding):
    dataset = load(write_yolo(tmp_path, names=f"[{names}]", encoding=encoding))
    assert dataset.classes == tuple(names.split(", "))
    assert f"data.yaml ({'GB18030' if encoding == 'gbk' else 'Windows-1252'})" in dataset.problems.lines()[0]


def test_voc_splits_from_lists_or_folders(tmp_path):
    for stem, split in (("a", "train"), ("b", "val")):
        write_voc(tmp_path / "lists", stem)
        write_text(tmp_path / f"lists/ImageSets/Main/{split}.txt", f"{stem}\r\n")
        write_voc(tmp_path / "folders", "x", folder=split, images=split)
    write_text(tmp_path / "lists/ImageSets/Main/trainval.txt", "a\nb\n")
    assert files(load(tmp_path / "lists")) == {"train": ["JPEGImages/a.jpg"], "val": ["JPEGImages/b.jpg"]}
    assert files(load(tmp_path / "folders")) == {"train": ["train/x.jpg"], "val": ["val/x.jpg"]}


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        ("a.xml", '<!DOCTYPE a [<!ENTITY e "x">]><annotation>&e;</annotation>', "entities"),
        ("a.xml", "<annotation>" + "<a>" * 10**5, "nested"),
        ("a.json", '{"images": [], "x": ' + "[" * 10**6, "nested"),
        ("a.json", '{"images": [{"id": 1},', "not valid JSON"),
        ("a.yaml", "names: " + "[" * 10**5, "nested"),
        ("a.yaml", "names: !!python/object/apply:os.mkdir [[made]]", "no usable class names"),
        (
            "a.yaml",
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30)) + "names: *a30",
            "no usable",
        ),
    ],
    ids=range(7),
)
def test_hostile_documents_are_refused_quickly(tmp_path, file, text, complaint):
    write_text(tmp_path / file, text)
    started = time.process_time()
    with pytest.raises(UserError, match=complaint):
        load(tmp_path)
    assert time.process_time() - started < 5
    assert not (tmp_path / "made").exists()


def test_a_file_over_the_size_limit_is_not_read(tmp_path):
    with (write_coco(tmp_path) / "annotations.json").open("ab") as file:
        file.truncate(documents.MAX_JSON_BYTES + 1)
    with pytest.raises(UserError, match="larger than the limit of 4096 MiB"):
        load(tmp_path)


def test_the_holdout_goes_by_source_image_whatever_the_seed_and_never_takes_from_test(tmp_path):
    names = [f"photo{source}_jpg.rf.{copy}.jpg" for source in range(20) for copy in "ab"]
    content = coco([{"image_id": n} for n in range(1, 41)], [{"file_name": name} for name in names])
    write_text(tmp_path / "train/a.json", json.dumps(content))
    for number, name in enumerate(names, 2):
        write_image(tmp_path / "train" / name, seed=number)
    write_coco(tmp_path, file="test/a.json", folder="test")
    first, second = (files(load(tmp_path, f"seed={seed}", with_validation=True)) for seed in (0, 1))
    assert first == second
    assert first["test"] == ["test/1.jpg"]
    assert sorted(first["train"] + first["val"]) == sorted(f"train/{name}" for name in names)
    assert 2 <= len(first["val"]) <= 16
    assert not set(map(source_image, first["train"])) & set(map(source_image, first["val"]))


def test_sources_of_any_format_merge_their_classes_by_name(tmp_path):
    write_coco(tmp_path / "a", categories=[{"id": 1, "name": "dog"}, {"id": 5, "name": "cat"}])
    write_yolo(tmp_path / "b", names="[cat, bird]")
    write_voc(tmp_path / "c", name="bird")
    dataset = load_dataset(compose(["data.sources=[{root:a},{root:b},{root:c}]"]).config.data, with_validation=False)
    split = dataset.splits["train"]
    assert dataset.classes == ("dog", "cat", "bird")
    assert (split.objects.images.tolist(), split.objects.labels.tolist()) == ([0, 1, 2], [0, 1, 2])
    assert [source.category_ids[1] for source in split.sources[:2]] == [5, 0]


def test_choosing_classes_keeps_the_other_images_as_negatives(shapes):
    dataset = load(shapes, "data.classes=[triangle,disc]")
    whole = load(shapes).splits["train"]
    assert (dataset.classes, dataset.category_ids, len(dataset.splits["train"])) == (("triangle", "disc"), [9, 2], 14)
    assert (
        np.bincount(dataset.splits["train"].objects.labels).tolist()
        == np.bincount(whole.objects.labels)[[2, 0]].tolist()
    )
    with pytest.raises(UserError, match=r"'circle'.*disc, square, triangle"):
        load(shapes, "data.classes=[circle]")


@pytest.mark.parametrize(
    ("classes", "settings", "refused"),
    [
        (["left_hand", "right_hand"], [], True),
        (["TurnLeft"], [], True),
        (["turn_l", "turn_r"], [], True),
        (["lefthand", "righthand"], [], True),
        (["copyright", "size_l", "left_right_lane"], [], False),
        (["left_hand", "right_hand"], ["augment.flip=0"], False),
        (["TurnLeft"], ["data.ignore_problems=[sided_classes]"], False),
        (["left_hand", "right_hand"], ["augment.flip_pairs=[[left_hand,right_hand]]"], False),
    ],
)
def test_sided_classes_are_not_flipped_under_their_own_label(classes, settings, refused):
    with pytest.raises(UserError, match=r"augment\.flip_pairs") if refused else nullcontext():
        require_safe_flips(classes, tiny_config("augment=flip", *settings))


def test_a_class_without_a_name_is_called_by_its_number(tmp_path):
    assert load(write_yolo(tmp_path, names="{0: cat, 1: , 2: ' '}")).classes == ("cat", "1", "2")
