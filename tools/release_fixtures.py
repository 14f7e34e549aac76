"""Records what a release offers and stores, for tests/released to hold every later version to.

Run it with the release's code on the import path: `PYTHONPATH=CHECKOUT python tools/release_fixtures.py NAME`.
"""

import argparse
import inspect
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import detfit
from detfit.commands import COMMANDS
from detfit.config.checking import flatten
from detfit.config.compose import GROUPS, compose, group_options
from detfit.datasets.demo import write_shapes
from harness import TINY

FIXTURES = Path(__file__).parents[1] / "tests/released"
RECIPE = (
    *TINY,
    *("backbone.name=test_efficientnet", "backbone.freeze=[blocks.3,blocks.4]", "model.box_layers=[16]"),
    *("epochs=40", "val.every_epochs=20", "batch_size=3", "optim.lr=4e-3", "optim.backbone_lr_scale=1"),
    *("exact=true", "micro_batch_size=1", "save.keep=1", "data.root=data"),
)


def surface() -> dict[str, Any]:
    """The commands with their keys, each config option's keys, and the exports with their signatures."""
    options = [f"{'+' * (group == 'experiment')}{group}={name}" for group in GROUPS for name in group_options(group)]
    common = set(flatten(compose([]).config.plain()))
    keys = {option: set(flatten(compose([option]).config.plain())) for option in options}
    common.intersection_update(*keys.values())
    exports = {name: getattr(detfit, name) for name in detfit.__all__}
    for name, owner in list(exports.items()):
        if inspect.isclass(owner):
            members = [*vars(owner), *vars(owner).get("__annotations__", ())]
            exports |= {f"{name}.{member}": getattr(owner, member, None) for member in members if member[0] != "_"}
    return {
        "commands": {name: list(command.own_keys) for name, command in COMMANDS.items()},
        "keys": {"every option": sorted(common)} | {option: sorted(own - common) for option, own in keys.items()},
        "exports": {name: _parameters(value) for name, value in exports.items()},
    }


def _parameters(value: object) -> list[str]:
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):  # not callable, or built in
        return []
    return [
        f"{parameter.replace(annotation=parameter.empty)}{' (by name)' * (parameter.kind is parameter.KEYWORD_ONLY)}"
        for parameter in parameters
        if parameter.name[0] != "_"
    ]


def record(folder: Path) -> None:
    def run(*arguments: str) -> None:
        subprocess.run([sys.executable, "-m", "detfit", *arguments], cwd=folder, check=True)

    write_shapes(folder / "data", train=6, val=4, most_objects=2)
    run("train", *RECIPE, "run_dir=finished")
    run("train", *RECIPE, "run_dir=stopped", "stop_at_step=77", "save.mirror=mirror")
    run("export", "checkpoint=finished/checkpoints/last.ckpt", "output=model.safetensors")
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
    (folder / "surface.json").write_text(json.dumps(surface(), indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the release's version or commit")
    name = parser.parse_args().name
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
        shutil.copytree(folder, FIXTURES / name)


if __name__ == "__main__":
    main()
