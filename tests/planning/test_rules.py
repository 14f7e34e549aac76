"""The plan, on annotations that are made up in memory."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from detfit.config.auto import STAND_INS
from detfit.config.checking import flatten
from detfit.config.compose import compose
from detfit.datasets.dataset import Dataset
from detfit.datasets.index import Images, Objects, Ragged, SourceInfo, Split
from detfit.datasets.problems import Problems
from detfit.errors import UserError
from detfit.loading.step_plan import StepPlan, Timeline, repeats_of, steps_per_epoch
from detfit.training.setup.new_run import plan_run
from harness import checkpoint, run
from tests.helpers import USER_CODE, write_text


def made_up(images=60, side=640, objects=(30, 150), each=4, shape=1.0, classes=("a",), shares=None, masks=True):
    """`objects` are the least and the most pixels of an object's side."""
    random, count = np.random.default_rng(0), images * each
    sides = np.geomspace(*objects, count)[random.permutation(count), None] * [shape**-0.5, shape**0.5]
    labels = random.choice(len(classes), images, p=shares).repeat(each)
    outlines = Ragged.from_lengths(np.zeros(count * masks), np.full(count, int(masks)))
    none = Ragged.from_lengths(np.zeros(0, np.uint8), np.zeros(count, int))
    boxes, owners = np.c_[random.random((count, 2)) * side / 2, sides], np.arange(images).repeat(each)
    names = Ragged.from_strings(map(str, range(images)))
    split = Split(
        Images(names, names, np.tile([side * 3 // 4, side], (images, 1)), np.zeros(images, int)),
        Objects(owners, labels, boxes, sides.prod(axis=1), np.zeros(count, bool), outlines, none),
        (SourceInfo("set", Path("set"), 1.0, tuple(range(len(classes)))),),
    )
    return Dataset(tuple(classes), {"train": split, "val": split.keep_images(np.arange(images) < 10)}, Problems())


@cache
def request(*overrides):
    return compose(overrides)


def planned(dataset, *overrides, experiment="coco_seg", on_gpu=False):
    return plan_run(request(f"+experiment={experiment}", *overrides), dataset, on_gpu)


def test_every_key_that_may_be_auto_is_planned_and_printed_as_auto():
    asked = request("+experiment=coco_seg")
    others = request("model=detr").auto_keys | request("+experiment=semantic").auto_keys
    assert asked.auto_keys | others == set(STAND_INS)
    assert {flatten(asked.plain())[key] for key in asked.auto_keys} == {"auto"}
    plan = planned(made_up())
    assert "auto" not in [flatten(plan.config.plain())[key] for key in asked.auto_keys]
    typed = [f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in plan.values.items()]
    assert len(typed) > 20 and planned(made_up(), *typed).config == plan.config
    assert len(plan.choices) <= 11 and len(str(plan).splitlines()) <= 24
    assert max(map(len, str(plan).splitlines())) <= 120


def test_medium_plans_a_step_that_feeds_four_gpus():
    assert [planned(made_up(images), "size=medium").config.batch_size for images in (500, 118_000)] == [16, 32]


@pytest.mark.parametrize("size", ["small", "medium", "large"])
def test_ten_images_and_118000_get_a_run_of_a_sensible_length(size):
    few, many = (planned(made_up(images), f"size={size}", "backbone=auto").config for images in (10, 118_000))
    assert few.batch_size <= 10 and 300 <= few.epochs * -(-10 // few.batch_size) <= 1000
    assert many.epochs == {"small": 1, "medium": 6, "large": 12}[size] and many.batch_size >= 2 * few.batch_size
    assert many.optim.lr > few.optim.lr and many.val.every_epochs == 1 < few.val.every_epochs


def test_the_kind_of_accelerator_picks_the_size_and_the_number_of_devices_changes_nothing():
    on_cpu, on_gpu = (planned(made_up(), on_gpu=on_gpu) for on_gpu in (False, True))
    assert (on_cpu.config.size, on_gpu.config.size) == ("small", "medium")
    assert on_gpu.config.model.fpn_channels > on_cpu.config.model.fpn_channels
    assert planned(made_up(), "trainer.devices=8", on_gpu=True).values == on_gpu.values
    assert planned(made_up(), "size=medium").config == on_gpu.config
    with pytest.raises(UserError, match="size has no effect"):
        planned(made_up(), "size=large", experiment="coco_seg_r50")


def test_objects_that_fill_the_picture_get_small_whole_images_and_the_last_stage():
    filling, usual = (planned(made_up(objects=objects)).config for objects in ((350, 480), (30, 150)))
    assert (filling.augment.crop, filling.backbone.freeze) == (None, [2]) and filling.image_size <= 320
    assert usual.augment.crop * usual.image_size >= 150 and usual.backbone.freeze == [2, -1]


def test_anchors_follow_the_shapes_and_regions_the_crowd():
    usual, tall, crowded = (planned(made_up(**own)).config.model for own in ({}, {"shape": 3.5}, {"each": 400}))
    assert usual.anchor_ratios == (0.5, 1, 2) and tall.anchor_ratios[0] < 3.5 < tall.anchor_ratios[2]
    assert crowded.rois_per_image > usual.rois_per_image and crowded.mask_rois_per_image > usual.mask_rois_per_image


@pytest.mark.parametrize("experiment", ["coco_seg", "coco_seg_r50"])
def test_tiles_come_where_scaling_would_erase_the_objects(experiment):
    def config(objects, *overrides):
        return planned(made_up(side=4000, objects=objects), *overrides, experiment=experiment).config

    tiled = config((30, 60))
    assert 30 * tiled.image_size / tiled.tiles.size >= 24
    assert config((300, 600)).tiles.size is None and config((30, 60), "tiles.size=null").tiles.size is None
    assert planned(made_up(), "image_size=64", experiment=experiment).config.tiles.size is None


def test_data_without_masks_trains_boxes_and_says_so():
    plan = planned(made_up(masks=False))
    assert not plan.config.model.masks and "trains boxes only" in " ".join(str(plan).split())
    assert planned(made_up()).config.model.masks and not planned(made_up(), experiment="coco_det").config.model.masks


def test_rare_classes_are_drawn_more_often():
    dataset = made_up(200, classes="ab", shares=(0.95, 0.05))
    split, balance = dataset.splits["train"], planned(dataset).config.data.balance
    repeats = repeats_of(split, balance, None)
    steps = steps_per_epoch(split, 4, repeats)
    plan = StepPlan(split, 0, 4, Timeline(steps, 1), repeats)
    uses = np.bincount([position for step in range(steps) for position in plan.images(step)])
    is_rare = split.objects.labels[::4] == 1
    assert set(uses[~is_rare]) == {1} and uses[is_rare].min() >= 2
    assert planned(made_up(200, classes="abcdefgh")).config.data.balance == 0


@pytest.mark.parametrize(
    ("classes", "flip", "pairs"),
    [
        (["front_left_door", "hood", "front_right_door"], 0.5, [("front_left_door", "front_right_door")]),
        (["RightEye", "LeftEye"], 0.5, [("LeftEye", "RightEye")]),
        (["turn left", "stop"], 0, []),
        (["L", "R", "copyright"], 0.5, []),
    ],
)
def test_sided_classes_are_paired_or_not_flipped(classes, flip, pairs):
    augment = planned(made_up(classes=classes)).config.augment
    assert (augment.flip, augment.flip_pairs) == (flip, pairs)


def test_what_is_typed_wins_and_the_rest_adapts():
    plain = planned(made_up()).config
    config = planned(made_up(), "batch_size=16", "image_size=320", "augment=flip").config
    assert (config.batch_size, config.image_size, config.augment.crop) == (16, 320, None)
    assert config.optim.lr == 2 * plain.optim.lr and config.epochs < plain.epochs
    assert planned(made_up(), "optim=sgd").config.optim.lr == 0.02


@pytest.mark.parametrize(
    ("overrides", "freeze"),
    [
        (["backbone.name=convnext_tiny"], [2, -1]),
        (["backbone.name=vit_small_patch16_224"], ["all"]),
        (["backbone.pretrained=false"], [0]),
        (["+backbone._target_=plugins.Convs"], [0]),
    ],
)
def test_another_backbone_needs_no_other_key(overrides, freeze):
    asked = compose(["+experiment=coco_seg", *overrides], USER_CODE[1])
    assert plan_run(asked, made_up(), False).config.backbone.freeze == freeze


def test_an_overlay_wins_too(tmp_path):
    write_text(tmp_path / "experiment/mine.yaml", "# @package _global_\ndefaults: [coco_seg, _self_]\nepochs: 1\n")
    config = plan_run(compose(["+experiment=mine"], tmp_path), made_up(), False).config
    assert (config.epochs, config.val.every_epochs, config.batch_size) == (1, 1, 4)


def test_the_small_recipe_has_the_defaults_of_the_configs():
    config, usual = planned(made_up()).config, request("optim=muon").config
    assert (config.optim, config.ema, config.val.at_start) == (usual.optim, usual.ema, False)


def test_a_resume_never_plans_again(shapes, tmp_path):
    command = ("train", "+experiment=coco_seg", "backbone.name=test_resnet", "backbone.pretrained=false", "logger=none")
    command += ("image_size=64", "run_dir=run", "resume=auto")
    assert "The plan" in run(*command, f"data.root={shapes}", "stop_at_step=1").output
    first = checkpoint(tmp_path / "run")["detfit"]["config"]
    output = run(*command, "stop_at_step=2", "allow_data_change=true", "data.root=null").output
    later = checkpoint(tmp_path / "run")["detfit"]["config"]
    assert "The plan" not in output and "stored recipe" not in output and "training data changed" in output
    assert first["epochs"] > 1 and all(flatten(first).get(key) == flatten(later).get(key) for key in STAND_INS)


@pytest.mark.variant
@pytest.mark.parametrize("size", ["medium", "large"])
def test_the_gpu_sizes_take_steps_with_new_heads(shapes, tmp_path, size):
    settings = ("backbone.pretrained=false", "batch_size=2", "image_size=128", "stop_at_step=2", "run_dir=run")
    run("train", "+experiment=coco_seg", f"size={size}", f"data.root={shapes}", *settings)
    assert checkpoint(tmp_path / "run")["global_step"] == 2


def test_objects_are_pasted_only_for_smalls_new_mask_heads_and_not_into_a_crowd():
    def pasted(*overrides, masks=True, each=4, **named):
        return planned(made_up(masks=masks, each=each), *overrides, **named).config.augment.copy_paste

    assert pasted() == 0.5 and pasted("augment.copy_paste=0.1") == 0.1
    assert pasted(each=200) == pasted(masks=False) == pasted("model.masks=false") == pasted(experiment="coco_det") == 0
    assert pasted("model=mask_rcnn_r50_coco") == pasted("size=medium") == pasted("augment=standard") == 0
