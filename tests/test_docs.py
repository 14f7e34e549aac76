"""The docs: their commands run, what they point to exists, and the reference is current."""

import json
import re
import shlex
from pathlib import Path

import pytest

import generate_reference
from detfit.config.checking import flatten
from detfit.config.compose import compose
from detfit.datasets.demo import write_shapes
from harness import run

ROOT = Path(__file__).parents[1]
PAGES = sorted(str(page.relative_to(ROOT)) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# The docs say where they leave one of these off a path.
SOURCE_FOLDERS = (".", "detfit", "tools", "tests/guarantees")
SHORTER_TRAINING = "epochs=2"
PROMISED_FILES = {
    "README.md": ("runs/first/checkpoints/best.ckpt", "runs/found/predictions.json", "runs/pixels/report.html"),
    "docs/tutorial.md": (
        "runs/check/*_samples.jpg",
        "runs/first/report.html",
        "runs/scores/metrics.json",
        "runs/scores/label_issues.csv",
        "runs/found/pictures/**/*.jpg",
        "runs/found/predictions.json",
        "model.onnx",
        "model.safetensors",
        "runs/masks/masks/**/*.png",
        "runs/masks/areas.csv",
        "runs/scores/failures/index.html",
        "runs/compared/report.html",
    ),
}


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def without_code_blocks(text):
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", without_code_blocks(text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PROMISED_FILES)
def test_the_commands_run_as_typed(page, tmp_path):
    """In order. The one change is that a new run gets `SHORTER_TRAINING`. It downloads timm's ResNet-18."""
    write_shapes(tmp_path / "my_dataset", train=8, val=4)
    for line in re.findall(r"python -m detfit ([^`\n]*)", text_of(page)):
        command = shlex.split(line, comments=True)
        if command[0] == "train" and "resume=" not in line:
            command.append(SHORTER_TRAINING)
        run(*command, cwd=tmp_path)

    assert [pattern for pattern in PROMISED_FILES[page] if not list(tmp_path.glob(pattern))] == []
    assert len(json.loads((tmp_path / "runs/found/images.json").read_text())["images"]) == 12


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_exist(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", without_code_blocks(text_of(page))):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("page", PAGES)
def test_source_paths_exist(page):
    """Python files anywhere, and whatever is in one of the project's folders."""
    text = re.sub(r"\]\([^)]+\)", "]", text_of(page))
    paths = re.findall(r"[\w/]+\.py\b|(?<![\w/.])(?:detfit|configs|docs|examples|tests|tools)/[\w/.-]*\w", text)
    assert [path for path in paths if not any((ROOT / folder / path).exists() for folder in SOURCE_FOLDERS)] == []


def test_the_reference_is_current():
    assert text_of("docs/reference.md") == generate_reference.page(), "Run python tools/generate_reference.py"


@pytest.mark.parametrize("option", ["model=auto", "model=detr", "model=torchvision", "logger=mlflow", "logger=wandb"])
def test_the_reference_explains_every_key(option):
    explained = set(re.findall(r"^\| `([\w.]+)` \|.* \| \S.* \|$", text_of("docs/reference.md"), re.MULTILINE))
    keys = flatten(compose([option]).plain())
    assert [key for key in keys if not {key, key.rpartition(".")[0]} & explained] == []
