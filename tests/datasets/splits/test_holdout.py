import hashlib

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance

from detfit.datasets.demo import write_shapes
from detfit.datasets.splits.holdout import find_groups
from detfit.errors import UserError
from tests.datasets.splits.pictures import frame, names, picture, write_set
from tests.helpers import edit_json, load


def divided(root, *settings):
    dataset = load(root, *settings, with_validation=True)
    return names(dataset, "train"), names(dataset, "val")


def group_sizes(root):
    dataset = load(root)
    return sorted(np.bincount(find_groups(dataset.splits["train"], dataset.classes, 0.2, "auto").numbers).tolist())


def members(kind, group, size):
    """The first `size` images of a group of this kind."""
    original = picture([1, group])
    copies = [original, original, original.resize((75, 60)), ImageEnhance.Brightness(original).enhance(1.05)]
    word = hashlib.md5(str(group).encode()).hexdigest()[:6] + "x"
    paths = {
        "copies": [f"{word}.png", f"a copy of {word}.png", f"{word} (small).jpg", f"{word} edited.jpg"],
        "roboflow": [f"{word}_jpg.rf.{copy}.jpg" for copy in "dcba"],
        "clip": [f"video{group}_frame_{number:04}.png" for number in (7, 8, 3, 9)],
        "folder": [f"patient_{group:02}/{view}.png" for view in ("side", "top", "front", "back")],
        "subject": [f"Case{group}-{view}.png" for view in ("side", "top", "front", "back")],
    }[kind]
    return {path: copies[n] if kind == "copies" else picture([2, group, n]) for n, path in enumerate(paths[:size])}


@pytest.mark.parametrize("seed", range(6))
def test_no_group_is_on_both_sides_and_adding_images_moves_none(tmp_path, seed):
    random, groups = np.random.default_rng(seed), {}
    pictures, sides = {}, {}
    for _ in range(3):
        for group in random.integers(1000, size=25).tolist():
            groups.setdefault(group, [random.choice(["copies", "roboflow", "clip", "folder", "subject"]), 0])
        for group, entry in groups.items():
            entry[1] = min(4, max(1, entry[1] + int(random.integers(3))))
            pictures |= members(entry[0], group, entry[1])
        train, val = divided(write_set(tmp_path, pictures))
        assert train | val == set(pictures) and 0 < len(val) < len(train)
        for group, (kind, size) in groups.items():
            (side,) = {path in val for path in members(kind, group, size)}
            assert sides.setdefault(group, side) == side


@pytest.mark.parametrize(
    ("path", "sizes"),
    [
        ("IMG_{n:04}.png", [1] * 24),
        ("{n}.png", [1] * 24),
        ("201{g}_{n:06}.png", [1] * 24),
        ("cat_{n}.png", [1] * 24),
        ("batch{g}/photo{n}.png", [1] * 24),
        ("{daytime}/IMG_{n}.png", [1] * 24),
        ("images/patient_{g:02}/{n}.png", [4] * 6),
        ("{person}/{view}.png", [4] * 6),
        ("{person}/IMG_{n}.png", [4] * 6),
        ("site_{g}/scan_{v}/a{n}.png", [4] * 6),
        ("{person}_{v:03}.png", [4] * 6),
        ("cam{g}-{v}.png", [4] * 6),
        ("trip{g}_mp4-{v}_jpg.rf.{n}f.png", [4] * 6),
        ("Patient {g} {view}.png", [4] * 6),
    ],
)
def test_what_names_say_about_groups(tmp_path, path, sizes):
    people, views = ["ash", "birch", "cedar", "elm", "fir", "oak"], ["front", "back", "left", "right"]
    words = [
        {
            "n": n,
            "g": n // 4,
            "v": n % 4,
            "person": people[n // 4],
            "view": views[n % 4],
            "daytime": ["day", "night"][n % 2],
        }
        for n in range(24)
    ]
    assert group_sizes(write_set(tmp_path, {path.format(**own): picture(own["n"]) for own in words})) == sizes


def test_frames_are_known_by_their_pictures_where_the_names_say_nothing(tmp_path, messages):
    pictures = {f"{name}_{n:03}.png": frame(clip, n) for clip, name in enumerate("abc") for n in range(12)}
    assert group_sizes(write_set(tmp_path, pictures)) == [12] * 3
    assert [len(side) for side in divided(tmp_path)] == [24, 12]
    assert "3 clips such as 'a_'" in messages[-1]


def test_of_a_single_clip_the_end_is_held_out_and_that_is_said(tmp_path, messages):
    _, val = divided(write_set(tmp_path, {f"{n:05}.png": frame(0, n) for n in range(30)}))
    assert val == {f"{n:05}.png" for n in range(24, 30)}
    assert "too few clips to hold out whole ones, so the last frames" in messages[-1]


def test_photos_that_are_sorted_by_place_are_no_clip(tmp_path):
    pictures = {f"{n}.png": Image.blend(picture(n), frame(n // 40, 0), 0.6) for n in range(80)}
    assert group_sizes(write_set(tmp_path, pictures)) == [1] * 80


@pytest.mark.parametrize("classes", [[1, 2, 3], [1, 2, 2, 2], [2, 1, 2, 2], [2, 2, 1, 2], [2, 2, 2, 1]])
def test_no_class_is_held_out_whole(tmp_path, classes):
    pictures = {f"0{n // 10}_kind/{n}x.png": picture(n) for n in range(10 * len(classes))}

    def by_folder(content):
        content["categories"] = [{"id": n, "name": str(n)} for n in set(classes)]
        for n, row in enumerate(content["annotations"]):
            row["category_id"] = classes[n // 10]

    edit_json(write_set(tmp_path, pictures) / "annotations.json", by_folder)
    train, val = load(tmp_path, with_validation=True).splits.values()
    assert len(set(train.objects.labels)) == len(set(classes)) and len(val)
    assert len(classes) == 3 or len(val) % 10 == 0


def test_pictures_that_only_look_alike_are_no_group(tmp_path):
    write_shapes(tmp_path / "shapes", train=60, val=1)
    assert group_sizes(tmp_path / "shapes") == [1] * 60


def test_a_fixed_camera_is_divided_and_loses_no_training_image(tmp_path):
    pictures = {}
    for n in range(30):
        pictures[f"{n}x.png"] = scene = picture(0)
        ImageDraw.Draw(scene).rectangle((3 * n, 2 * n, 3 * n + 2, 2 * n + 2), "black")
    train, val = divided(write_set(tmp_path, pictures))
    assert len(train) + len(val) == 30 and 3 <= len(val) <= 12


@pytest.mark.parametrize(
    ("group_by", "together"),
    [("folder", lambda n: n % 5), ("clip", lambda n: (n % 5, n % 2)), (r"'_([ab])_'", lambda n: n % 2)],
)
def test_group_by_overrides_the_guess(tmp_path, group_by, together):
    paths = [f"batch{n % 5}/img_{'ab'[n % 2]}_{n}.png" for n in range(40)]
    _, val = divided(
        write_set(tmp_path, dict(zip(paths, map(picture, range(40)), strict=True))), f"data.group_by={group_by}"
    )
    held = {together(n) for n, path in enumerate(paths) if path in val}
    assert 0 < len(val) < 40 and val == {path for n, path in enumerate(paths) if together(n) in held}


@pytest.mark.parametrize(
    ("group_by", "says"), [("folder", "in one group"), ("folders", "does not match 4 of 4"), ("'a('", "no regular")]
)
def test_a_grouping_that_cannot_be_used_is_refused(tmp_path, group_by, says):
    with pytest.raises(UserError, match=says):
        divided(write_set(tmp_path, {f"{n}.png": picture(n) for n in range(4)}), f"data.group_by={group_by}")


def test_by_name_is_the_division_of_earlier_releases(tmp_path):
    write_set(tmp_path, {f"patient_{n % 3}/frame{n}.png": Image.new("RGB", (100, 80)) for n in range(20)})
    _, val = divided(tmp_path, "data.group_by=name", "data.leaked_images=keep")
    assert sorted(int(path.partition("frame")[2][:-4]) for path in val) == [5, 7, 8, 12]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("bccd_voc", [205, 87, 72]),
        ("car_damage_via", [62, 8]),
        ("fruits_labelme2coco", [16, 2]),
        ("nanoparticles_roboflow", [84, 9, 4]),
        ("street_cvat_xml", [8, 4]),
        ("voc_labelme", [2, 1]),
    ],
)
def test_real_datasets_lose_no_image(real_data, name, sizes):
    assert [len(split) for split in load(real_data / name, with_validation=True).splits.values()] == sizes


def test_real_frames_are_clips_and_real_numbered_photos_are_not(real_data, tmp_path):
    frames = sorted((real_data / "camvid/train").iterdir())[:60]
    write_set(tmp_path, {f"{n}.jpg": file.read_bytes() for n, file in enumerate(frames)})
    assert group_sizes(tmp_path) == [12, 48]
    assert group_sizes(real_data / "bccd_voc") == [1] * 205
