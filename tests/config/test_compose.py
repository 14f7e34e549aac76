import pytest
from pydantic import BaseModel

from detfit.config.checking import flatten
from detfit.config.commands import request_for
from detfit.config.compose import GROUPS, compose, group_options
from detfit.config.inherit import changes, inherit
from detfit.config.schema import Config, Kind
from detfit.errors import UserError
from tests.helpers import write_text


@pytest.mark.parametrize("override", [f"{'+' * (g == 'experiment')}{g}={o}" for g in GROUPS for o in group_options(g)])
def test_every_shipped_option_composes_and_every_key_has_a_kind(override):
    config = compose([override]).config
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
        ("+experiment=nope", "coco_det, coco_seg"),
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


@pytest.mark.parametrize("folder", ["my data (1)", "données,été", "a=b", "2024", "it's", "x[1]"])
def test_paths_are_taken_as_typed(tmp_path, folder):
    assert compose([f"data.root={folder}"]).config.data.root == str(tmp_path / folder)


def test_a_users_config_is_found_but_may_not_hide_behind_a_built_in_one(tmp_path):
    write_text(
        tmp_path / "my configs/experiment/mine.yaml", "# @package _global_\ndefaults: [coco_seg, _self_]\nepochs: 7\n"
    )
    config = compose(["+experiment=mine"], "my configs").config
    assert (config.epochs, config.batch_size) == (7, 4)
    write_text(tmp_path / "my configs/optim/sgd.yaml", "lr: 1\n")
    with pytest.raises(UserError, match="has the name of a built-in config"):
        compose([], "my configs")


def resumed(first, second):
    original = compose(first)
    stored = original.config.plain() | {"image_size": 160}
    config = inherit(compose(second), stored, original.typed_keys, "train")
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
        (["+experiment=coco_det"], ["+experiment=coco_seg"], ["model.masks: False -> True"]),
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
