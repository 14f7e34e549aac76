from dataclasses import dataclass
from pathlib import Path

import hydra
import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from pydantic import BaseModel

from detfit.commands import request_for
from detfit.config.checking import flatten
from detfit.config.compose import as_override, compose, group_options
from detfit.config.fields import Kind
from detfit.config.inherit import changes, inherit, typed_so_far
from detfit.config.overrides import GROUPS
from detfit.config.schema import Config
from detfit.errors import UserError
from detfit.messages import printable
from tests.helpers import with_its_task, write_text


@pytest.mark.parametrize("override", [f"{'+' * (g == 'experiment')}{g}={o}" for g in GROUPS for o in group_options(g)])
def test_every_shipped_option_composes_and_every_key_has_a_kind(override):
    config = compose(with_its_task(override)).config
    assert {config.kind_of(key) for key in flatten(config.plain())} == set(Kind)
    assert Config.model_validate(config.plain()) == config


def test_defaults_live_in_the_yaml_alone():
    config = compose([]).config
    sections = [config, *(value for _, value in config if isinstance(value, BaseModel))]
    assert [name for s in sections for name, field in type(s).model_fields.items() if not field.is_required()] == []


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("epoch=3", "epoch is not a setting. Did you mean epochs?"),
        ("+typo=1", "typo is not a setting"),
        ("+optim.learning=1", "optim.learning is not a setting"),
        ("+model.kindd=1", "model.kindd is not a setting"),
        ("+augment.hflip=0.5", "augment.hflip is not a setting. Did you mean augment.flip"),
        ("+augment.hflip", "augment.hflip is not a setting. Did you mean augment.flip"),
        ("augment.rotate=5", "Did you mean augment."),
        ("+trainer.strategy=fsdp", "always runs DDP, with the whole model on each GPU"),
        ("trainer.strategy=ddp", "always runs DDP, with the whole model on each GPU"),
        ("data.root=s3://bucket/set", "data.root=s3://bucket/set is a URL"),
        ("data.sources=[{root:'gs://b'}]", "data.sources.0.root=gs://b is a URL"),
        ("data.val.images=https://me:hunter2@host/a", "data.val.images=https://me:***@host/a is a URL"),
        ("run_dir=s3://bucket/run", "run_dir=s3://bucket/run is a URL"),
        ("trainer.max_time=12:00:00", "trainer.max_time=12:00:00 is no duration. Write DD:HH:MM:SS"),
        ("trainer.max_time={hours:0}", "null for no limit"),
        ("lr=0.1", "Did you mean optim.lr?"),
        ("trainer.max_epochs=3", "Set epochs."),
        ("batch_size=0", "batch_size=0 is not valid: it should be greater than or equal to 1"),
        ("epochs=true", "epochs=True is not valid"),
        ("optim.lr=fast", "optim.lr='fast' is not valid"),
        ("optim.lr=nan", "optim.lr=nan is not valid"),
        ("trainer.devices=0", "trainer.devices=0 is not valid"),
        ("trainer.precision=8", "'bf16-mixed'"),
        ("augment.scale=[2,1]", "swap its two values"),
        ("model=yolo", "no model called 'yolo'. Choose from"),
        ("+experiment=nope", "coco_det, coco_seg, coco_seg_r50"),
        ("experiment=coco_seg", "Write +experiment=coco_seg"),
        ("~epochs", "epochs is missing"),
        ("~model", "model"),
        ("epochs", "Write key=value"),
        ("seed=${nothing}", "Cannot compose"),
        ("checkpoint=a.ckpt", "checkpoint is a setting of eval"),
    ],
)
def test_a_mistake_gets_its_cause_and_remedy(override, complaint):
    with pytest.raises(UserError) as caught:
        request_for("train", [override])
    assert complaint in str(caught.value)


@pytest.mark.parametrize("folder", ["my data (1)", "données,été", "a=b", "2024", "it's", "x[1]", "d${x}", "${", "a:b"])
def test_paths_are_taken_as_typed(tmp_path, folder):
    for override in (f"data.root={folder}", *as_override("data.root", folder)):
        assert compose([override]).config.data.root == str(tmp_path / folder)
    write_text(tmp_path / folder / "experiment/mine.yaml", "# @package _global_\nepochs: 7\n")
    if folder == "${":
        with pytest.raises(UserError, match="Rename or link the folder"):
            compose(["+experiment=mine"], folder)
    else:
        config = compose(["+experiment=mine"], folder).config
        assert (config.config_dir, config.epochs) == (str(tmp_path / folder), 7)


def test_a_path_can_still_refer_to_a_setting_or_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("WHERE", "here")
    assert compose(["seed=7", "run_dir=${oc.env:WHERE}/${seed}/${x}"]).config.run_dir == f"{tmp_path}/here/7/${{x}}"


def test_composing_inside_another_hydra_app_leaves_that_as_it_was(tmp_path, monkeypatch):
    @dataclass
    class Theirs:
        colour: str = "red"

    monkeypatch.setattr(ConfigStore.instance(), "repo", dict(ConfigStore.instance().repo))
    ConfigStore.instance().store("config", Theirs)
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.2"):
        app = GlobalHydra.instance().hydra
        assert compose(["seed=3"]).config.seed == 3
        with pytest.raises(UserError):
            compose(["seeds=3"])
        assert GlobalHydra.instance().hydra is app and str(hydra.version.getbase()) == "1.2"
        assert hydra.compose("config", ["colour=blue"]).colour == "blue"


def test_a_users_config_is_found_but_may_not_hide_behind_a_built_in_one(tmp_path):
    write_text(
        tmp_path / "my configs/experiment/mine.yaml",
        "# @package _global_\ndefaults: [coco_seg_r50, _self_]\nepochs: 7\n",
    )
    config = compose(["+experiment=mine"], "my configs").config
    assert (config.epochs, config.batch_size) == (7, 8)
    write_text(tmp_path / "my configs/optim/sgd.yaml", "lr: 1\n")
    with pytest.raises(UserError, match="has the name of a built-in config"):
        compose([], "my configs")


def resumed(first, second):
    original = compose(first)
    stored = original.config.plain() | {"image_size": 160}
    config = inherit(compose(second), stored, typed_so_far(original, []), "train")
    return config, [str(change) for change in changes(stored, config, Kind.RECIPE)]


def test_a_resume_inherits_all_but_the_placement():
    first = [
        "+experiment=coco_det",
        "epochs=30",
        "save.keep=5",
        "trainer.devices=4",
        "data.workers=3",
        "stop_at_step=2",
    ]
    config, changed = resumed(first, ["micro_batch_size=1"])
    assert (config.epochs, config.model.masks, config.save.keep, config.micro_batch_size) == (30, False, 5, 1)
    assert (config.trainer.devices, config.data.workers, config.stop_at_step) == ("auto", None, None)
    assert changed == []


@pytest.mark.parametrize(
    ("first", "second", "changed"),
    [
        (["+experiment=coco_seg", "epochs=30", "optim=sgd"], ["+experiment=coco_seg"], []),
        (["model=faster_rcnn"], ["model=mask_rcnn"], ["model.masks: False -> True"]),
        (["+experiment=coco_seg"], ["+experiment=coco_det"], ["model.masks: True -> False"]),
        (["epochs=30", "image_size=96"], ["epochs=auto", "image_size=auto"], []),
        (["seed=1"], ["seed=0"], ["seed: 1 -> 0"]),
        (["augment=flip"], ["augment=none"], ["augment.flip: 0.5 -> 0.0"]),
        (["exact=true"], ["micro_batch_size=2"], ["micro_batch_size: 4 -> 2"]),
        (["exact=true"], ["trainer.precision=bf16"], ["trainer.precision: auto -> bf16-mixed"]),
        ([], ["trainer.precision=bf16", "backbone.weights=w.pth"], []),
    ],
)
def test_what_counts_as_a_change_of_recipe(first, second, changed):
    assert resumed(first, second)[1] == changed


def test_a_stored_target_needs_trust_however_deep_and_its_folder_stays_off_the_path():
    callback = "+callbacks.a={_target_:x.A}"
    stored = compose([callback]).config.plain() | {"image_size": 64, "config_dir": "/theirs"}
    assert inherit(compose([callback]), stored, [], "train").config_dir is None
    stored["callbacks"]["a"]["inner"] = [{"_target_": "os.system"}]
    with pytest.raises(UserError, match=r"os\.system.*\n  python -m detfit train 'resume=a b' trust_code=true"):
        inherit(compose(["resume=a b"]), stored, [], "train")
    assert inherit(compose(["trust_code=true"]), stored, [], "train").config_dir == "/theirs"


@pytest.mark.parametrize("remembers_options", [True, False])
def test_a_repeated_command_keeps_the_recipe_when_the_defaults_have_changed(messages, remembers_options):
    request = compose(["+experiment=coco_seg_r50", "optim=sgd", "seed=1"])
    stored = compose(["model=detr", "epochs=99", "image_size=64", "seed=1", "optim.lr=0.5"]).config.plain()
    typed = typed_so_far(request, []) if remembers_options else request.typed_keys
    assert changes(stored, inherit(request, stored, typed, "train"), Kind.RECIPE) == []
    assert "keeps its stored recipe" in messages[0] and "epochs" in messages[0]
    other = inherit(compose([*request.overrides, "optim.lr=0.1"]), stored, typed, "train")
    assert [str(change) for change in changes(stored, other, Kind.RECIPE)] == ["optim.lr: 0.5 -> 0.1"]


@pytest.mark.parametrize(
    "uri",
    ["https://me:hunter2@host/x", "postgresql+psycopg2://me:hun/ter2@hunter2@host/db", "http://host?token=hunter2"],
)
@pytest.mark.parametrize("typed", [False, True])
def test_mlflows_password_is_not_stored_and_comes_from_the_environment_again(monkeypatch, uri, typed):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "other" if typed else uri)
    first = compose(["logger=mlflow", "image_size=64", *[f"logger.tracking_uri='{uri}'"] * typed])
    stored = first.config.plain()
    assert first.config.logger.tracking_uri == uri and "ter2" not in f"{stored} {UserError(uri)} {printable(uri)}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://me:new@host")
    assert inherit(compose([]), stored, first.typed_keys, "train").logger.tracking_uri == "https://me:new@host"
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    inherit(compose([]), stored, first.typed_keys, "predict")
    with pytest.raises(UserError, match="Set the environment variable MLFLOW_TRACKING_URI"):
        inherit(compose([]), stored, first.typed_keys, "train")


def test_a_checkpoint_cannot_send_a_variable_to_its_own_server():
    stored = compose(["logger=mlflow", "image_size=64"]).config.plain()
    stored["logger"]["experiment"] = "${oc.env:HOME}"
    with pytest.raises(UserError, match="would send that variable to a server"):
        inherit(compose([]), stored, [], "train")
    assert inherit(compose(["trust_code=true"]), stored, [], "train").logger.experiment == str(Path.home())
