"""Runs other projects' tests with detfit's classes in the place of theirs: upstream_tests.py FOLDER [PYTEST OPTIONS].

FOLDER holds checkouts of Lightning and torchmetrics, or archives of them. Of Lightning's tests, those run that start
CPU ranks under `DDPStrategy`, which `SafeDDP` replaces. Of torchmetrics', those of `MeanAveragePrecision` run, with
`CocoAP`. They need cachier and scikit-learn, and `--coco DIR` where the checkout lacks cocoapi's three sample files.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

PLUGIN_FOLDER = Path(__file__).parent / "upstream_plugin"
PYTEST = [sys.executable, "-m", "pytest", "-p", "replacing", "--rootdir=.", "-qrfEx", "--disable-warnings"]


def unpacked(folder: Path, into: Path) -> list[Path]:
    """A copy of each `tests` folder, since the tests write beside themselves."""
    for source in folder.iterdir():
        if source.is_file() and tarfile.is_tarfile(source):
            with tarfile.open(source) as archive:
                archive.extractall(into / source.name, filter="data")
        elif source.is_dir():
            shutil.copytree(source, into / source.name, ignore=shutil.ignore_patterns(".*", "src", "docs"))
    return [path.parent for name in ("tests_pytorch", "unittests") for path in into.rglob(name)]


def run_lightning(tests: Path, options: list[str]) -> list[int]:
    """A standalone test starts its ranks by running pytest again, so each needs a command of its own."""
    files = [str(path) for path in sorted(tests.glob("tests_pytorch/**/test_*.py")) if "ddp" in path.read_text()]
    codes = [subprocess.run([*PYTEST, *files, *options], cwd=tests).returncode]
    alone = {"cwd": tests, "env": os.environ | {"PL_RUN_STANDALONE_TESTS": "1"}}
    listed = subprocess.run([*PYTEST, *files, *options, "--collect-only"], capture_output=True, text=True, **alone)
    for name in (line for line in listed.stdout.splitlines() if line.startswith("tests_pytorch/") and "::" in line):
        print(name, flush=True)
        codes.append(subprocess.run([*PYTEST, name], **alone).returncode)
    return codes


def run_torchmetrics(tests: Path, coco: Path | None, options: list[str]) -> int:
    if coco:
        (data := tests / "_data/detection").mkdir(parents=True, exist_ok=True)
        for path in coco.rglob("instances_val2014*.json"):
            shutil.copy(path, data)
    command = [*PYTEST, "unittests/detection/test_map.py", *options]
    return subprocess.run(command, cwd=tests, env=os.environ | {"USE_PYTEST_POOL": "1"}).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--coco", type=Path, help="a folder with cocoapi's instances_val2014_*.json")
    parser.add_argument("--only", choices=["lightning", "torchmetrics"])
    parser.add_argument("--stock", action="store_true", help="replace nothing, to see what fails anyway")
    options, for_pytest = parser.parse_known_args()
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", MPLBACKEND="agg", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(PYTHONPATH=str(PLUGIN_FOLDER.resolve()), REPLACE=str(int(not options.stock)))
    codes = []
    with tempfile.TemporaryDirectory() as temporary:
        for tests in unpacked(options.folder, Path(temporary)):
            if (tests / "tests_pytorch").exists() and options.only != "torchmetrics":
                codes += run_lightning(tests, for_pytest)
            if (tests / "unittests").exists() and options.only != "lightning":
                codes.append(run_torchmetrics(tests, options.coco, for_pytest))
    ran = [code for code in codes if code != pytest.ExitCode.NO_TESTS_COLLECTED]
    sys.exit(max(ran, default="No test of either project was found."))


if __name__ == "__main__":
    main()
