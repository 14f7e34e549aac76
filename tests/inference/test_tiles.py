import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask
from torchvision.ops import masks_to_boxes

from detfit.config.schema import Tiles
from detfit.datasets.masks import polygon_rle
from detfit.images import blocks
from detfit.images.views import views_of
from detfit.inference.detect import by_view, detect
from detfit.loading.augment import TransformParams
from detfit.loading.batches import InferenceBatches
from detfit.report.drawing import shapes_of_rows
from detfit.structures.batches import Instances
from detfit.structures.geometry import Resize
from detfit.structures.rle import rle_edges
from detfit.tasks.merging import RowCollector
from harness import differences, run

TILES = Tiles(size=200, overlap=0.25, whole_image=0.1)


class Oracle:
    """Finds whatever it can see of each object. An object's pixels are full in green, and its number is in red."""

    def __init__(self, masks):
        self.masks = masks

    def predict(self, batch):
        found = []
        for image, (height, width) in zip(batch.images, batch.sizes, strict=True):
            red, green, _ = image[:, :height, :width]
            numbers = red[green == 255].unique()
            masks = (green == 255) & (red == numbers[:, None, None])
            boxes = masks_to_boxes(masks).float() + torch.tensor([0, 0, 1, 1])
            labels, scores = torch.zeros(len(numbers), dtype=torch.long), 0.5 + masks.float().mean(dim=(1, 2)) / 2
            found.append(Instances(boxes, labels, masks.float() if self.masks else None, scores))
        return found


def found_in(outlines, masks, tiles=TILES, model=Oracle):
    image = Image.new("RGB", (700, 560))
    for number, outline in enumerate(outlines, 1):
        ImageDraw.Draw(image).polygon(outline, fill=(number, 255, 0))
    batches = InferenceBatches([(560, 700)], lambda _: image, Resize("longest", 200, tile=200), 4, tiles=tiles)
    collector, done = RowCollector("instances", tiles.overlap), {}
    for item in map(batches.__getitem__, range(len(batches))):
        done |= collector.add(by_view(item, detect(model(masks), item, "32-true", torch.device("cpu"))))
    owners = np.asarray(image)[..., 0]
    truth = [coco_mask.encode(np.asfortranarray(owners == n, np.uint8)) for n in range(1, len(outlines) + 1)]
    if masks:
        return coco_mask.iou([row["segmentation"] for row in done[0]], truth, [0] * len(truth))
    return coco_mask.iou(np.array([row["bbox"] for row in done[0]]), coco_mask.toBbox(truth), [0] * len(truth))


def disc(x, y, radius):
    return [(x + radius * np.cos(angle), y + radius * np.sin(angle)) for angle in np.arange(24) * np.pi / 12]


@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize("radius", [8, 30, 60, 130])
def test_an_object_anywhere_is_found_once_and_whole(radius, masks):
    random, step = np.random.default_rng(radius), 2 * radius + 45
    places = [(x, y) for x in range(radius, 665 - radius, step) for y in range(radius, 525 - radius, step)]
    overlaps = found_in([disc(*(place + random.uniform(0, 35, 2)), radius) for place in places], masks)
    assert overlaps.shape == (len(places), len(places)) and overlaps.max(axis=0).min() > 0.97


@pytest.mark.parametrize("whole_image", [0.1, 0])
def test_a_slanting_crack_across_many_tiles_is_one_object(whole_image):
    tiles = TILES.model_copy(update={"whole_image": whole_image})
    overlaps = found_in([[(20, 30), (40, 20), (680, 530), (660, 540)], disc(600, 100, 20)], True, tiles)
    assert overlaps.shape == (2, 2) and overlaps.max(axis=0).min() > 0.97


class Mistaken(Oracle):
    """In a tile, it finds only the middle of what is cut, and takes some of that for another class."""

    def predict(self, batch):
        found = super().predict(batch)
        for own, size in zip(found, batch.sizes, strict=True):
            if size == (200, 200) and len(own):
                own.boxes[:, 2] -= (own.boxes[:, 2] - own.boxes[:, 0]) / 4
                own.labels.fill_(int(own.boxes[0, 1] > 0))
                if self.masks:
                    own.masks[:, :, int(own.boxes[0, 2]) :] = 0
                    own.masks[:, 40:120] = 0
        return found


@pytest.mark.parametrize("masks", [True, False])
def test_poor_pieces_neither_spoil_nor_double_a_large_object(masks):
    overlaps = found_in([disc(350, 280, 230)], masks, model=Mistaken)
    assert overlaps.shape == (1, 1) and overlaps[0, 0] > 0.95


@pytest.mark.parametrize("size", [(200, 201), (90, 1000), (1234, 777)])
def test_tiles_cover_the_image_and_overlap(size):
    *tiles, whole = views_of(0, size, TILES)
    assert whole.region == (0, 0, size[1], size[0]) and whole.views == len(tiles) + 1
    for axis, side in enumerate(size[::-1]):
        starts, ends = np.unique([view.region[axis::2] for view in tiles], axis=0).T
        assert (starts[0], ends[-1]) == (0, side) and (ends[:-1] - starts[1:] >= 50).all()
    assert len(views_of(0, (200, 150), TILES)) == 1


@pytest.mark.parametrize(("name", "tolerance"), [("a.png", 1), ("a.jpg", 2)])
def test_windows_come_from_one_decode(tmp_path, monkeypatch, name, tolerance):
    noise = np.random.default_rng(0).integers(0, 255, (12, 16, 3), np.uint8)
    Image.fromarray(noise).resize((1301, 1100), Image.Resampling.BICUBIC).save(tmp_path / name)
    whole, decode, decodes = Image.open(tmp_path / name), blocks.decode, []
    monkeypatch.setattr(blocks, "decode", lambda *arguments: decodes.append(1) or decode(*arguments))

    def error(box, size):
        window = blocks.read_window(tmp_path / name, (1100, 1301), True, box, size)
        return np.abs(np.int16(window) - np.int16(whole.resize(size[::-1], Image.Resampling.BILINEAR, box))).mean()

    windows = [((400.5, 450, 700, 650), (200, 300)), ((1101, 900, 1301, 1100), (256, 256))]
    assert max(error(*window) for window in windows) < tolerance and error((0, 0, 1301, 1100), (220, 260)) < 3
    assert len(decodes) == 1
    archive = blocks._archive_of(tmp_path / name, (1100, 1301), True)
    archive.write_bytes(archive.read_bytes()[:1000])
    assert error(*windows[0]) < tolerance and len(decodes) == 2


def test_no_mask_is_drawn_at_the_size_of_a_huge_image():
    size = (20_000, 20_000)
    rle = polygon_rle([[15_000, 15_100, 15_040, 15_100, 15_040, 15_130, 15_000, 15_130]], size)
    tracemalloc.start()
    edges = TransformParams(size, (256, 256), top=15_000, left=14_900).mask(rle_edges([rle])[0], size)
    (shape,) = shapes_of_rows([{"category_id": 0, "segmentation": rle}], size)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.diff(edges)[::2].sum() == shape.mask.sum() == 1200 and edges[0] == 100 * 256 + 100
    assert shape.mask_corner == (15_000, 15_100) and peak < 2**20


def test_a_tiled_run_is_the_same_on_any_rank_count(exact, tmp_path):
    tiled = (*exact, "tiles.size=112", "tiles.whole_image=0.3", "epochs=1", "model.score_threshold=0.2")
    run(*tiled, "run_dir=one")
    run(*tiled, "run_dir=two", "trainer.devices=2", "data.workers=1")
    assert differences(tmp_path / "one", tmp_path / "two") == []
