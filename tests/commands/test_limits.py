"""Commands at the limits of their machine: a disk that goes away, a memory cap, the longest file names."""

import json
import resource
import shutil
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from PIL import Image

from detfit import cli
from detfit.inference import bulk
from detfit.inference.video import write_video
from harness import run

LONG = "é" * 124 + "x"  # 253 bytes with an ending such as .png


def losing_the_source(arguments):
    predict_chunk = bulk._predict_chunk

    def and_lose(*chunk):
        if Path("source").exists():
            Path("source").rename("away")
        return predict_chunk(*chunk)

    bulk._predict_chunk = and_lose
    cli.main(arguments)


@pytest.mark.parametrize("kind", ["images", "links", "videos"])
def test_predict_fails_when_its_source_goes_away_and_goes_on_once_it_is_back(trained, shapes, kind):
    Path("source").mkdir()
    Path("links").mkdir()
    image = next((shapes / "val").iterdir())
    for number in range(60):
        if kind == "videos":
            write_video(Path(f"source/{number}.mp4"), [(0, Image.open(image).resize((32, 32)))])
        else:
            Path(f"links/{number}.png").symlink_to(Path(shutil.copy(image, f"source/{number}.png")).absolute())
    source = "links" if kind == "links" else "source"
    command = "predict", f"checkpoint={trained}", f"source={source}", "run_dir=out", "guards.outage_seconds=0.2"
    output = run(*command, "pictures=false", main=f"{__name__}:losing_the_source", expect=1).output
    assert "its disk may be away" in output and not Path("out/predictions.json").exists()
    Path("away").rename("source")
    assert "in 60 of 60 images" in run(*command, "pictures=false").output


def test_a_link_that_was_broken_from_the_start_is_named_and_skipped(trained, shapes):
    shutil.copytree(shapes / "val", "source")
    Path("source/broken.png").symlink_to("nowhere")
    output = run("predict", f"checkpoint={trained}", "source=source").output
    assert "broken.png, which cannot be read" in output and "in 9 of 10 images" in output


@pytest.mark.parametrize("to", ["coco", "yolo", "labelme"])
def test_images_with_the_longest_names_are_predicted_and_read_back(trained, shapes, to):
    Path("source").mkdir()
    for last, image in zip("ab", (shapes / "val").iterdir(), strict=False):
        shutil.copy(image, f"source/{LONG}x{last}.png")
    run("predict", f"checkpoint={trained}", "source=source", "run_dir=out", f"to={to}", "threshold=0.05")
    assert len(list(Path("out/pictures").iterdir())) == 2
    run("check", "data.root=out/prelabels", f"output={LONG}.json", "data.leaked_images=keep")
    assert json.loads(Path(f"{LONG}.json").read_text())["splits"]["train"]["images"] == 2


def test_a_video_and_an_export_may_have_the_longest_names(trained, shapes):
    write_video(Path(f"{LONG}.mov"), [(0, Image.open(next((shapes / "val").iterdir())))])
    run("predict", f"checkpoint={trained}", f"source={LONG}.mov", "run_dir=out", "to=yolo")
    run("export", f"checkpoint={trained}", f"output={'x' * 243}.safetensors")
    assert len(list(Path("out/pictures").iterdir())) == 1 and len(list(Path().glob("*.safetensors"))) == 1
    output = run("eval", f"checkpoint={trained}", f"run_dir={'x' * 256}", expect=1).output
    assert "File name too long" in output and "Traceback" not in output


def under_a_cap(arguments):
    room = psutil.Process().memory_info().vms + int(arguments[0]) * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    cli.main(arguments[1:])


@pytest.fixture(scope="module")
def huge(made_once, shapes):
    """A dataset with images of 400 MB."""

    def make(root):
        shutil.copytree(shapes, root)
        for split in ("train", "val"):
            path = root / f"{split}/{split}_0000.png"
            width, height = Image.open(path).size
            scale = int((10**8 / (width * height)) ** 0.5)
            Image.new("1", (width * scale, height * scale)).save(path)

    return made_once("huge images", make)


@pytest.mark.parametrize("name", ["train", "eval", "predict", "check"])
def test_a_memory_cap_gives_one_message(tiny, trained, huge, name):
    command = {
        "train": (*tiny, f"data.root={huge}"),
        "eval": ("eval", f"checkpoint={trained}", f"data.root={huge}"),
        "predict": ("predict", f"checkpoint={trained}", f"source={huge}/val"),
        "check": ("check", f"data.root={huge}"),
    }[name]
    output = run(300, *command, main=f"{__name__}:under_a_cap", expect=1, seconds=60).output
    assert "memory" in output.lower() and "Traceback" not in output and "damaged" not in output


def failing_in_other_words(arguments):
    def fail(_):
        with suppress(MemoryError):
            while True:
                hoard.append(bytes(2**22))
        hoard.clear()
        raise RuntimeError("could not create a primitive")

    hoard, cli._run = [], fail
    under_a_cap(arguments)


def test_any_failure_at_the_cap_is_put_down_to_it():
    output = run(100, "doctor", main=f"{__name__}:failing_in_other_words", expect=1).output
    assert output == "error: Memory ran out (could not create a primitive). Free some, or raise this job's limit.\n"
