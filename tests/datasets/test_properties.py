"""Seeded property tests: any input gives a dataset or a clear error, and geometry stays aligned."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask
from torchvision.ops import masks_to_boxes
from torchvision.transforms.v2 import functional as F

from detfit.config.compose import compose, group_options
from detfit.datasets.intake import load_dataset
from detfit.datasets.masks import checked_rle
from detfit.errors import UserError
from detfit.loading.augment import TransformParams, jitter_colours
from detfit.loading.batches import TrainingBatches
from detfit.loading.flip_pairs import flipped_labels
from detfit.loading.samples import SampleReader
from detfit.loading.step_plan import Sharding, StepPlan, Timeline
from detfit.loading.transforms import build_transforms, transformed
from detfit.structures.batches import BatchTruth, ImageTruth, Instances
from detfit.structures.geometry import Resize
from detfit.structures.rle import rle_edges
from detfit.structures.run_lengths import bounds_of
from tests.datasets.test_layouts import VOC
from tests.helpers import coco, load, tiny_config, write_image, write_text

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
DATA = compose([]).config.data

numbers = st.one_of(st.integers(-20, 120), st.floats(-20, 120), st.floats(), st.integers())
junk = st.recursive(
    st.one_of(st.none(), st.booleans(), numbers, st.text(max_size=6)),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["counts", "size", "id"]), inner),
    max_leaves=8,
)
rles = st.fixed_dictionaries(
    {"size": st.just([80, 100]), "counts": st.text(max_size=12) | st.lists(st.integers(), max_size=4)}
)
annotations = st.fixed_dictionaries(
    {},
    optional={
        "bbox": st.lists(numbers, min_size=4, max_size=4),
        "segmentation": st.lists(st.lists(numbers, max_size=8), max_size=2) | rles,
        "area": numbers,
    },
)


def assert_sound_or_refused(files):
    with tempfile.TemporaryDirectory() as name, suppress(UserError):
        write_image(Path(name, "images/1.jpg"))
        for file, content in files.items():
            write_text(Path(name, file), content)
        dataset = load_dataset(DATA.model_copy(update={"root": name}), with_validation=False)
        split = dataset.splits["train"]
        assert np.isfinite(split.objects.boxes).all() and (split.objects.boxes[:, 2:] > 0).all()
        target = SampleReader(split, True, masks=True).target(
            0, TransformParams.plain(split.size(0), Resize("longest", 64))
        )
        assert (target.boxes[:, 2:] > target.boxes[:, :2]).all() and ((target.boxes >= 0) & (target.boxes <= 64)).all()
        assert all(0 <= label < len(dataset.classes) for label in target.labels)
        assert dataset.fingerprint()["train"]["images"] == len(split)


@seeded
@given(st.lists(annotations, max_size=4))
def test_any_coco_geometry(records):
    assert_sound_or_refused({"a.json": json.dumps(coco(records))})


@seeded
@given(st.data(), junk)
def test_any_value_in_any_coco_field(data, value):
    content = coco([{"segmentation": [[10, 20, 40, 20, 40, 60]]}])
    record = data.draw(st.sampled_from([content, *(records[0] for records in content.values())]))
    record[data.draw(st.sampled_from(sorted(record)))] = value
    assert_sound_or_refused({"a.json": json.dumps(content)})


@seeded
@given(st.lists(st.lists(st.floats(-0.5, 1.5) | st.floats() | st.text(max_size=3), max_size=9), max_size=3))
def test_any_yolo_rows(rows):
    text = "\n".join(" ".join(map(str, [0, *row])) for row in rows)
    assert_sound_or_refused({"labels/1.txt": text, "data.yaml": "train: images\nnames: [cat]"})


@seeded
@given(st.dictionaries(st.sampled_from(["names", "train", "val", "path"]), junk))
def test_any_yolo_yaml(changes):
    content = {"names": ["cat"], "train": "images"} | changes
    assert_sound_or_refused({"labels/1.txt": "0 .5 .5 .2 .2", "data.yaml": json.dumps(content)})


@seeded
@given(
    st.sampled_from(["100", "80", ">10<", "20.0", "cat", "1.jpg", "utf-8", "<size>", "bndbox"]),
    numbers | st.text(max_size=8),
)
def test_any_voc_text(old, new):
    text = VOC.format(file="1.jpg", name="cat", encoding="utf-8").replace(
        old, f">{new}<" if old[0] == ">" else str(new)
    )
    assert_sound_or_refused({"Annotations/1.xml": text})


@seeded
@given(st.integers(1, 300), st.integers(1, 300), st.floats(0, 1), st.integers(0, 99))
def test_every_real_rle_passes_the_check(height, width, density, seed):
    pixels = np.random.default_rng(seed).random((height, width)) < density**8
    counts = coco_mask.encode(np.asfortranarray(pixels, np.uint8))["counts"].decode()
    assert checked_rle(counts, (height, width)) == {"size": [height, width], "counts": counts}
    assert checked_rle(counts, (height + 1, width)) is None


@seeded
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 9), st.integers(1, 9)), min_size=1), st.floats(0, 1))
def test_masks_come_out_of_a_batch_as_they_went_in(shapes, density):
    random, images = np.random.default_rng(0), []
    for shape in shapes:
        masks = torch.from_numpy(random.random(shape) < density).to(torch.uint8)
        images.append(Instances(torch.rand(shape[0], 4), torch.arange(shape[0]), masks))
    truths = [ImageTruth.of(image, image.masks.shape[1:]) for image in images]
    torch.testing.assert_close([vars(image) for image in BatchTruth.of(truths)], [vars(image) for image in images])
    for image, truth in zip(images, truths, strict=True):
        rles = [coco_mask.encode(np.asfortranarray(mask)) for mask in image.masks.numpy()]
        assert [edges.tolist() for edges in rle_edges(rles)] == [edges.tolist() for edges in truth.masks]
        for rle, edges in ((rle, edges) for rle, edges in zip(rles, truth.masks, strict=True) if len(edges)):
            x1, y1, x2, y2 = bounds_of(edges, truth.size[0])
            assert [x1, y1, x2 - x1, y2 - y1] == coco_mask.toBbox(rle).tolist()


@seeded
@given(st.lists(st.floats(0.01, 1.99), min_size=3, max_size=3))
def test_colour_jitter_has_torchvisions_pixels(factors):
    image = torch.randint(0, 256, (30, 40, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = image = image.permute(2, 0, 1)
    for adjust, factor in zip((F.adjust_brightness, F.adjust_contrast, F.adjust_saturation), factors, strict=True):
        expected = adjust(expected, factor)
    assert torch.equal(jitter_colours(image, *factors), expected)


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    """A red polygon and a green RLE rectangle on black, so that the pixels say where each mask belongs."""
    root = tmp_path_factory.mktemp("painted")
    images, records = [], []
    for number, (height, width) in enumerate([(150, 200), (210, 120)], 1):
        pixels = np.zeros((height, width, 3), np.uint8)
        pixels[20:70, 10:60, 0] = pixels[85:140, 50:115, 1] = 255
        Image.fromarray(pixels).save(root / f"{number}.png")
        rle = {
            "size": [height, width],
            "counts": coco_mask.encode(np.asfortranarray(pixels[..., 1] // 255))["counts"].decode(),
        }
        images.append({"file_name": f"{number}.png", "height": height, "width": width})
        records.append({"image_id": number, "bbox": None, "segmentation": [[10, 20, 60, 20, 60, 70, 10, 70]]})
        records.append({"image_id": number, "bbox": None, "segmentation": rle, "category_id": 2})
    write_text(
        root / "a.json", json.dumps(coco(records, images, [{"id": 1, "name": "red"}, {"id": 2, "name": "green"}]))
    )
    return load(root).splits["train"]


def grown(mask, pixels):
    side = 2 * pixels + 1
    return torch.nn.functional.pad(mask, [pixels] * 4).unfold(0, side, 1).any(-1).unfold(1, side, 1).any(-1)


def assert_aligned(painted, augment, resize, steps, seed=0, blurred=1):
    """`blurred` is how many pixels the colours may bleed. Returns the objects that it has checked."""
    plan, reader = StepPlan(painted, seed, 2, Timeline(1, steps)), SampleReader(painted, True, True)
    transforms = build_transforms(augment, np.arange(2))
    shares = TrainingBatches(reader, plan, Sharding(1, 2, False), 0, resize, augment, seed, transforms=transforms)
    checked = 0
    for (batch,) in (shares[step].batches for step in range(steps)):
        for image, (height, width), target in zip(batch.images, batch.sizes, batch.targets, strict=True):
            assert (masks_to_boxes(target.masks) + torch.tensor([0, 0, 1, 1]) - target.boxes).abs().le(1.5).all()
            for label in (0, 1):
                coloured = image[label, :height, :width].int() - image[1 - label, :height, :width] > 90
                masked = target.masks[target.labels == label].any(dim=0).bool()
                # An object that a crop or a paste leaves less than a pixel of may be dropped.
                assert not (~grown(~coloured, blurred) & ~grown(masked, blurred)).any()
                assert not (~grown(~masked, blurred) & ~grown(coloured, blurred)).any()
            checked += len(target)
    return checked


@pytest.mark.parametrize("rule", ["longest", "shortest", "stretch"])
@pytest.mark.parametrize("preset", sorted({*group_options("augment")} - {"auto"}))
def test_boxes_masks_and_pixels_stay_aligned(painted, preset, rule):
    assert assert_aligned(painted, tiny_config(f"augment={preset}").augment, Resize(rule, 160), 25) > 50


SETTINGS = {
    "mosaic": st.just(1.0),
    "vflip": st.sampled_from([0.5, 1.0]),
    "quarter_turns": st.just(True),
    "rotation": st.floats(1, 180),
    "blur": st.just(1.0),
}


@pytest.mark.parametrize("key", SETTINGS)
@settings(seeded, max_examples=15)
@given(st.data(), st.sampled_from(["flip", "crops", "copy_paste"]), st.integers(0, 2**32 - 1))
def test_each_transform_keeps_boxes_and_masks_on_their_objects_alone_and_with_others(painted, key, data, preset, seed):
    others = {name: values for name, values in SETTINGS.items() if name != key}
    chosen = data.draw(st.fixed_dictionaries({key: SETTINGS[key]}, optional=others))
    augment = tiny_config(f"augment={preset}").augment.model_copy(update=chosen)
    assert assert_aligned(painted, augment, Resize("longest", 160), 2, seed, 1 + ("blur" in chosen))


@pytest.mark.parametrize("key", ["vflip", "quarter_turns"])
def test_without_masks_a_box_still_follows_its_object(painted, key):
    sample = SampleReader(painted, True).sample(0, TransformParams((150, 200), (150, 200)))
    transforms = build_transforms(tiny_config().augment.model_copy(update={key: 0.5}), np.arange(2))
    results = [transformed(sample, transforms, seed, (200, 200)) for seed in range(16)]
    for result in results:
        bounds = masks_to_boxes(result.image[:2]) + torch.tensor([0, 0, 1, 1])
        assert result.target.boxes.tolist() == bounds.tolist()
    assert len({result.target.boxes.tobytes() for result in results}) == {"vflip": 2, "quarter_turns": 4}[key]


def test_a_flip_swaps_paired_classes(painted):
    swapped = flipped_labels(["red", "green"], tiny_config("augment.flip_pairs=[[red,green]]").augment)
    reader = SampleReader(painted, True, flipped_labels=swapped)
    plain, mirrored = (reader.target(0, TransformParams((150, 200), (150, 200), flip=flip)) for flip in (False, True))
    assert (plain.labels.tolist(), mirrored.labels.tolist()) == ([0, 1], [1, 0])
    assert mirrored.boxes[0].tolist() == [140, 20, 190, 70]


def views(boxes, scale, *settings):
    augment, random = tiny_config(*settings).augment, np.random.default_rng(0)
    boxes = np.reshape(boxes, (-1, 4))
    return [TransformParams.draw((300, 400), boxes, Resize("longest", 200), scale, augment, random) for _ in range(50)]


@pytest.mark.parametrize(
    ("crop", "scale", "resized", "size"),
    [(0.5, 1, (150, 200), (100, 100)), (0.5, 0.4, (60, 80), (60, 80)), ("null", 2, (300, 400), (150, 200))],
)
def test_crop_bounds_the_window_and_leaves_the_scale(crop, scale, resized, size):
    drawn = views([], scale, f"augment.crop={crop}", "augment.crop_at_object=1")
    assert {(view.resized, view.size) for view in drawn} == {(resized, size)}


@pytest.mark.parametrize(
    ("box", "lefts", "tops"),
    [
        pytest.param([300, 100, 20, 40], (110, 150), (20, 50), id="small, so inside the window"),
        pytest.param([380, 0, 20, 40], (150, 150), (0, 0), id="in a corner"),
        pytest.param([100, 60, 200, 120], (50, 100), (30, 40), id="large, so around the window"),
    ],
)
def test_a_window_on_an_object_goes_wherever_it_shows_the_most_of_it(box, lefts, tops):
    drawn = views(box, 1, "augment.crop=0.25", "augment.crop_at_object=1")
    for found, (least, most) in (([view.left for view in drawn], lefts), ([view.top for view in drawn], tops)):
        assert least <= min(found) <= least + 5 and most - 5 <= max(found) <= most
