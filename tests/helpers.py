"""Building configs, models and small datasets in tests."""

import json
import os
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from detfit.config.compose import compose
from detfit.datasets.intake import load_dataset
from detfit.errors import UserError
from detfit.models.build import ModelSpec, build_detector
from harness import TINY

CLASSES = ["disc", "square", "triangle"]


USER_CODE = ("--config-dir", str(Path(__file__).parent / "user_code"))


@contextmanager
def downloading():
    """Around a download of weights. Without a network the test is skipped, but in CI it fails."""
    try:
        yield
    except UserError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


def own_backbone(**arguments):
    return (*USER_CODE, "+backbone._target_=plugins.Convs", *(f"+backbone.{k}={v}" for k, v in arguments.items()))


@cache
def _composed(*overrides):
    return compose(overrides).config


def tiny_config(*overrides):
    """Composing takes a fifth of a second, so only a config with a path in it is made anew."""
    has_path = any(key in override for override in overrides for key in ("weights=", "init_from="))
    return (_composed.__wrapped__ if has_path else _composed)(*TINY, *overrides)


def tiny_model(*overrides, classes=CLASSES):
    return build_detector(tiny_config(*overrides), ModelSpec(classes, list(range(len(classes))), 100))


def initial_weights(*overrides):
    return {f"model.{name}": tensor for name, tensor in tiny_model(*overrides).state_dict().items()}


def load(root, *overrides, with_validation=False):
    data = _composed(*overrides).data.model_copy(update={"root": str(Path(root).absolute())})
    return load_dataset(data, with_validation)


def write_image(path, size=(100, 80), seed=0, **options):
    """Noise of (width, height)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 255, (size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, **options)


def write_text(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def coco(annotations=({},), images=({},), categories=({"id": 1, "name": "cat"},)):
    """A COCO file's content. Each record is a default with the given changes; None removes a key."""

    def record(defaults, changes):
        return {key: value for key, value in (defaults | changes).items() if value is not None}

    image = {"width": 100, "height": 80}
    annotation = {"image_id": 1, "category_id": 1, "bbox": [10, 20, 30, 40], "area": 1200, "iscrowd": 0}
    return {
        "images": [record(image | {"id": n, "file_name": f"{n}.jpg"}, c) for n, c in enumerate(images, 1)],
        "annotations": [record(annotation | {"id": n}, c) for n, c in enumerate(annotations, 1)],
        "categories": [dict(category) for category in categories],
    }


def write_coco(root, content=None, file="annotations.json", folder="images", **records):
    """Write a COCO file, and an image called N.jpg for each of its images."""
    content = content or coco(**records)
    for number in range(1, len(content["images"]) + 1):
        write_image(root / folder / f"{number}.jpg", seed=number)
    write_text(root / file, json.dumps(content))
    return root


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def with_its_task(option):
    """The overrides that choose a config group's option. A segmenter needs its experiment."""
    return ["+experiment=semantic", option] if option in ("model=segmenter", "model=smp") else [option]
