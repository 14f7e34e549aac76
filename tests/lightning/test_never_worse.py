"""Under `SafeDDP` a program gives stock DDP's result or one device's. The programs are in tools/ddp_programs/."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from harness import run

PROJECT = Path(__file__).parents[2]
KINDS = ["samples", "logs", "communication", "backward", "arguments", "detection"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_program_gives_the_result_that_it_names(kind):
    assert "Wrong: []. Broken without SafeDDP: []." in run(kind, main="compare_ddp:main").output


@pytest.mark.slow
def test_the_strategys_own_wheel_serves_pytorch_lightning_without_lightning_or_the_trainer(tmp_path):
    for name in ("detfit", "strategy"):
        shutil.copytree(PROJECT / name, tmp_path / name, ignore=shutil.ignore_patterns("build", "__pycache__"))
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", "dist", "strategy"]
    subprocess.run(build, cwd=tmp_path, check=True, capture_output=True)
    zipfile.ZipFile(*(tmp_path / "dist").iterdir()).extractall(tmp_path / "site")
    absent = [
        "lightning",
        "hydra",
        "pydantic",
        "timm",
        "hotcoco",
        "detfit.structures",
        "detfit.config",
        "detfit.datasets",
    ]
    programs = ["uneven_test", "own_handler_for_sigterm", "find_unused_parameters", "boxes_and_masks_on_uneven_shards"]
    script = f"""
import os, sys
sys.modules.update(dict.fromkeys({absent}))
sys.path[:0] = [{str(tmp_path / "site")!r}, {str(PROJECT / "tools")!r}]
os.environ["LIGHTNING"] = "pytorch_lightning"
import compare_ddp, detfit
print(detfit.__file__)
compare_ddp.main({programs})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and str(tmp_path / "site") in done.stdout, done.stdout + done.stderr
