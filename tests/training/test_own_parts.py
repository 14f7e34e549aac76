"""A user's augmentation, dataset, optimiser, schedule, metric and callbacks, tried in one process."""

import functools
import random
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import pytest
import timm.optim
import torch
from lightning.pytorch import callbacks
from torchmetrics.detection import IntersectionOverUnion
from torchvision import tv_tensors
from torchvision.transforms import v2

from detfit import UserError
from detfit.config.compose import compose
from detfit.config.objects import overrides_for
from detfit.datasets.coco_json import truth_rows
from detfit.datasets.intake import load_dataset
from detfit.loading.augment import TransformParams
from detfit.loading.own_datasets import read_own_dataset
from detfit.loading.samples import SampleReader
from detfit.loading.transforms import own_transforms, transformed
from detfit.structures.geometry import Resize
from detfit.tasks.own_metrics import own_metrics
from detfit.tasks.task import task_of
from detfit.training.callbacks import check_callbacks
from detfit.training.optim.optimizer import build_optimizer, try_optimizer
from detfit.training.optim.schedule import build_schedule, try_schedule
from detfit.training.setup.own_parts import try_metrics, try_transforms
from harness import TINY
from tests.helpers import load, tiny_config, tiny_model


@pytest.fixture
def given():
    """The config that `detfit.train(**settings)` would have."""
    with ExitStack() as held:
        yield lambda **settings: compose([*TINY, *held.enter_context(overrides_for(settings))]).config


@pytest.fixture(scope="module")
def dataset(shapes):
    return load(shapes, with_validation=True)


@contextmanager
def refusal(*words):
    with pytest.raises(UserError) as caught:
        yield
    assert [word for word in words if word not in str(caught.value)] == []


def changed(**changes):
    return lambda image, target: (image, target | {key: change(target[key]) for key, change in changes.items()})


@pytest.mark.parametrize(
    ("transform", "says"),
    [
        (lambda image, target: image, "gave a Image"),
        (lambda image, target: 1 / 0, "ZeroDivisionError"),
        (lambda image, target: (image.permute(1, 2, 0), target), "an image of shape"),
        (lambda image, target: (image.int(), target), "an image of torch.int32"),
        (v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.2])]), "Leave out any Normalize"),
        (changed(boxes=lambda boxes: boxes / 64), "fractions"),
        (changed(boxes=lambda boxes: torch.cat([boxes[:, 2:], boxes[:, 2:] - boxes[:, :2]], 1)), "width, height"),
        (changed(labels=lambda labels: labels + 3), "beyond the last class"),
        (changed(masks=lambda masks: masks[:, :9]), "masks of shape"),
        (changed(masks=lambda masks: None), "no masks"),
        (changed(masks=lambda masks: masks.roll(32, 2)), "no longer lie on their masks"),
    ],
)
def test_a_wrong_transform_is_named_with_what_was_expected(given, dataset, transform, says):
    with refusal("augment.transforms.0", says, "x1 y1 x2 y2"):
        try_transforms(given(augment={"transforms": [transform]}), dataset, Resize("longest", 64))


class Counting:
    calls = 0

    def __call__(self, image, target):
        self.calls += 1
        return image + self.calls, target


def with_global_generators(image, target):
    return image + int(torch.randint(9, ())) + int(np.random.randint(9)) + random.randrange(9), target


@pytest.mark.parametrize(
    ("transform", "warned"),
    [
        (Counting(), True),
        (lambda image, target: (image + int(np.random.default_rng().integers(200)), target), True),
        (with_global_generators, False),
        (v2.RandomPerspective(), False),
        (v2.RandomIoUCrop(), False),
    ],
)
def test_state_or_an_unseeded_generator_is_noticed(given, dataset, messages, transform, warned):
    try_transforms(given(augment={"transforms": [transform]}), dataset, Resize("longest", 64))
    assert any("depends on the ranks and workers" in line for line in messages) == warned


class Squares:
    classes = ("background", "left", "right")

    def __init__(self, change=lambda image, target: (image, target)):
        self.change = change

    def __len__(self):
        return 10

    def __getitem__(self, index):
        masks = torch.zeros(2, 40, 60, dtype=torch.uint8)
        masks[0, 10:20, 5:15] = masks[1, 20:30, 45:55] = 1
        boxes = torch.tensor([[5.0, 10, 15, 20], [45, 20, 55, 30]])
        image = torch.randint(50, (3, 40, 60), dtype=torch.uint8) + 200 * masks.sum(0, dtype=torch.uint8)
        return self.change(image, {"boxes": boxes, "labels": torch.tensor([1, 2]), "masks": masks})


def first_sample(config, masks=True):
    split = load_dataset(config.data, with_validation=False, read_own=read_own_dataset).splits["train"]
    return SampleReader(split, True, masks).sample(0, TransformParams((40, 60), (40, 60)))


@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize("library", ["torchvision", "albumentations"])
def test_an_object_that_a_transform_leaves_nothing_of_is_dropped(given, library, masks):
    if library == "albumentations":
        albumentations = pytest.importorskip("albumentations")
        boxes = albumentations.BboxParams("yolo", label_fields=["class_labels"])  # as written for another trainer
        crop = albumentations.Compose([albumentations.Crop(30, 0, 60, 40)], boxes)
    else:
        crop = v2.Pad([-30, 0, 0, 0])
    config = given(data={"train": Squares()}, augment={"transforms": crop})
    result = transformed(first_sample(config, masks), own_transforms(config.augment), 0, (64, 64))
    assert result.target.labels.tolist() == [1] and result.target.boxes.round().tolist() == [[15, 20, 25, 30]]
    assert not masks or torch.equal(result.target.instances().masks[0].bool(), result.image[0] >= 200)


def as_xywh(image, target):
    boxes = tv_tensors.BoundingBoxes([[5, 10, 10, 10], [45, 20, 10, 10]], format="XYWH", canvas_size=(40, 60))
    return image, target | {"boxes": boxes}


@pytest.mark.parametrize(
    "change",
    [
        as_xywh,
        lambda image, target: (v2.functional.to_pil_image(image), target),
        lambda image, target: (image / 255, target),
        lambda image, target: (image.permute(1, 2, 0).numpy(), {k: v.tolist() for k, v in target.items()}),
    ],
)
def test_a_dataset_gives_the_same_sample_in_each_usual_type(given, change):
    expected, found = (first_sample(given(data={"train": items})) for items in (Squares(), Squares(change)))
    assert expected.target.boxes.tolist() == [[5, 10, 15, 20], [45, 20, 55, 30]]
    torch.testing.assert_close(vars(found.target.instances()), vars(expected.target.instances()))
    assert torch.equal(found.image, expected.image)


def test_a_dataset_gets_a_holdout_and_combines_with_a_folder(given, shapes):
    alone = load_dataset(given(data={"train": Squares()}).data, read_own=read_own_dataset)
    assert alone.classes == ("left", "right") and len(alone.splits["train"]) + len(alone.splits["val"]) == 10
    sources = [{"root": shapes}, {"name": "own", "train": Squares(), "val": Squares()}]
    both = load_dataset(given(data={"sources": sources, "leaked_images": "keep"}).data, read_own=read_own_dataset)
    assert (len(both.splits["train"]), len(both.splits["val"]), len(both.classes)) == (24, 19, 5)
    sample = SampleReader(both.splits["train"], True).sample(23, TransformParams((40, 60), (40, 60)))
    assert [both.classes[label] for label in sample.target.labels] == ["left", "right"]


@pytest.mark.parametrize(
    ("items", "says"),
    [
        (torch.utils.data.DataLoader(Squares()), "give its dataset"),
        (torch.utils.data.Subset(Squares(), []), "is empty"),
        (Squares(changed(boxes=lambda boxes: boxes / 60)), "fractions"),
        (Squares(changed(boxes=lambda _: torch.tensor([[5, 10, 10, 10], [45, 20, 10, 10]]))), "width, height"),
        (Squares(changed(labels=lambda labels: labels + 1)), "no classes[3]"),
        (Squares(lambda image, target: (image, [target])), "a list as the target"),
    ],
)
def test_a_wrong_dataset_is_named(given, items, says):
    with refusal("data.train.dataset", says):
        load_dataset(given(data={"train": items}).data, read_own=read_own_dataset)


def test_a_dataset_that_does_not_repeat_itself_may_train_but_not_validate(given, messages):
    load_dataset(given(data={"train": Squares(Counting()), "val": Squares()}).data, read_own=read_own_dataset)
    assert any("a resume is not as if never stopped" in line for line in messages)
    with refusal("data.val.dataset", "another truth"):
        load_dataset(given(data={"train": Squares(), "val": Squares(Counting())}).data, read_own=read_own_dataset)


@pytest.mark.parametrize(
    ("optim", "kind"),
    [
        ({"name": "RAdam"}, torch.optim.RAdam),
        ({"name": "lion"}, timm.optim.Lion),
        ({"_target_": "torch.optim.RMSprop", "alpha": 0.5}, torch.optim.RMSprop),
        ({"_target_": "timm.optim.Lamb"}, timm.optim.Lamb),
        (functools.partial(torch.optim.Adamax, eps=1e-6), torch.optim.Adamax),
    ],
)
def test_any_optimiser_gets_the_parameter_groups(given, optim, kind):
    def groups(optimizer):
        return [(len(group["params"]), group["lr_scale"], group["weight_decay"]) for group in optimizer.param_groups]

    model, config = tiny_model(), given(optim=optim).optim
    try_optimizer(config)
    optimizer = build_optimizer(model, config)
    assert type(optimizer) is kind and groups(optimizer) == groups(build_optimizer(model, tiny_config().optim))


@pytest.mark.parametrize(("name", "says"), [("lbfgs", "without a closure"), ("adamm", "Choose from")])
def test_an_optimiser_that_cannot_work_is_refused(name, says):
    with refusal(name, says):
        try_optimizer(tiny_config(f"optim.name={name}").optim)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("linear", [1, 0.5, 0.2, 0.1]),
        ("step", [1, 1, 0.1, 0.01]),
        ("constant", [1, 1, 1, 1]),
        (lambda step: 1 / (1 + step), [1, 1 / 51, 1 / 81, 1 / 91]),
        (lambda step, total: step / total, [0, 0.5, 0.8, 0.9]),
    ],
)
def test_schedules(given, schedule, factors):
    config = given(optim={"schedule": schedule, "warmup_steps": 0, "final_lr_scale": 0}).optim
    try_schedule(config, 100)
    assert [build_schedule(config)(step, 100) for step in (0, 50, 80, 90)] == pytest.approx(factors)


@pytest.mark.parametrize(
    ("schedule", "says"), [(torch.optim.lr_scheduler.StepLR, "scheduler object"), (lambda step: -1, "gave [-1")]
)
def test_a_wrong_schedule_is_named(given, schedule, says):
    with refusal("optim.schedule", says, "function of (step)"):
        try_schedule(given(optim={"schedule": schedule}).optim, 100)


def totals(predictions, truth):
    pixels = sum(int((found["masks"] & true["masks"]).sum()) for found, true in zip(predictions, truth, strict=True))
    return {"images": len(truth), "objects": sum(len(true["labels"]) for true in truth), "pixels": pixels}


def test_metrics_get_every_image_with_its_truth(given, dataset):
    config = given(val={"metrics": {"totals": totals, "overlap": IntersectionOverUnion()}})
    try_metrics(config, dataset)
    truth = truth_rows(dataset.splits["val"], True)
    perfect = [row | {"score": 1.0} for row in truth]
    inputs = partial(task_of(config).metric_inputs, dataset.splits["val"], perfect, list(range(9)))
    found = own_metrics(config.val.metrics, dataset.classes, inputs)
    assert (found["totals/images"], found["totals/objects"]) == (9, len(truth))
    assert found["totals/pixels"] == pytest.approx(sum(row["area"] for row in truth), rel=0.02)
    assert 0 < found["overlap/iou"] <= 1


@pytest.mark.parametrize(("metric", "says"), [(lambda p, t: "good", "gave 'good'"), (lambda p, t: p["x"], "TypeError")])
def test_a_wrong_metric_is_named(given, dataset, metric, says):
    with refusal("val.metrics.mine", says, "(predictions, truth)"):
        try_metrics(given(val={"metrics": {"mine": metric}}), dataset)


@pytest.mark.parametrize(
    ("callback", "key"),
    [
        (callbacks.BackboneFinetuning(), "backbone.freeze"),
        (callbacks.BatchSizeFinder(), "micro_batch_size"),
        (callbacks.LearningRateFinder(), "optim.lr"),
        (callbacks.GradientAccumulationScheduler({0: 2}), "batch_size"),
        (callbacks.StochasticWeightAveraging(0.1), "ema.decay"),
        (callbacks.EMAWeightAveraging(), "ema.decay"),
        (callbacks.TQDMProgressBar(), "logger"),
    ],
)
def test_a_stock_callback_that_cannot_work_is_refused_with_the_key_for_its_job(given, callback, key):
    with refusal(type(callback).__name__, key):
        check_callbacks(given(callbacks=[callback]).callbacks)


def test_an_object_that_cannot_reach_the_ranks_is_named(given):
    with refusal("data.train.dataset", "on first use"):
        given(data={"train": Squares(step for step in ())})
