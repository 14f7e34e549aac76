import numpy as np
import pytest
from PIL import Image

from detfit.config.compose import compose
from detfit.errors import UserError
from detfit.loading.batches import TrainingBatches
from detfit.loading.samples import SampleReader
from detfit.loading.step_plan import Sharding, StepPlan, Timeline
from detfit.structures.geometry import Resize
from detfit.tasks.semantic.label_map import NO_CLASS
from detfit.tasks.semantic.targets import truth_of
from detfit.tasks.task import task_of
from tests.datasets.class_mask_sets import write_plain
from tests.helpers import write_coco
from tests.tasks.semantic.scenes import IGNORED, TINY


def truth(root, *settings, position=0):
    """The classes, their ids, and one training image's labels."""
    config = compose([*TINY, f"data.root={root}", *settings]).config
    dataset = task_of(config).load_dataset(config.data, with_validation=False)
    labels = truth_of(dataset.splits["train"], position).pixels(np.r_[: len(dataset.classes), NO_CLASS])
    return dataset.classes, dataset.category_ids, labels


def rectangle(category, x, y, width, height, **changes):
    outline = [[x, y, x + width, y, x + width, y + height, x, y + height]]
    box = {"bbox": [x, y, width, height], "area": width * height}
    return {"category_id": category, "segmentation": outline} | box | changes


@pytest.fixture
def instances(tmp_path):
    objects = [
        rectangle(7, 20, 20, 10, 10),
        rectangle(3, 10, 10, 40, 40),
        rectangle(3, 60, 10, 20, 20, iscrowd=1),
        rectangle(7, 60, 50, 20, 20, segmentation=None),
    ]
    categories = [{"id": 3, "name": "table"}, {"id": 7, "name": "cup"}]
    return write_coco(tmp_path / "data", annotations=objects, images=[{}, {}], categories=categories)


def test_instances_are_painted_with_the_smaller_on_top_and_a_bare_box_ignored(instances):
    expected = np.zeros((80, 100), int)
    expected[10:50, 10:50], expected[20:30, 20:30], expected[10:30, 60:80], expected[50:70, 60:80] = 1, 2, 1, NO_CLASS
    classes, ids, labels = truth(instances)
    assert (classes, ids) == (("background", "table", "cup"), [0, 3, 7]) and np.array_equal(labels, expected)
    assert not truth(instances, position=1)[2].any()


def test_a_class_that_is_left_out_is_background_and_not_ignored(instances, scenes):
    classes, _, labels = truth(instances, "data.classes=[table]")
    assert classes == ("background", "table") and (labels[25, 25], labels[15, 15]) == (0, 1)
    classes, ids, labels = truth(scenes, "data.classes=[disc]", position=1)
    values = np.array(Image.open(scenes / "trainannot/train1.png"))
    assert classes == ("background", "disc") and ids == [0, 1]
    assert np.array_equal(labels, np.where(values == IGNORED, NO_CLASS, values == 1))


def test_boxes_alone_and_a_single_class_are_refused(tmp_path, scenes):
    with pytest.raises(UserError, match=r"has only boxes.*coco_det"):
        truth(write_coco(tmp_path / "boxes"))
    with pytest.raises(UserError, match=r"nothing to tell apart.*ignore_index=null"):
        truth(scenes, "data.ignore_index=[0,2,255]")


@pytest.mark.parametrize("settings", [("+experiment=semantic", "model=detr"), ("model=segmenter",)])
def test_a_model_of_the_other_task_is_refused(settings):
    with pytest.raises(UserError, match="This model is for task="):
        compose(settings)


def test_small_windows_find_a_class_that_is_scattered_over_its_image(tmp_path):
    mask = np.zeros((800, 800), np.uint8)
    mask[:12, :12] = mask[-12:, -12:] = 1
    settings = f"data.root={write_plain(tmp_path / 'data', mask)}", "augment.crop=0.1", "augment.crop_at_object=1"
    config = compose([*TINY, *settings]).config
    split = task_of(config).load_dataset(config.data, with_validation=False).splits["train"]
    reader, plan = SampleReader(split, True, masks=True), StepPlan(split, 0, 1, Timeline(1, 40))
    batches = TrainingBatches(reader, plan, Sharding(1, 1, False), 0, Resize("longest", 800), config.augment, 0)
    assert sum(1 in batches[step].batches[0].targets[0].labels for step in range(40)) > 10
