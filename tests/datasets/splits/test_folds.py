import json

import numpy as np
import pytest

from detfit.errors import UserError
from tests.datasets.splits.pictures import frame, names, picture, write_set
from tests.helpers import coco, load, write_text


def folds_of(root, count, *settings):
    return [load(root, f"data.folds={count}", f"data.fold={k}", *settings, with_validation=True) for k in range(count)]


@pytest.mark.parametrize("seed", range(8))
def test_folds_partition_the_images_keep_groups_whole_and_spread_rare_classes(tmp_path, seed):
    random, count = np.random.default_rng(seed), 3 + 2 * (seed % 2)
    groups = [[f"patient_{g}/{n}.png" for n in range(random.integers(1, 4))] for g in range(random.integers(12, 25))]
    files = [file for group in groups for file in group]
    write_set(tmp_path, {file: picture([seed, n]) for n, file in enumerate(files)})
    order = random.permutation(len(groups))
    rare = {2: order[:2], 3: order[2 : 2 + count]}
    records = [{"image_id": n} for n in range(1, len(files) + 1) if random.random() < 0.8]
    records += [{"image_id": files.index(groups[g][0]) + 1, "category_id": c} for c in rare for g in rare[c]]
    categories = [{"id": n, "name": name} for n, name in enumerate(["common", "rarest", "rare"], 1)]
    write_text(tmp_path / "annotations.json", json.dumps(coco(records, [{"file_name": f} for f in files], categories)))

    folds = folds_of(tmp_path, count)
    vals = [names(fold, "val") for fold in folds]
    assert sorted(file for val in vals for file in val) == sorted(files)
    assert all(names(fold, "train") == set(files) - val for fold, val in zip(folds, vals, strict=True))
    assert all(any(set(group) <= val for val in vals) for group in groups)
    assert max(map(len, vals)) - min(map(len, vals)) <= 4
    for category, own in rare.items():
        assert sum(category - 1 in fold.splits["val"].objects.labels for fold in folds) == len(own)


def test_either_key_turns_folds_on_and_the_seed_plays_no_part(tmp_path):
    write_set(tmp_path, {f"IMG_{n}.png": picture(n) for n in range(10)})
    settings = [("data.folds=5", "data.fold=0"), ("data.folds=5", "seed=7"), ("data.fold=0",)]
    first, *others = (names(load(tmp_path, *own, with_validation=True), "val") for own in settings)
    assert len(first) == 2 and others == [first, first]


@pytest.mark.parametrize("group_by", ["auto", "name"])
def test_a_datasets_own_validation_split_is_in_no_fold(shapes, messages, group_by):
    whole, folds = load(shapes), folds_of(shapes, 3, f"data.group_by={group_by}")
    assert all(names(fold, "train") | names(fold, "val") == names(whole, "train") for fold in folds)
    assert sum(len(fold.splits["val"]) for fold in folds) == 14
    assert any("9 validation images" in line for line in messages)


def test_a_single_clip_is_cut_into_stretches(tmp_path):
    write_set(tmp_path, {f"frame_{n:02}.png": frame(0, n) for n in range(30)})
    stretches = sorted(sorted(int(name[6:8]) for name in names(fold, "val")) for fold in folds_of(tmp_path, 3))
    assert stretches == [list(range(first, first + 10)) for first in (0, 10, 20)]


def test_groups_are_not_broken_up_to_fill_more_folds(tmp_path):
    write_set(tmp_path, {f"patient_{n % 3}/{n}.png": picture(n) for n in range(12)})
    with pytest.raises(UserError, match=r"3 groups, which is too few for 5 folds.*Lower data.folds"):
        folds_of(tmp_path, 5)
    with pytest.raises(UserError, match="not among 3 folds"):
        load(tmp_path, "data.folds=3", "data.fold=3")
