"""How time grows with the dataset, with the objects in an image, and with the step that a run resumes at."""

import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.annotations import COCO_IMAGES, generated, open_in_detfit
from benchmarks.measuring import Figures, Options, at_most, in_fresh_process, in_turns
from detfit.config.compose import compose
from detfit.datasets.demo import write_shapes
from detfit.models.build import ModelSpec, build_detector, resize_for
from detfit.models.synthetic import synthetic_batch
from harness import TINY, run

FEW_OBJECTS, EARLY_STEP, LATE_STEP = 50, 5, 500
SAME_TIME = 1.1  # repeats of one command differ by about this much


def growth(options: Options) -> Iterator[str]:
    """Ten times the images, ten times the objects in an image, and a hundred times the steps before a resume."""

    def opened(images: int) -> Figures:
        return in_fresh_process(open_in_detfit, generated(options, images), options.new_folder())

    yield _compared("seconds to open", options, opened, COCO_IMAGES // 10, COCO_IMAGES, "images", 12)
    yield _compared("seconds a training pass", options, _pass, FEW_OBJECTS, 10 * FEW_OBJECTS, "objects", 12)

    folder = options.new_folder()
    write_shapes(folder / "data", train=40, val=4)
    for step in (EARLY_STEP, LATE_STEP):
        settings = [f"data.root={folder / 'data'}", "batch_size=1", "epochs=100", "val.every_epochs=100"]
        run("train", *TINY, *settings, f"stop_at_step={step}", f"run_dir={folder / str(step)}")
    resumed = partial(_resume, options, folder)
    yield _compared("seconds to resume, step and save", options, resumed, EARLY_STEP, LATE_STEP, "steps", SAME_TIME)


def _compared(what: str, options: Options, measure, small: int, large: int, unit: str, target: float) -> str:
    before, after = (s["seconds"] for s in in_turns(options.repeats, partial(measure, small), partial(measure, large)))
    return f"{what}: {small} {unit} {before:.2f}, {large} {unit} {after:.2f}: ratio {at_most(after / before, target)}"


def _pass(objects: int) -> Figures:
    config = compose(["+experiment=narrow", "backbone.pretrained=false"], Path(__file__).parents[1]).config
    spec = ModelSpec(["thing"], [1], max(100, objects))
    model = build_detector(config, spec).train()
    batch = synthetic_batch([objects], resize_for(config, spec, model.pad_multiple), 1, masks=True)
    for _ in range(2):  # the first is the warm-up
        start = time.perf_counter()
        sum(model.losses(batch).values()).sum().backward()
    return {"seconds": time.perf_counter() - start}


def _resume(options: Options, folder: Path, step: int) -> Figures:
    copy = shutil.copytree(folder / str(step), options.new_folder() / "run")
    return {"seconds": run("train", f"resume={copy}", f"stop_at_step={step + 1}").seconds}
