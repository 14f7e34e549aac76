import pytest

from detfit.config.checking import flatten
from detfit.config.compose import compose
from detfit.config.inherit import typed_so_far
from detfit.config.recipes import RunSettings, on_recipe
from detfit.errors import UserError
from tests.helpers import write_text


def stored(*overrides, **changes):
    request = compose(["image_size=96", *overrides])
    return RunSettings(request.config.plain() | changes, typed_so_far(request, []))


def changed(run, *overrides, config_dir=None, trusted=False):
    old, new = flatten(run.config), flatten(on_recipe(run, overrides, config_dir, trusted).plain())
    return {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}


def test_only_the_places_and_what_is_typed_differ():
    run = stored("model=detr", "epochs=7", "run_dir=a", "trainer.devices=2", "save.mirror=copy", "stop_at_step=3")
    places = {"run_dir": None, "trainer.devices": "auto", "save.mirror": None, "stop_at_step": None}
    assert changed(run) == places
    assert changed(run, "model.auxiliary_loss=false", "epochs=auto") == places | {
        "model.auxiliary_loss": False,
        "epochs": "auto",
    }
    with pytest.raises(UserError, match=r"Did you mean model\.auxiliary_loss"):
        changed(run, "model.auxiliary_los=false")


def test_a_group_replaces_its_section_and_those_that_its_file_chooses():
    run = stored("optim.lr=0.5", "augment.blur=0.3", "epochs=7")
    assert {key.partition(".")[0] for key in changed(run, "optim=sgd")} == {"optim"}
    new, usual = on_recipe(run, ["model=detr"], None, False).config, compose(["model=detr"]).config
    assert (new.model, new.backbone, new.optim, new.loss_group_size) == (usual.model, usual.backbone, usual.optim, 2)
    assert (new.epochs, new.augment.blur) == (7, 0.3)
    assert on_recipe(stored("model=detr"), ["model=faster_rcnn"], None, False).config.backbone.kind == "timm"


def test_an_experiment_changes_what_its_file_sets_even_to_the_usual_value(tmp_path):
    write_text(tmp_path / "own/experiment/longer.yaml", "# @package _global_\nepochs: 24\noptim: {lr: 0.25}\n")
    assert changed(stored("epochs=7", "optim=sgd"), "+experiment=longer", config_dir="own") == {
        "epochs": 24,
        "optim.lr": 0.25,
        "config_dir": str(tmp_path / "own"),
    }


def test_someone_elses_recipe_runs_no_code_and_reads_no_variable(monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    with pytest.raises(UserError, match="trust_code=true"):
        changed(stored("+callbacks.a={_target_:os.system}"))
    reading = stored(init_from="/weights/${oc.env:SECRET}")
    with pytest.raises(UserError, match="reads your environment"):
        changed(reading)
    assert changed(reading, "init_from=null")["init_from"] is None
    assert on_recipe(reading, [], None, True).config.init_from == "/weights/hunter2"
    for text in ("/${oc.env:SECRET,x}", "/\\${oc.env:SECRET,x}", "/${seed}"):
        assert on_recipe(stored(init_from=text), [], None, False).config.init_from == text


def test_what_followed_from_another_start_or_dataset_is_worked_out_again(tmp_path):
    assert changed(stored("val.at_start=false"), "init_from=/a") == {
        "init_from": "/a",
        "init_classes": "auto",
        "data.class_ids": "auto",
    }
    assert on_recipe(stored("data.sources=[{root:a}]"), ["data.root=b"], None, False).config.data.sources == []


def test_an_export_needs_a_dataset():
    with pytest.raises(UserError, match=r"Add data\.root"):
        changed(stored()._replace(locates_dataset=False))


def test_another_dataset_gets_todays_guards_and_none_of_the_old_ones_paths():
    old = stored("data.root=/old", "data.train.annotations=/old/a.json", "data.val.annotations=b.json")
    old.config["data"] |= {"leaked_images": "keep", "group_by": "name", "ignore_problems": ["val_is_train"]}
    data = on_recipe(old, ["data.root=/new"], None, False).config.data
    assert (data.leaked_images, data.group_by, data.ignore_problems) == ("drop", "auto", [])
    assert (data.train.annotations, data.val.annotations) == (None, "b.json")
    assert on_recipe(old, ["init_from=/old/run"], None, False).config.data.leaked_images == "drop"
