"""Records what a release stores, for tests/released to hold every later version to.

Run it with the release's code on the import path: `PYTHONPATH=CHECKOUT python tools/release_fixtures.py NAME`.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from detfit.datasets.demo import write_shapes
from harness import TINY

FIXTURES = Path(__file__).parents[1] / "tests/released"
RECIPE = (
    *TINY,
    *("backbone.name=test_efficientnet", "backbone.freeze=[blocks.3,blocks.4]", "model.box_layers=[16]"),
    *("epochs=40", "val.every_epochs=20", "batch_size=3", "optim.lr=4e-3", "optim.backbone_lr_scale=1"),
    *("exact=true", "micro_batch_size=1", "save.keep=1", "data.root=data"),
)


def record(folder: Path) -> None:
    def run(*arguments: str) -> None:
        subprocess.run([sys.executable, "-m", "detfit", *arguments], cwd=folder, check=True)

    write_shapes(folder / "data", train=6, val=4, most_objects=2)
    run("train", *RECIPE, "run_dir=finished")
    run("train", *RECIPE, "run_dir=stopped", "stop_at_step=77", "save.mirror=mirror")
    run("export", "checkpoint=finished/checkpoints/last.ckpt", "output=model.safetensors")
    run("export", "checkpoint=model.safetensors", "output=model.onnx")
    run("eval", "checkpoint=model.safetensors", "run_dir=eval")
    run("predict", "checkpoint=model.safetensors", "source=data/val", "run_dir=predict")
    for unneeded in ("eval/predictions.json", "*/report.html", "predict/pictures/*", "*/checkpoints/step-*"):
        for path in folder.glob(unneeded):
            path.unlink()
    for lock in folder.glob("*/.detfit.lock"):
        lock.unlink()
    for marker in folder.glob("*/.detfit"):  # it names the host
        marker.write_text("")
    (folder / "command.json").write_text(json.dumps(RECIPE) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the release's version or commit")
    name = parser.parse_args().name
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
        shutil.copytree(folder, FIXTURES / name)


if __name__ == "__main__":
    main()
