"""Names of images and classes as they arrive: as URLs, in other code pages, in other spellings, or more than once."""

import json
import time
import zipfile
from pathlib import Path

import pytest

from detfit.config.compose import compose
from detfit.datasets.formats.names import without_credentials
from detfit.datasets.formats.search import ImageSearch
from detfit.datasets.formats.tree import Tree
from detfit.datasets.intake import announce, load_dataset
from detfit.errors import UserError
from tests.datasets.exports import export, labelme_file, objects_by_image, points, write_json
from tests.datasets.test_formats import BOX, TEXT_FORMATS, assert_is_the_scene
from tests.datasets.test_layouts import ROW, files, write_voc, write_yolo
from tests.datasets.test_masks import APART, OUTER, as_labelme
from tests.helpers import coco, load, write_coco, write_image, write_text


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ("https://me@example.test:SECRET@example.test/a.jpg?sig=SECRET/x.png#SECRET", "https://example.test/a.jpg"),
        ("https://me:SEC/RET@example.test/a.jpg?sig=SECRET", "example.test/a.jpg"),
        ("/data/local-files/?d=set/a.jpg&token=SECRET", "/data/local-files/?d=set/a.jpg"),
        ("https://example.test/get?sig=SECRET", "https://example.test/get"),
        ("a.jpg?SECRET", "a.jpg"),
        *((name, name) for name in ("what?.jpg", "icon@2x.png", r"C:\me@work\a#1.jpg", "s3://set/icon@2x#1.png")),
    ],
)
def test_a_url_loses_its_credentials_and_other_names_stay(written, kept):
    assert without_credentials(written) == kept


@pytest.mark.parametrize("name", [name for name in TEXT_FORMATS if name != "yolo"] + ["list"])
def test_no_signature_reaches_a_name_an_id_or_a_problem(tmp_path, name):
    export(tmp_path, "yolo" if name == "list" else name)
    if name == "list":
        write_text(tmp_path / "train.txt", "a.jpg\nb.jpg\nc.jpg")
    for file in (file for file in tmp_path.rglob("*.*") if file.suffix != ".jpg"):
        text = file.read_text().replace("/data/upload/3/0badcafe-", "").replace("s3://set/", "")
        for image in ("a.jpg", "b.jpg", "c.jpg"):
            text = text.replace(image, f"https://me:SECRET@example.test/{image}?X-Amz-Signature=SECRET.1")
        file.write_text(text)
    (tmp_path / "images/c.jpg").unlink()
    dataset = load(tmp_path)
    split = dataset.splits["train"]
    assert files(dataset) == {"train": ["images/a.jpg", "images/b.jpg"]} and dataset.problems.skipped_images
    assert "SECRET" not in json.dumps([dataset.problems.examples, split.image_id(0), split.image_id(1)])


@pytest.mark.parametrize(
    ("written", "subfolder"),
    [
        ("/data/local-files/?d=other/case{}/front.jpg", ""),
        ("/data/local-files/?d=case{}%2Ffront.jpg", ""),
        ("D:\\export\\case{}\\front.jpg", ""),
        ("train/case{}/front.jpg", ""),
        ("front.jpg", "case{}"),
        ("front.jpg", ""),
    ],
)
def test_thousands_of_images_of_one_name_are_found_in_linear_time(tmp_path, written, subfolder):
    tree, cases = Tree(tmp_path), range(4000)
    tree.files = [f"train/case{number}/front.jpg" for number in cases]
    started = time.process_time()
    found = ImageSearch(tree, "train").find(*([pattern.format(n) for n in cases] for pattern in (written, subfolder)))
    assert time.process_time() - started < 3  # comparing each name with each file takes a minute
    assert [file for file, _ in found] == (tree.files if "{" in written + subfolder else [None] * len(cases))


def zipped(root, encoding):
    """As Windows' Explorer writes the names: in its code page, which the file does not state."""

    class Member(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):  # noqa: N802
            return self.filename.encode(encoding), 0

    with zipfile.ZipFile("set.zip", "w") as archive:
        for file in root.rglob("*.*"):
            archive.writestr(Member(str(file.relative_to(root))), file.read_bytes())
    return Path("set.zip")


@pytest.mark.parametrize(
    ("stem", "encoding"),
    [
        *(("图片", "gbk"), ("写真表", "cp932"), ("사진", "cp949"), ("圖片", "cp950")),
        *(("фото", "cp866"), ("Käfer", "cp850"), ("图", "utf-8")),
    ],
)
def test_a_zip_with_names_in_any_code_page_whoever_unpacks_it(tmp_path, stem, encoding):
    write_json(tmp_path / "set/a.json", coco(images=[{"file_name": f"{stem}{n}.jpg"} for n in range(2)]))
    for number in range(2):
        write_image(tmp_path / f"set/images/{stem}{number}.jpg", seed=number)
    with zipfile.ZipFile(zipped(tmp_path / "set", encoding)) as archive:
        archive.extractall("unpacked")
    for root in ("set.zip", "unpacked"):
        split = load(root).splits["train"]
        assert [split.path(n).read_bytes() for n in range(2)] == [
            (tmp_path / f"set/images/{stem}{n}.jpg").read_bytes() for n in range(2)
        ]


@pytest.mark.parametrize("name", [name for name in TEXT_FORMATS if name != "via_project"])
def test_a_class_is_one_however_each_split_spells_it(tmp_path, name):
    spellings = {"train": "big cat", "val": "Big\N{NO-BREAK SPACE}cat", "test": "\N{ZERO WIDTH SPACE}big__CAT"}
    for split, spelling in spellings.items():
        for file in (file for file in export(tmp_path / split, name).rglob("*.*") if file.suffix != ".jpg"):
            file.write_text(file.read_text().replace("cat", spelling).replace(f"{spelling}eg", "categ"))
    if name == "yolo":  # one list serves all its splits, so these are sources
        data = compose(["data.sources=[{root:train},{root:val},{root:test}]"]).config.data
        assert load_dataset(data, with_validation=False).classes == ("big cat", "señal")
    else:
        assert load(tmp_path).classes == ("big cat", "señal")


@pytest.mark.parametrize(
    "names", [("a", "A"), ("letter_b", "letter_B"), ("CO", "Co"), ("A-", "A"), ("class1", "class2"), ("cow 2", "cow 3")]
)
def test_classes_that_really_differ_stay_apart(tmp_path, names):
    for folder in ("x", "y"):
        as_labelme(tmp_path / folder, list(zip(names, (OUTER, APART), strict=True)))
        write_image(tmp_path / folder / "a.jpg")
    dataset = load(tmp_path)
    assert (dataset.classes, dataset.problems.counts) == (tuple(sorted(names)), {})


def test_a_name_in_gbk_is_one_class_in_short_and_long_files(tmp_path):
    for stem, label in (("a", "猫"), ("图片中的行人和汽车", "猫")):
        text = json.dumps(labelme_file([{"label": label, "points": points(OUTER)}], f"{stem}.jpg"), ensure_ascii=False)
        write_text(tmp_path / f"{stem}.json", text, "gbk")
        write_image(tmp_path / f"{stem}.jpg")
    assert load(tmp_path).classes == ("猫",)


def voc_folders(root):
    for name in ("cat", "dog"):
        write_voc(root, "a", f"labels/{name}", "images", name)


def labelme_folders(root):
    for name in ("cat", "dog"):
        as_labelme(root / name, [(name, OUTER)])


def coco_records(root):
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    images = [{"file_name": "a.jpg"}] * 3
    write_json(root / "a.json", coco([{}, {"image_id": 2, "category_id": 2}, {"image_id": 3}], images, categories))


def csv_spellings(root):
    write_text(root / "a.csv", "file,class,x,y,w,h\nimages/a.jpg,cat,10,20,30,40\n./images/a.jpg,dog,10,20,30,40")


@pytest.mark.parametrize("write", [voc_folders, labelme_folders, coco_records, csv_spellings])
def test_the_records_of_one_image_are_put_together(tmp_path, write):
    write_image(tmp_path / "images/a.jpg")
    write(tmp_path)
    dataset = load(tmp_path)
    dataset.problems.raise_refusals()
    assert [sorted(objects) for objects in objects_by_image(dataset)] == [[("cat", BOX), ("dog", BOX)]]
    assert dataset.splits["train"].image_id(0) == (1 if write is coco_records else "a")


@pytest.mark.parametrize(("class_list", "classes"), [(None, ("0", "1")), ("cat\ndog", ("cat", "dog"))])
def test_a_yaml_that_only_counts_its_classes_still_gives_the_splits(tmp_path, class_list, classes):
    for folder in ("first", "second"):
        write_image(tmp_path / f"images/{folder}/1.jpg")
        write_text(tmp_path / f"labels/{folder}/1.txt", ROW.replace("0", "1", 1))
    write_text(tmp_path / "data.yaml", "train: images/first\nval: images/second\nnc: 2")
    write_text(tmp_path / "model.yaml", "nc: 80\nbackbone: []")
    if class_list:
        write_text(tmp_path / "classes.txt", class_list)
    dataset = load(tmp_path)
    assert (dataset.classes, files(dataset)["val"]) == (classes, ["images/second/1.jpg"])
    assert objects_by_image(dataset) == [[(classes[1], BOX)]]


def test_cocos_keypoints_file_is_read_if_it_is_the_only_one(tmp_path):
    write_coco(tmp_path, file="annotations/person_keypoints_default.json")
    assert objects_by_image(load(tmp_path)) == [[("cat", BOX)]]
    (tmp_path / "annotations/person_keypoints_default.json").rename(tmp_path / "annotations/captions_default.json")
    with pytest.raises(UserError, match=r"captions_default\.json is in the format COCO for captions"):
        load(tmp_path)


def test_an_output_folder_under_the_root_is_named(tmp_path, messages):
    for folder in ("converted", "no pictures"):
        write_text(tmp_path / "set" / folder / ".detfit", "")
    write_yolo(tmp_path / "set/converted")
    with pytest.raises(UserError, match="converted was written by detfit"):
        load("set")
    dataset = load(export(tmp_path / "set", "coco"))
    assert_is_the_scene(dataset)
    announce(dataset)
    assert dataset.problems.examples == {"output_folder": ["converted"]} and "converted" in messages[-1]
    write_json(tmp_path / "set/a.json", coco(images=[{"file_name": "converted/images/1.jpg"}]))
    with pytest.raises(UserError, match="converted was written by detfit, and is not searched"):
        load("set")
