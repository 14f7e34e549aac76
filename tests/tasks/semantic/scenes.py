"""A small dataset of class masks, and a tiny segmenter for it."""

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ["ground", "disc", "bar"]
IGNORED = 255
TINY = (
    "+experiment=semantic",
    "backbone.name=test_resnet",
    "backbone.pretrained=false",
    "model.channels=16",
    "optim.warmup_steps=2",
    "image_size=64",
    "batch_size=4",
    "epochs=2",
    "val.every_epochs=1",
    "logger=none",
    "guards.restarts=0",
    "trainer.precision=32-true",
)
_COLOURS = np.array([(60, 110, 60), (220, 60, 60), (70, 70, 230)])


def scene(seed, size=(96, 72)):
    """An image of (width, height) and its labels, with an ignored corner."""
    random, labels = np.random.default_rng(seed), Image.new("L", size)
    canvas = ImageDraw.Draw(labels)
    for _ in range(max(1, size[0] * size[1] // 7000)):
        x, y, left, top = (random.random(4) * np.tile(np.subtract(size, 36), 2)).tolist()
        canvas.rectangle((left, top, left + 35, top + 14), fill=2)
        canvas.ellipse((x, y, x + 30, y + 30), fill=1)
    labels = np.array(labels)
    pixels = (_COLOURS[labels] + random.normal(0, 12, (*labels.shape, 3))).clip(0, 255).astype(np.uint8)
    labels[:8, :8] = IGNORED
    return Image.fromarray(pixels), labels


def write_scenes(root, train=14, val=5):
    """The first image of each split is all ignored, and the sizes differ."""
    for split, count, first_seed in (("train", train, 0), ("val", val, 100)):
        for folder in (split, f"{split}annot"):
            (root / folder).mkdir(parents=True)
        for number in range(count):
            image, labels = scene(first_seed + number, (96, 72) if number % 3 else (70, 90))
            image.save(root / split / f"{split}{number}.png")
            labels = labels if number else np.full_like(labels, IGNORED)
            Image.fromarray(labels).save(root / f"{split}annot" / f"{split}{number}.png")
    (root / "classes.txt").write_text("\n".join(CLASSES))
