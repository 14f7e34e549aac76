"""Ranks, kills, pre-labels and video."""

import csv
import json
import signal
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

import detfit
from detfit.datasets.coco_json import truth_rows
from detfit.datasets.masks import polygon_rle
from detfit.inference import video
from detfit.inference.sources import find_source
from detfit.structures.thresholds import Thresholds
from detfit.tasks.instances.task import InstanceTask
from harness import Command, free_port, pods, run, srun, torchrun
from tests.helpers import load, truncate, write_text

RELEASE = Path(__file__).parents[1] / "released/c3dfa86"
PREDICT = ("predict", f"checkpoint={RELEASE}/model.safetensors", "threshold=0.7", "exact=false")
ORIGINALS = sorted(RELEASE.glob("data/*/*.png"))
IMAGES = 70  # five chunks, the last of them short


def files(folder):
    paths = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def read(path):
    return json.loads(Path(path).read_text())


def table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


@pytest.fixture(scope="module")
def photos(made_once):
    """Of three shapes, and one of them damaged."""

    def make(folder):
        folder.mkdir()
        for number in range(IMAGES):
            pixels = np.asarray(Image.open(ORIGINALS[number % len(ORIGINALS)]))
            Image.fromarray(np.roll(pixels, number, axis=1)).save(folder / f"photo_{number:02}.png", compress_level=0)
        truncate(folder / "photo_20.png")

    return made_once("photos", make)


@pytest.fixture(scope="module")
def job(photos):
    return (*PREDICT, f"source={photos}", "to=coco")


@pytest.fixture(scope="module")
def alone(job, made_once):
    """The output of one rank with two threads, never stopped."""
    return made_once("predicted alone", lambda folder: run(*job, f"run_dir={folder}", threads=2))


def test_three_ranks_write_the_files_of_one(job, alone):
    assert "photo_20.png, which cannot be read" in run(*job, "trainer.devices=3", "run_dir=out", threads=2).output
    assert len(read(alone / "predictions.json")) > 20 and len(files(alone)) == 2 * (IMAGES - 1) + 6
    assert files("out") == files(alone)


def test_a_killed_job_goes_on_where_it_was_on_other_ranks_and_only_as_the_same_job(job, alone):
    with Command(*job, "run_dir=out") as command:
        command.wait_until(Path("out/unfinished/0000001.jsonl").exists)
        command.signal_group(signal.SIGKILL)
        command.wait()
    first = Path("out/pictures/photo_00.png.jpg")
    written = first.stat().st_mtime_ns
    assert not Path("out/predictions.json").exists()
    other = (f"source={RELEASE}/data", "threshold=0.5", "image_size=160")
    assert "differs in source, threshold, image_size" in run(*job, *other, "run_dir=out", expect=2).output
    run(*job, "run_dir=out", "trainer.devices=2", "micro_batch_size=32")
    assert files("out") == files(alone) and first.stat().st_mtime_ns == written
    assert "already holds results" in run(*job, "run_dir=out", expect=2).output


def test_a_signal_stops_it_and_slurm_tasks_finish_it(job, alone):
    with Command(*job, "run_dir=out") as command:
        command.wait_until(Path("out/unfinished/0000000.jsonl").exists)
        command.signal_group(signal.SIGTERM)
        outcome = command.wait()
    assert outcome.code == 143 and "run the command again with run_dir=" in outcome.output
    assert [outcome.code for outcome in srun(*[(*job, "run_dir=out")] * 2)] == [0, 0]
    assert files("out") == files(alone)


@pytest.mark.variant
def test_torchrun_and_kubeflow_write_the_files_of_one_rank(job, alone):
    options, script = (
        ["--nproc-per-node=2", f"--master-port={free_port()}"],
        Path(detfit.__file__).with_name("__main__.py"),
    )
    with torchrun(*options, script=script, arguments=[*job, "run_dir=torchrun"]) as agent:
        assert agent.wait().code == 0, agent.output
    assert [outcome.code for outcome in pods(*[(*job, "run_dir=pods", "trainer.devices=2")] * 2)] == [0, 0]
    assert files("torchrun") == files("pods") == files(alone)


@pytest.mark.variant
def test_tiles_give_the_same_files_on_any_ranks_and_threads():
    tiled = (*PREDICT, f"source={RELEASE}/data/val", "tiles.size=96", "threshold=0.3")
    run(*tiled, "run_dir=one", threads=2)
    run(*tiled, "run_dir=five", "trainer.devices=5")
    assert read("one/predictions.json") and files("one") == files("five")


@pytest.mark.parametrize("to", ["coco", "yolo", "labelme"])
def test_prelabels_are_read_back_as_the_detections_with_few_corners(to):
    run(*PREDICT, f"source={RELEASE}/data/val", f"to={to}", "pictures=false", "run_dir=out")
    names = {image["id"]: image["file_name"] for image in read("out/images.json")["images"]}
    classes = {category["id"]: category["name"] for category in read("out/images.json")["categories"]}
    dataset, detections = load("out/prelabels"), read("out/predictions.json")
    split = dataset.splits["train"]
    assert len(split) == 4 and len(detections) > 2 and not Path("out/pictures").exists()
    for row, found in zip(truth_rows(split, masks=True), detections, strict=True):
        assert split.path(row["image_id"]).name == names[found["image_id"]]
        assert dataset.classes[row["category_id"]] == classes[found["category_id"]]
        assert (
            coco_mask.iou([polygon_rle(row["segmentation"], split.size(row["image_id"]))], [found["segmentation"]], [0])
            > 0.94
        )
        assert sum(map(len, row["segmentation"])) <= 2 * 24


def test_the_least_sure_images_come_first(alone):
    rows = table(alone / "uncertain.csv")
    values = [float(row["uncertainty"]) for row in rows]
    assert len(rows) == IMAGES - 1 and values == sorted(values, reverse=True) and values[0] > values[-1]
    listed = read(alone / "prelabels/annotations/instances_train.json")["images"]
    assert [image["file_name"] for image in listed] == [row["file_name"] for row in rows]

    def uncertainty(scores, threshold):
        rows = [{"score": score, "category_id": 0} for score in scores]
        return round(InstanceTask(masks=False).uncertainty(rows, Thresholds(threshold)), 4)

    by_scores = [uncertainty(scores, 0.6) for scores in ([], [1.0], [0.9], [0.45], [0.99, 0.6])]
    assert by_scores == [0, 0, 0.25, 0.5, 1] and (uncertainty([0.2], 0), uncertainty([1.0], 1)) == (0.8, 0)


def test_with_no_readable_image_the_folder_stays_free_for_another_try(tmp_path):
    write_text(tmp_path / "a.jpg", "no image")
    assert "None of the 1 images" in run(*PREDICT, "source=a.jpg", "run_dir=out", expect=2).output
    assert list(Path("out").glob("[!.]*")) == []


def test_a_pattern_leaves_out_the_pictures_of_the_job_itself(tmp_path):
    for name in ("a.jpg", "b.mp4", "out/pictures/a.jpg"):
        write_text(tmp_path / name, "")
    assert find_source(f"{tmp_path}/**/*", True, leave_out=tmp_path / "out/pictures").files == ["a.jpg", "b.mp4"]


def write_clip(path, pictures, ticks, codec="png", pixels="rgb24"):
    """Each picture at its tick, in tenths of a second."""
    av = pytest.importorskip("av")
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=10)
        stream.width, stream.height, stream.pix_fmt = *pictures[0].size, pixels
        for picture, tick in zip(pictures, ticks, strict=True):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def test_a_video_gives_the_rows_of_its_frames_and_an_annotated_copy_with_its_timing(tmp_path):
    pictures = [Image.open(ORIGINALS[n % 10]).resize((161, 159)) for n in range(18)]
    ticks = [*range(17), 30]
    write_clip(tmp_path / "a clip.mov", pictures, ticks)
    write_text(tmp_path / "broken.mp4", "no video")
    Path("frames").mkdir()
    for number, picture in enumerate(pictures, 1):
        picture.save(f"frames/{number:02}.png")
    output = run(*PREDICT, "source=*.m*", "run_dir=out", "trainer.devices=2", "to=yolo").output
    run(*PREDICT, "source=frames", "run_dir=stills", "pictures=false")
    assert "broken.mp4, which cannot be read" in output
    assert read("out/predictions.json") == read("stills/predictions.json") != []
    listed = [(image["file_name"], image["frame"], image["seconds"]) for image in read("out/images.json")["images"]]
    assert listed == [("a clip.mov", number, tick / 10) for number, tick in enumerate(ticks)]
    drawn = list(video.frames(Path("out/pictures/a clip.mov.mp4")))
    assert [frame.seconds for frame in drawn] == [tick / 10 for tick in ticks]
    x, y, width, height = np.rint((row := read("out/predictions.json")[0])["bbox"]).astype(int)
    both = drawn[row["image_id"] - 1].read().crop((0, 0, 161, 159)), pictures[row["image_id"] - 1]
    change = np.abs(np.subtract(*both, dtype=float))
    assert change[y : y + height, x : x + width].mean() > 2 * np.median(change) + 10
    assert load("out/prelabels").splits["train"].counts()["instances"] == len(read("out/predictions.json"))
    assert Path("out/prelabels/images/train/a clip_000017.jpg").exists()


def test_every_picture_and_video_of_a_phones_folder_is_predicted_or_named(tmp_path):
    pytest.importorskip("pillow_heif").register_heif_opener()
    picture = Image.open(ORIGINALS[0])
    (folder := tmp_path / "phone").mkdir()
    for name, kind in {"a.jpg": "JPEG", "b.HEIC": "HEIF", "c.jp2": "JPEG2000", "d": "PNG"}.items():
        picture.save(folder / name, kind)
    picture.save(folder / "e.gif", append_images=[picture.rotate(90)], duration=100)
    write_clip(folder / "f.MOV", [picture] * 2, range(2))
    for name in ("g.dng", "h.3gp", "i.xyz", "a.aae"):
        write_text(folder / name, "not readable")
    output = run(*PREDICT, "source=phone", "to=coco", "run_dir=out").output
    assert "in 8 of 10 images" in output and all(name in output for name in ("g.dng", "h.3gp", "i.xyz"))
    counts = [(row["file"], row["frame"], bool(row["total"]), bool(row["note"])) for row in table("out/counts.csv")]
    assert counts == [
        *((name, "", True, False) for name in ("a.jpg", "b.HEIC", "c.jp2", "d")),
        ("g.dng", "", False, True),
        *((name, frame, True, False) for name in ("e.gif", "f.MOV") for frame in "01"),
        ("h.3gp", "0", False, True),
    ]
    assert len(files("out/pictures")) == 6 and len(load("out/prelabels").splits["train"]) == 8


def test_a_damaged_frame_costs_only_itself(tmp_path):
    write_clip(path := tmp_path / "a.mov", [Image.open(ORIGINALS[0])] * 3, range(3))
    first, second, rest = path.read_bytes().split(b"\x89PNG", 2)
    path.write_bytes(first + b"\x89PNG" + second + b"junk" + rest)
    before, damaged, after = video.frames(path)
    assert before.read() == after.read() and after.seconds == 0.2
    with pytest.raises(video.UnreadableImageError, match="at frame 1"):
        damaged.read()


def test_video_without_the_extra_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(detfit.UserError, match=r'pip install "\.\[video\]"'):
        find_source(str(write_text(tmp_path / "a.mp4", "")), True)
