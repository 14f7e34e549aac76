import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness import run
from tests.helpers import write_image


def plan_for(side, thickness, *settings):
    """Of square images that are crossed by bands of that many pixels."""
    mask = np.zeros((side, side), np.uint8)
    mask[side // 2 :][:thickness], mask[:, side // 4 :][:, :thickness] = 255, 255
    Path("data/masks").mkdir(parents=True)
    for name in ("north", "east", "south"):
        write_image(Path(f"data/images/{name}.jpg"), (side, side), seed=len(name) + ord(name[0]))
        Image.fromarray(mask).save(f"data/masks/{name}.png")
    run("check", "+experiment=semantic", "data.root=data", "output=check.json", *settings)
    return json.loads(Path("check.json").read_text())["plan"]


@pytest.mark.parametrize(
    ("side", "thickness", "size", "tile"),
    [(1280, 200, 256, None), (512, 3, 512, None), (1280, 3, 640, 640), (96, 20, 192, None)],
    ids=[
        "broad regions shrink",
        "thin lines keep their pixels",
        "and get tiles in a large image",
        "a small image grows",
    ],
)
def test_the_resolution_follows_the_thinnest_class(side, thickness, size, tile):
    plan = plan_for(side, thickness)
    assert (plan["image_size"], plan["tiles.size"]) == (size, tile)
    assert plan["augment.crop"] == (None if size <= 256 else pytest.approx(256 / size, abs=1e-3))
