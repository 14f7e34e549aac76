"""A new run from an earlier one: its network, its classes, and the validation before the first step."""

import json
import shutil

import pytest
import torch

import detfit
from detfit.commands import request_for
from detfit.datasets.numbering import kept_ids
from detfit.errors import UserError
from detfit.models.build import build_detector
from detfit.training.setup.new_run import model_spec, new_run
from harness import TINY, checkpoint, differences, fault, rows, run
from tests import tiny_hub
from tests.helpers import CLASSES, USER_CODE, edit_json, load, own_backbone, write_image, write_text


def started(*overrides, config_dir=None):
    """The config and the model of a new run, before its first step."""
    config, dataset, network, weights, _ = new_run(request_for("train", overrides, config_dir), on_gpu=False)
    spec = model_spec(config, dataset, network)
    return config, spec, build_detector(config, spec, weights).state_dict()


def validated_weights(folder):
    content = torch.load(folder / "checkpoints/best.ckpt")
    return {name.removeprefix("model."): tensor for name, tensor in content["state_dict"].items()} | content["ema"]


def with_categories(shapes, folder, change):
    shutil.copytree(shapes, folder)
    for file in folder.glob("annotations/*.json"):
        edit_json(file, change)
    return f"data.root={folder}"


@pytest.mark.parametrize("settings", [(), ("+experiment=coco_seg", "size=medium"), ("+experiment=doctor/tiny",)])
def test_a_run_folder_gives_its_whole_network(trained, shapes, settings):
    config, _, weights = started(f"init_from={trained}", f"data.root={shapes}", *settings)
    torch.testing.assert_close(weights, validated_weights(trained), rtol=0, atol=0)
    assert config.model_dump(mode="json")["model"] == checkpoint(trained)["detfit"]["config"]["model"]
    assert config.val.at_start


def test_the_plan_keeps_the_scale_and_is_shorter_and_what_is_typed_wins(trained, shapes):
    data = f"data.root={shapes}"
    config, *_ = started(f"init_from={trained}", data, "+experiment=coco_det", "model.score_threshold=0.3")
    anew = new_run(request_for("train", [data, "image_size=64"]), on_gpu=False).config
    assert (config.image_size, config.model.masks, config.model.score_threshold) == (64, False, 0.3)
    assert config.epochs == pytest.approx(anew.epochs / 2, abs=1) and config.model.fpn_channels == 16


def test_a_hub_model_goes_on_without_its_folder(shapes, tmp_path):
    tiny_hub.save("detr", tmp_path / "hub")
    data = f"data.root={shapes}"
    run("train", "model=detr", "model.name=hub", data, "image_size=64", "stop_at_step=1", "run_dir=first")
    shutil.rmtree(tmp_path / "hub")
    config, _, weights = started("init_from=first", data)
    torch.testing.assert_close(weights, validated_weights(tmp_path / "first"), rtol=0, atol=0)
    assert (config.loss_group_size, config.optim.clip_norm) == (2, 0.1)
    with pytest.raises(UserError, match=r"has no model\.proposals"):
        started("init_from=first", data, "model.proposals=5")


def test_the_code_of_an_earlier_network_runs_only_on_the_users_word(tiny, shapes, tmp_path):
    recipe = [setting for setting in tiny if not setting.startswith("backbone.")]
    run(*recipe, *own_backbone(), "backbone.freeze=0", "epochs=1", "run_dir=first")
    with pytest.raises(UserError, match=r"(?s)import and run plugins\.Convs.*trust_code=true"):
        started("init_from=first", f"data.root={shapes}")
    config, _, weights = started("init_from=first", f"data.root={shapes}", "trust_code=true")
    torch.testing.assert_close(weights, validated_weights(tmp_path / "first"), rtol=0, atol=0)
    assert config.config_dir == USER_CODE[1]


def test_old_classes_keep_their_rows_and_ids_when_an_export_renumbers_them(trained, shapes, tmp_path, messages):
    old_ids = checkpoint(trained)["detfit"]["blueprint"]["category_ids"]

    def add_a_class_in_front(content):
        new_ids = {old: number for number, old in enumerate(old_ids, old_ids[0] + 1)}
        for record in content["categories"]:
            record["id"] = new_ids[record["id"]]
        for number, record in enumerate(content["annotations"]):
            record["category_id"] = new_ids[record["category_id"]] if number % 5 else old_ids[0]
        content["categories"].insert(0, {"id": old_ids[0], "name": "apple"})

    data = with_categories(shapes, tmp_path / "data", add_a_class_in_front)
    _, spec, weights = started(f"init_from={trained}", data)
    assert spec.classes == [*CLASSES, "apple"] and spec.category_ids == [*old_ids, max(old_ids) + 1]
    head = "roi_heads.box_predictor.cls_score.weight"
    assert torch.equal(weights[head][:4], validated_weights(trained)[head])
    assert any("numbers its classes differently" in message for message in messages)
    assert started(f"init_from={trained}", data, "data.class_ids=[]")[1].classes[0] == "apple"


def test_ids_that_detfit_makes_up_follow_the_earlier_model_in_the_dataset_too(tmp_path):
    for number, name in enumerate(["apple", "Cat", "dog"]):
        write_image(tmp_path / f"{number}.jpg", seed=number)
        shape = {"label": name, "shape_type": "rectangle", "points": [[10, 10], [50, 50]]}
        write_text(tmp_path / f"{number}.json", json.dumps({"imagePath": f"{number}.jpg", "shapes": [shape]}))
    dataset = load(tmp_path, "data.class_ids=[[cat,1],[cow,2],[dog,3]]")
    assert (dataset.classes, dataset.category_ids) == (("Cat", "dog", "apple"), [1, 3, 4])
    assert dataset.splits["train"].objects.labels.tolist() == [2, 0, 1]
    assert kept_ids(["a", "b"], [1, 2], [("other", 1)]) == [1, 2]


def test_a_renamed_class_gets_the_rows_of_the_class_that_lies_on_its_objects(trained, shapes, tmp_path, messages):
    def rename(content):
        for record, name in zip(content["categories"], ["round", "box", "sail"], strict=True):
            record["name"] = name

    settings = f"init_from={trained}", with_categories(shapes, tmp_path / "data", rename)
    config, _, weights = started(*settings)
    assert config.init_classes == [("round", "disc"), ("box", "square"), ("sail", "triangle")]
    torch.testing.assert_close(weights, validated_weights(trained), rtol=0, atol=0)
    assert any("round starts as the model's disc" in message for message in messages)

    head = "roi_heads.box_predictor.cls_score.weight"
    typed = started(*settings, "init_classes=[[round,triangle],[box,null]]")[2][head]
    assert torch.equal(typed[1], weights[head][3]) and not torch.equal(typed[2], weights[head][2])
    with pytest.raises(UserError, match=r"'circle', which the trained model does not have.*disc, square"):
        started(*settings, "init_classes=[[round,circle]]")


def test_a_run_that_gets_worse_hands_back_its_start_and_says_so(trained, shapes, tmp_path):
    harmful = ("epochs=1", "optim.lr=0.3", "ema.decay=null", "exact=true", "batch_size=4", "micro_batch_size=2")
    command = ("train", f"init_from={trained}", f"data.root={shapes}", "logger=none", *harmful)
    assert "Training did not improve" in run(*command, "run_dir=run").output
    first, last = rows(tmp_path / "run")[0], rows(trained)[-1]
    assert first["step"] == 0 and first["val/segm_ap"] == pytest.approx(last["val/segm_ap"], abs=1e-3)
    torch.testing.assert_close(validated_weights(tmp_path / "run"), validated_weights(trained), rtol=0, atol=0)
    assert "has not improved" in (tmp_path / "run/report.html").read_text()
    assert detfit.load(tmp_path / "run").threshold == first["val/best_f1_threshold"]

    run("train", "resume=run/checkpoints/best.ckpt", "run_dir=from_the_start", "trainer.devices=2")
    run(*command, "trainer.devices=2", "run_dir=two")
    assert differences(tmp_path / "run", tmp_path / "from_the_start") == []
    assert differences(tmp_path / "run", tmp_path / "two") == []


def test_a_start_that_fails_after_its_validation_is_taken_up_again(trained, shapes, tmp_path):
    command = ("train", *TINY, f"init_from={trained}", f"data.root={shapes}", "epochs=1", "run_dir=run")
    run(*command, *fault("Trouble", what="raise", where="backward", rank=0), expect=1)
    assert checkpoint(tmp_path / "run")["global_step"] == 0
    run(*command, "val.monitor=train/loss")
    assert [row["step"] for row in rows(tmp_path / "run")] == [0, 1, 2, 3, 4, 4]
    assert checkpoint(tmp_path / "run")["detfit"]["state"]["best_step"] == 4


def test_a_resume_with_fewer_epochs_ends_there_with_its_schedule_finished(tiny, tmp_path):
    run(*tiny, "epochs=50", "stop_at_step=4", "run_dir=run")
    assert "takes epochs=2 or more" in run("train", "resume=run", "epochs=1", expect=2).output
    assert "now ends at step 12, not 200" in run("train", "resume=run", "epochs=3").output
    rates = [row["train/lr"] for row in rows(tmp_path / "run") if "train/lr" in row]
    assert len(rates) == 12 and rates[-1] < 0.05 * max(rates)
    assert "already finished" in run("train", "resume=run").output
