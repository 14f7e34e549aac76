import json
import os
import re
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
import yaml
from PIL import Image

import detfit
from detfit import messages
from detfit.cli import main
from detfit.commands import COMMANDS, check, request_for, train
from harness import TINY, checkpoint, run
from tests.helpers import coco, tiny_model, truncate, write_coco

PROJECT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["train", "+experiment=coco_seg", "--cfg", "job"], ["train", "--cfg"]],
)
def test_help_and_cfg_answer_without_importing_torch(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "detfit", *arguments], capture_output=True, text=True, check=True
    )
    assert " torch\n" not in done.stderr and " yaml\n" in done.stderr
    assert "+experiment=" in done.stdout if arguments == ["--help"] else yaml.safe_load(done.stdout)["epochs"] == "auto"


@pytest.mark.slow
def test_convert_does_not_import_torch(shapes):
    command = ["-m", "detfit", "convert", f"data.root={shapes}", "to=yolo", "output=out"]
    done = subprocess.run([sys.executable, "-X", "importtime", *command], capture_output=True, text=True, check=True)
    assert " torch\n" not in done.stderr and Path("out/data.yaml").exists()


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_a_help_with_its_own_keys_and_examples_that_compose(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    shown, command = capsys.readouterr().out, COMMANDS[name]
    others = {key for other in COMMANDS.values() for key in other.own_keys} - set(command.own_keys)
    listed = re.findall(r"^  ([\w.]+)=", shown, re.M)
    assert set(command.own_keys) <= set(listed) and not others & set(listed)
    assert all(key.meaning for key in command.described_keys().values())
    for example in command.examples:
        assert f"detfit {name} {example}" in shown
        words = [word for word in example.split() if not word.startswith("recipe=")]  # that needs the run
        request_for(name, [word for word in words if "=" in word and "," not in word])


def test_train_without_an_experiment_plans_as_coco_seg_does_and_a_resume_takes_nothing_from_that():
    for settings in ([], ["model=detr"]):
        bare, named = (request_for("train", [*chosen, *settings]) for chosen in ([], ["+experiment=coco_seg"]))
        assert bare.plain() == named.plain() and "epochs" in bare.auto_keys and "experiment" not in bare.typed_keys


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (["+typo=1"], "typo is not a setting"),
        (["data.root=nowhere"], "does not exist"),
        (["init_from=none.ckpt"], "is not a file"),
        (["resume=nowhere"], "does not exist"),
        (["backbone.freeze=[nothing]"], "matches no parameter"),
        (["val.monitor=val/segm_map"], "is never logged"),
        (["+callbacks.a._target_=no.such.Thing"], "Cannot import no.such.Thing"),
        (["backbone.name=resnet18.no_such_tag", "backbone.pretrained=true"], "backbone.name"),
        (["run_dir=/proc/none"], "Set run_dir"),
        (["run_dir=memory://bucket/run"], "run_dir=memory://bucket/run is a URL"),
    ],
)
def test_a_mistake_is_one_message_and_exit_2_before_any_rank_starts(tiny, tmp_path, settings, complaint):
    output = run(*tiny, "trainer.devices=2", *settings, expect=2).output
    assert complaint in output and output.count("error: ") == 1
    assert "Traceback" not in output and "Run folder" not in output
    assert not (tmp_path / "runs").exists()


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"detfit {detfit.__version__}\n"


def test_weights_that_cannot_be_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(
        detfit.UserError, match=r"Cannot download the weights of test_resnet.*\n.*backbone.weights=FILE"
    ):
        tiny_model("backbone.pretrained=true")


def test_a_log_gets_a_plain_line_now_and_then_in_place_of_a_bar(capsys, monkeypatch):
    with messages.progress_bar("short", 3, "step") as bar:
        bar.update(3)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(messages, "_SECONDS_BETWEEN_LINES_IN_A_LOG", 0.2)
    with messages.progress_bar("train", 30, "step") as bar:
        for _ in range(30):
            time.sleep(0.02)
            bar.update()
        messages.logger.info("a message")
    *lines, message, last = capsys.readouterr().err.split("\n")[:-1]
    assert message == "a message" and 1 <= len(lines) < 15
    assert all(re.fullmatch(r"train: +\d+% \d+/30 \[[ -~]+\]", line) for line in [*lines, last])


@pytest.mark.slow
def test_the_wheel_has_every_file_and_finds_its_configs_from_any_folder(tmp_path):
    source = tmp_path / "source"
    for name in ("detfit", "configs"):
        shutil.copytree(PROJECT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", "dist", source],
        check=True,
        capture_output=True,
    )
    (wheel,) = (tmp_path / "dist").iterdir()
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")

    def files(root, pattern):
        return sorted(path.relative_to(root) for path in root.rglob(pattern))

    assert files(tmp_path / "site/detfit/configs", "*.yaml") == files(PROJECT / "configs", "*.yaml")
    assert set(files(tmp_path / "site/detfit", "*.py")) >= set(files(PROJECT / "detfit", "*.py"))
    assert files(tmp_path / "site/detfit", "*.html") == files(PROJECT / "detfit", "*.html") != []
    command = [sys.executable, "-m", "detfit", "train", *TINY, "--cfg"]
    assert "name: test_resnet" in subprocess.check_output(command, env=os.environ | {"PYTHONPATH": "site"}, text=True)


def test_without_a_dataset_it_trains_on_the_demo_set(tmp_path):
    assert "built-in demo set" in run("train", *TINY, "stop_at_step=1", "run_dir=run").output
    assert checkpoint(tmp_path / "run")["detfit"]["blueprint"]["category_ids"] == [2, 5, 9]


def test_check_counts_decodes_finds_leaks_and_draws(tmp_path):
    write_coco(tmp_path / "set", coco([{}, {"image_id": 2}, {"image_id": 3}], [{}] * 4), "train/a.json", "train")
    write_coco(tmp_path / "set", coco(categories=[{"id": 1, "name": "\x1b[2Jcat"}]), "valid/a.json", "valid")
    truncate(tmp_path / "set/train/3.jpg")
    output = run("check", "data.root=set", "output=out/report.json").output
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["splits"] == {
        "train": {"images": 3, "instances": 2, "negatives": 1},
        "val": {"images": 1, "instances": 1, "negatives": 0},
    }
    problems = {problem["kind"]: problem["examples"] for problem in report["problems"]}
    assert problems["leaked_image"] == ["valid/1.jpg = train/1.jpg"]
    assert problems["unreadable_image"][0].startswith("train/3.jpg (image file is truncated")
    assert "\x1b[2J" not in output
    assert Image.open(tmp_path / "out/report_samples.jpg").width > 1000
    assert "other files (a.json)" in run("check", "data.root=set", "output=set/train/a.json", expect=2).output


def test_eval_takes_a_split_and_never_overwrites(trained, tmp_path):
    command = ("eval", f"checkpoint={trained}", "run_dir=out")
    assert "no test split" in run(*command, "split=test", expect=2).output
    run(*command, "split=train")
    assert json.loads((tmp_path / "out/metrics.json").read_text())["images"] == 14
    assert "already holds results" in run(*command, expect=2).output
    assert "needs either" in run("eval", expect=2).output


def test_eval_on_another_dataset_matches_classes_by_name_and_writes_its_ids(trained, tmp_path):
    categories = [{"id": 70 + n, "name": name} for n, name in enumerate(["triangle", "square", "disc", "cat"])]
    write_coco(
        tmp_path / "set",
        annotations=[{"category_id": 70, "image_id": "x"}],
        images=[{"id": "x"}],
        categories=categories,
    )
    output = run("eval", f"checkpoint={trained}", "data.root=set", "model.score_threshold=0", "run_dir=out").output
    assert "does not know the classes cat" in output
    predictions = json.loads((tmp_path / "out/predictions.json").read_text())
    assert {row["image_id"] for row in predictions} == {"x"}
    assert {row["category_id"] for row in predictions} <= {70, 71, 72}


MASKED = {"segmentation": [[10, 20, 40, 20, 40, 60, 10, 60]]}


@pytest.mark.parametrize(
    ("splits", "settings", "complaint"),
    [
        ({"train": [MASKED], "val": []}, [], "The val split has no objects"),
        ({"train": [MASKED], "val": [{"iscrowd": 1}]}, [], "Every object of the val split"),
        ({"train": [MASKED]}, [], "The val split has no objects"),
        ({"val": [MASKED], "test": [MASKED]}, [], "no training split"),
        ({"train": [MASKED], "val": [{}]}, ["model.masks=true"], "the val split has only boxes"),
    ],
)
def test_check_and_train_give_one_verdict(tmp_path, capsys, splits, settings, complaint):
    for name, annotations in splits.items():
        write_coco(tmp_path / "set", coco(annotations), f"{name}/a.json", name)
    for command, module in (("check", check), ("train", train)):
        with pytest.raises(detfit.UserError, match=complaint):
            module.run(request_for(command, ["data.root=set", "data.leaked_images=keep", *settings]))
    assert "No problems" not in (printed := capsys.readouterr().out) and "train would refuse" in printed
