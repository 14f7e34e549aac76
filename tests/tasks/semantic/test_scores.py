from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from hypothesis.strategies import integers
from PIL import Image
from sklearn.metrics import jaccard_score

from detfit.config.compose import compose
from detfit.structures.rle import rle_of
from detfit.structures.run_lengths import edges_of
from detfit.tasks.evaluation import draw_counts
from detfit.tasks.own_metrics import own_metrics
from detfit.tasks.semantic.evaluation import score_split
from detfit.tasks.semantic.label_map import NO_CLASS, LabelMap
from detfit.tasks.task import task_of
from tests.tasks.semantic.scenes import IGNORED, TINY, write_scenes


def open_scenes(root, *settings):
    config = compose([*TINY, f"data.root={root}", *settings]).config
    return config, task_of(config).load_dataset(config.data)


def rows_of(position, labels):
    row = {"image_id": position, "score": 1.0}
    masks = {label: rle_of(edges_of(labels == label), labels.shape) for label in np.unique(labels).tolist()}
    return [row | {"category_id": label, "segmentation": mask} for label, mask in masks.items()]


def noisy(scenes, split):
    """Each image's truth, and a prediction in which the more pixels are wrong the later the image."""
    random = np.random.default_rng(0)
    true = [np.array(Image.open(scenes / "valannot" / split.path(position).name)) for position in range(len(split))]
    wrong = [(own == IGNORED) | (random.random(own.shape) < number / 10) for number, own in enumerate(true)]
    return true, [
        np.where(where, random.integers(3, size=own.shape), own) for own, where in zip(true, wrong, strict=True)
    ]


def miou_of(true, predicted):
    true, predicted = (np.concatenate([own.ravel() for own in side]) for side in (true, predicted))
    return jaccard_score(true[true != IGNORED], predicted[true != IGNORED], average="macro")


@given(arrays(np.int64, array_shapes(min_dims=2, max_dims=2, max_side=6), elements=integers(NO_CLASS, 2)))
def test_runs_hold_any_picture(pixels):
    masks = list(LabelMap.of_pixels(pixels).masks())
    assert all(np.array_equal(edges, edges_of(pixels == label)) for label, edges in masks)
    assert np.array_equal(LabelMap.painted(masks, pixels.shape).pixels(np.array([0, 1, 2, NO_CLASS])), pixels)


def test_a_resample_has_the_miou_of_copies_of_its_images(scenes):
    _, dataset = open_scenes(scenes)
    true, predicted = noisy(scenes, dataset.splits["val"])
    found = score_split(
        dataset, "val", [row for pair in enumerate(predicted) for row in rows_of(*pair)], list(range(5))
    )
    counts = np.vstack([np.ones(5), draw_counts(5)[:4]])
    for own, miou in zip(counts.astype(int), found.resampled("miou", dataset.classes, counts), strict=True):
        drawn = np.repeat(range(5), own)
        assert miou == pytest.approx(miou_of([true[n] for n in drawn], [predicted[n] for n in drawn]))


def test_a_class_counts_once_it_is_in_the_truth_or_the_prediction(tmp_path):
    write_scenes(tmp_path / "data", train=3, val=2)
    (tmp_path / "data/classes.txt").write_text("ground\ndisc\nbar\nspare")
    _, dataset = open_scenes(tmp_path / "data")
    labels = np.array(Image.open(tmp_path / "data/valannot/val1.png"))
    labels[labels == IGNORED] = 3
    perfect = score_split(dataset, "val", rows_of(1, labels), [0, 1]).as_json()
    assert (perfect["miou"], perfect["iou_by_class"]["spare"]) == (1, None)
    labels[-1, -1] = 3
    assert score_split(dataset, "val", rows_of(1, labels), [0, 1]).metrics["miou"] == pytest.approx(0.75, abs=1e-3)


def test_a_pixel_without_a_prediction_is_wrong(scenes):
    _, dataset = open_scenes(scenes)
    true, _ = noisy(scenes, dataset.splits["val"])
    rows = [row for pair in enumerate(true) for row in rows_of(*pair) if row["category_id"] < 2]
    found = score_split(dataset, "val", rows, list(range(5)))
    assert found.by_class["iou"] == {"ground": 1, "disc": 1, "bar": 0} and found.metrics["pixel_accuracy"] < 1


def test_an_own_metric_gets_label_maps(scenes):
    metric = "{_target_:torchmetrics.classification.MulticlassJaccardIndex,ignore_index:-1}"
    config, dataset = open_scenes(scenes, f"+val.metrics.mine={metric}")
    true, predicted = noisy(scenes, split := dataset.splits["val"])
    rows = [row for pair in enumerate(predicted) for row in rows_of(*pair)]
    found = own_metrics(
        config.val.metrics, dataset.classes, lambda: task_of(config).metric_inputs(split, rows, list(range(5)))
    )
    assert found["mine"] == pytest.approx(miou_of(true, predicted))


def test_a_class_that_a_source_does_not_label_is_excused_in_its_background_alone(scenes):
    _, dataset = open_scenes(scenes)
    split, true = dataset.splits["val"], noisy(scenes, dataset.splits["val"])[0]
    split = replace(split, sources=(replace(split.sources[0], unlabelled=frozenset({2})),))
    dataset = replace(dataset, classes=("background", "disc", "bar"), splits={"val": split})
    found = score_split(dataset, "val", rows_of(1, np.full_like(true[1], 2)), [1])
    assert found.by_class["iou"]["background"] is None and found.by_class["iou"]["disc"] == 0
