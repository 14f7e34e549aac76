"""Images with more bits or bands than a picture has: scaled from the training images, and the same way ever after."""

import json
import re
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import detfit
from detfit.config.checking import check
from detfit.datasets.scaling_choice import require_fitting_scaling, settle_scaling
from detfit.errors import UserError
from detfit.images.blocks import read_window
from detfit.images.decoding import UnreadableImageError, decode, read_size
from detfit.images.scaling import AS_VIEWED, Raster, Scaling
from detfit.loading.samples import SampleReader
from detfit.models.onnx_graph import as_picture
from detfit.runs.checkpoints import read_checkpoint
from harness import TINY, checkpoint, run
from tests.helpers import load, tiny_config, truncate, write_text

AUTO = ("data.bands", "data.pixel_range")
RELEASE = Path(__file__).parents[1] / "released/c3dfa86"
BLACK, WHITE = [0, 0, 0], [255, 255, 255]


def scene(ground, thing, dtype):
    values = np.full((80, 100, *np.shape(ground)), ground, dtype)
    values[20:60, 10:40] = thing
    return values


def save(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".tif":
        tifffile.imwrite(path, values, **options)
    else:
        path.write_bytes(imagecodecs.png_encode(values))
    return path


def dataset_of(root, values, suffix="tif", *overrides, **options):
    """YOLO, which leaves the sizes to be read from the files."""
    write_text(root / "classes.txt", "thing")
    for stem in "ab":
        save(root / f"images/{stem}.{suffix}", values, **options)
        write_text(root / f"labels/{stem}.txt", "0 0.25 0.5 0.3 0.5")
    typed = [override.partition("=")[0] for override in overrides]
    return settle_scaling(load(root, *overrides), set(AUTO) - set(typed))


def colours(dataset):
    """Of the ground and of the object, as a model gets them."""
    pixels = np.asarray(SampleReader(dataset.splits["train"], True).image(0))
    assert pixels.shape == (80, 100, 3)
    return pixels[70, 90].tolist(), pixels[40, 20].tolist()


@pytest.mark.parametrize(
    ("ground", "thing", "dtype", "suffix", "options"),
    [
        (600, 3200, "u2", "png", {}),
        ((260,) * 3, (500,) * 3, "u2", "png", {}),
        ((260, 65535), (500, 65535), "u2", "png", {}),
        ((260, 260, 260, 65535), (500, 500, 500, 65535), "u2", "png", {}),
        ((260,) * 3, (500,) * 3, "u2", "tif", {"photometric": "rgb", "compression": "lzw", "tile": (32, 32)}),
        (600, 3200, ">u2", "tif", {"byteorder": ">", "bigtiff": True}),
        (-1000, 400, "i2", "tif", {}),
        (-100, 20, "i1", "tif", {}),
        (2**24 + 1, 2**24 + 3, "u4", "tif", {}),
        (280, 310, "f4", "tif", {"compression": "zlib", "predictor": True}),
        ((-0.5,) * 3, (0.25,) * 3, "f8", "tif", {"photometric": "rgb"}),
    ],
)
def test_deep_values_fill_the_range(tmp_path, ground, thing, dtype, suffix, options):
    dataset = dataset_of(tmp_path, scene(ground, thing, dtype), suffix, **options)
    assert dataset.scaling == (None, (np.ravel(ground)[0], np.ravel(thing)[0]))
    assert (colours(dataset), dataset.problems.counts) == ((BLACK, WHITE), {"deep_image": 2})


def test_gaps_and_hot_pixels_do_not_set_the_range_and_rare_objects_do(tmp_path):
    values = np.random.default_rng(0).uniform(100, 110, (400, 400)).astype("f4")
    values[:40], values[40:80], values[80:120], values[300, 300], values[200:204, 200:204] = (
        -9999,
        np.nan,
        -3e38,
        1e6,
        500,
    )
    write_text(tmp_path / "classes.txt", "thing")
    write_text(tmp_path / "labels/a.txt", "0 0.505 0.505 0.01 0.01")
    path = save(tmp_path / "images/a.tif", values)
    scaling = settle_scaling(load(tmp_path), AUTO).scaling
    assert scaling.pixel_range == pytest.approx((100, 500), abs=0.1)
    assert np.asarray(decode(path, scaling=scaling))[[0, 50, 100, 300], 300, 0].tolist() == [0, 0, 0, 255]


EIGHT = scene(range(8), range(100, 108), "u1")


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (EIGHT, {"photometric": "minisblack", "planarconfig": "contig"}),
        (EIGHT.transpose(2, 0, 1), {"photometric": "minisblack", "planarconfig": "separate"}),
        (EIGHT.transpose(2, 0, 1), {"metadata": None}),
        (EIGHT.transpose(2, 0, 1), {"imagej": True}),
        (EIGHT, {}),
    ],
    ids=["together", "apart", "pages", "ImageJ", "a page for each row"],
)
def test_bands_are_picked_however_they_are_stored(tmp_path, values, options):
    dataset = dataset_of(tmp_path, values, **options)
    assert (colours(dataset), dataset.problems.counts) == (([0, 1, 2], [100, 101, 102]), {"many_bands": 2})
    assert colours(dataset_of(tmp_path, values, "tif", "data.bands=[7,0,3]", **options))[0] == [7, 0, 3]
    assert colours(dataset_of(tmp_path, values, "tif", "data.bands=5", **options))[0] == [5, 5, 5]
    with pytest.raises(UnreadableImageError, match=r"data\.bands names band 8, and it has only the bands 0 to 7"):
        decode(tmp_path / "images/a.tif", scaling=Scaling((8,)))


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_a_fourth_band_is_told_from_transparency(tmp_path, suffix):
    dataset = dataset_of(tmp_path / "band", scene((40, 40, 40, 20), (200, 200, 200, 30), "u1"), suffix)
    assert (colours(dataset), dataset.problems.counts) == (([40] * 3, [200] * 3), {"fourth_band": 2})
    dataset = dataset_of(tmp_path / "alpha", scene((40, 40, 40, 0), (200, 200, 200, 255), "u1"), suffix)
    assert (colours(dataset), dataset.scaling, dataset.problems.counts) == ((WHITE, [200] * 3), AS_VIEWED, {})


def test_a_thumbnail_is_no_band_and_a_range_leaves_8_bit_images_alone(tmp_path):
    dataset_of(tmp_path, scene(40, 200, "u1"))
    save(tmp_path / "images/a.tif", np.zeros((8, 10), "u1"), append=True)
    dataset = settle_scaling(load(tmp_path, "data.pixel_range=[600,3200]"), ["data.bands"])
    assert (colours(dataset), dataset.problems.counts) == (([40] * 3, [200] * 3), {})


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_scaled_image_is_turned_like_any_other(tmp_path, suffix, orientation):
    tags = Image.Exif()
    tags[274] = orientation
    Image.fromarray(scene(0, 65535, "u2")[:, :90]).save(path := tmp_path / f"a.{suffix}", exif=tags)
    Image.fromarray(scene(0, 255, "u1")[:, :90]).save(plain := tmp_path / "plain.png", exif=tags)
    scaled = decode(path, scaling=Scaling(None, (0, 100)))
    assert scaled.size[::-1] == read_size(path) and scaled.tobytes() == decode(plain).tobytes()


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_a_damaged_deep_image_gives_its_reason(tmp_path, suffix):
    truncate(path := save(tmp_path / f"a.{suffix}", np.random.default_rng(0).integers(0, 4096, (80, 100, 3), "u2")))
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode(path, scaling=Scaling(None, (0, 4095)))


def test_tiles_follow_the_scaling_and_not_the_cache(tmp_path):
    path = save(tmp_path / "a.png", scene(600, 3200, "u2"))
    for scaling, grey in ((AS_VIEWED, 12), (Scaling(None, (600, 3200)), 255), (Scaling(None, (0, 16000)), 51)):
        assert read_window(path, (80, 100), True, (15, 25, 35, 55), (30, 20), scaling).getpixel((9, 9)) == (grey,) * 3


@pytest.mark.parametrize(
    ("values", "overrides", "kind"),
    [(scene(3, 12, "u1"), (), "mostly_flat"), (scene(600, 3200, "u2"), ("data.pixel_range=null",), "wrong_scaling")],
)
def test_pictures_are_flat_in_their_files_or_by_the_scaling(tmp_path, values, overrides, kind):
    assert dataset_of(tmp_path, values, "png", *overrides).problems.counts == {kind: 2}


@pytest.mark.parametrize(
    ("name", "values"), [("a.png", scene(600, 3200, "u2")), ("b.tif", EIGHT)], ids=["deep", "bands"]
)
def test_a_trained_model_refuses_images_that_its_scaling_does_not_fit(tmp_path, name, values):
    path = save(tmp_path / name, values)

    def require(*settings):
        require_fitting_scaling(
            1, lambda _: path, tiny_config("data.pixel_range=null", "data.bands=null", *settings).data
        )

    with pytest.raises(UserError) as caught:
        require()
    remedies = re.findall(r"data\.\w+=\[.*?\]", str(caught.value))
    assert remedies[0] in ("data.pixel_range=[600.0,3200.0]", "data.bands=[0,1,2]")
    require(*remedies[:-1])
    require(remedies[-1])


def test_an_older_checkpoint_keeps_its_scaling(tmp_path):
    assert Scaling.of(check(read_checkpoint(RELEASE / "model.safetensors").config).data) == AS_VIEWED
    deep = save(tmp_path / "a.tif", scene((600,) * 3, (3200,) * 3, "u2"), photometric="rgb")
    four = save(tmp_path / "b.tif", scene((40, 40, 40, 0), (200, 200, 200, 255), "u1"))
    assert [decode(path).getpixel((0, 0)) for path in (deep, four)] == [(2, 2, 2), (255, 255, 255)]


@pytest.mark.parametrize(
    ("bands", "count"), [(None, 1), (None, 2), (None, 4), ((0, 1, 2), 1), ((0, 1, 2), 4), ((1, 0), 2), ((3,), 4)]
)
def test_the_onnx_graph_scales_as_the_decoder_does(bands, count):
    values, scaling = np.random.default_rng(0).normal(size=(6, 8, count)), Scaling(bands, (-1, 2))
    values[0, 0] = np.nan
    picture = np.asarray(scaling.picture(Raster.of_array(values)))
    np.testing.assert_array_equal(as_picture(torch.from_numpy(values), scaling), picture)
    np.testing.assert_array_equal(as_picture(torch.from_numpy(scaling.values_for(picture)), scaling), picture)


def test_the_scaling_is_stored_and_used_by_every_command(tmp_path):
    """The release's 8-bit images as bands 4, 1 and 2 of five, in other units, give what they give as pictures."""

    def deepened(path, offset=-500):
        red, green, blue = np.asarray(Image.open(path).convert("RGB"), "i2").transpose(2, 0, 1) * 8 + offset
        return np.dstack([0 * red, green, blue, 0 * red, red])

    def write_images(offset):
        for path in RELEASE.glob("data/*/*.png"):
            save(Path("data", path.parent.name, f"{path.stem}.tif"), deepened(path, offset), planarconfig="contig")

    write_images(-500)
    for path in RELEASE.glob("data/annotations/*"):
        write_text(Path("data/annotations", path.name), path.read_text().replace(".png", ".tif"))
    output = run("train", *TINY, "data.root=data", "data.bands=[4,1,2]", "stop_at_step=1", "run_dir=run").output
    low, high = measured = checkpoint(tmp_path / "run")["detfit"]["config"]["data"]["pixel_range"]
    assert -500 <= low < 0 < 1000 < high <= 1540 and f"data.pixel_range=[{low},{high}]" in output
    write_images(100)
    run("train", "resume=run", "data.pixel_range=auto", "stop_at_step=2")
    assert checkpoint(tmp_path / "run")["detfit"]["config"]["data"]["pixel_range"] == measured
    write_images(-500)

    content = torch.load(RELEASE / "finished/checkpoints/last.ckpt")
    content["detfit"]["config"]["data"] |= {"bands": [4, 1, 2], "pixel_range": [-500, 1540]}
    torch.save(content, "deep.ckpt")
    run("eval", "checkpoint=deep.ckpt", "data.root=data", "run_dir=eval")
    found, expected = (json.loads((root / "eval/metrics.json").read_text())["segm_ap"] for root in (tmp_path, RELEASE))
    assert found == pytest.approx(expected, abs=1e-4)

    picture, file = RELEASE / "data/val/val_0000.png", "data/val/val_0000.tif"
    model = detfit.load("deep.ckpt", device="cpu")
    rows = [model.predict(image, 0.3)[0].to_coco(1) for image in (file, deepened(picture))]
    (plain,) = detfit.load(RELEASE / "finished/checkpoints/last.ckpt", device="cpu").predict(picture, 0.3)
    assert rows[0] == rows[1] == plain.to_coco(1) != []
    with pytest.raises(detfit.UserError, match="the bands have to come last"):
        model.predict(deepened(picture).transpose(2, 0, 1))
    run("predict", "checkpoint=deep.ckpt", f"source={file}", "threshold=0.3", "to=yolo", "run_dir=out")
    scores = [row["score"] for row in json.loads(Path("out/predictions.json").read_text())]
    assert scores == pytest.approx(plain.scores, abs=1e-4)
    assert Path("out/prelabels/images/train/val_0000.tif").read_bytes() == Path(file).read_bytes()
