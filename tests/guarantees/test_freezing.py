"""Freezing works under DDP without `find_unused_parameters`."""

import re
import shlex

import pytest
import torch

from detfit.errors import UserError
from detfit.models.synthetic import synthetic_batch
from detfit.structures.geometry import Resize
from detfit.training.optim.freezing import freeze, hidden_from_autograd
from harness import checkpoint, differences, distance, run
from tests.helpers import USER_CODE, initial_weights, own_backbone, tiny_config, tiny_model


def unchanged(run_dir):
    start, end = initial_weights(), checkpoint(run_dir)["state_dict"]
    return {name.removeprefix("model.") for name in start if torch.equal(start[name], end[name])}


def named(*prefixes):
    return {name for name in tiny_model().state_dict() if name.startswith(prefixes)}


@pytest.mark.parametrize(
    ("setting", "prefixes"),
    [
        ("2", ("backbone.body.conv1", "backbone.body.bn1", "backbone.body.layer1")),
        pytest.param("all", ("backbone",), marks=pytest.mark.variant),
        ("[layer2,'*.layer4.*',rpn.head.conv]", ("backbone.body.layer2", "backbone.body.layer4", "rpn.head.conv")),
    ],
)
def test_exactly_the_frozen_weights_stay_on_two_ranks(tiny, tmp_path, setting, prefixes):
    run(*tiny, f"backbone.freeze={setting}", "trainer.devices=2", "stop_at_step=4", "run_dir=run")
    backbone_and_rpn = {name for name in unchanged(tmp_path / "run") if name.startswith(("backbone", "rpn.head.conv"))}
    assert backbone_and_rpn == named(*prefixes)


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [("[layer9]", "'layer9' matches no parameter"), ("6", "has 5 stages"), ("'*'", "nothing to train")],
)
def test_a_wrong_freeze_is_an_error(setting, complaint):
    with pytest.raises(UserError, match=complaint):
        freeze(tiny_model(), tiny_config(f"backbone.freeze={setting}").backbone)


def test_unfreezing_keeps_the_ranks_in_step_and_resumes_on_either_side(tiny, tmp_path):
    recipe = (*tiny, "backbone.freeze=all", "backbone.unfreeze_at=1", "exact=true", "micro_batch_size=1")
    run(*recipe, "run_dir=unbroken")
    run(*recipe, "run_dir=run", "stop_at_step=3", "trainer.devices=2")
    assert unchanged(tmp_path / "run") >= named("backbone")
    run("train", "resume=run", "stop_at_step=6", "trainer.devices=3")
    run("train", "resume=run", "trainer.devices=2")
    assert differences(tmp_path / "run", tmp_path / "unbroken") == []
    assert not unchanged(tmp_path / "run") & named("backbone")


def test_ddp_reduces_what_was_unfrozen(tiny, tmp_path):
    recipe = (*tiny, "backbone.freeze=all", "backbone.unfreeze_at=1", "guards.checksum_every_steps=1", "stop_at_step=6")
    for ranks in (1, 2):
        run(*recipe, f"trainer.devices={ranks}", f"run_dir={ranks}")
    alone, shared = (checkpoint(tmp_path / name)["state_dict"] for name in "12")
    assert distance(alone, shared) < 1e-3 * distance(alone, initial_weights())
    assert not unchanged(tmp_path / "2") & named("backbone")


def test_a_backbone_that_is_unfrozen_later_costs_no_backward_pass_until_then():
    model = tiny_model()
    frozen = freeze(model, tiny_config("backbone.freeze=all", "backbone.unfreeze_at=1").backbone)
    outputs = []
    model.backbone.register_forward_hook(lambda _, __, maps: outputs.extend(maps))
    with hidden_from_autograd(frozen):
        model.losses(synthetic_batch([1], Resize("longest", 64), 3, masks=True))
    assert [item.grad_fn for item in outputs] == [None] * 4
    assert all(parameter.requires_grad for parameter in model.backbone.parameters())


def test_unused_parameters_are_named_with_a_setting_that_freezes_them(tiny):
    recipe = (*tiny, *own_backbone(spare=True), "trainer.devices=2", "stop_at_step=3")
    output = run(*recipe).output
    assert "backbone.spare.weight, backbone.spare.bias" in output
    (setting,) = shlex.split(re.search(r"freeze them with (.*)\.", output)[1])
    assert "no gradient" not in run(*recipe, setting).output


def test_a_branch_that_only_some_batches_use(shapes, tmp_path):
    recipe = ("train", *USER_CODE, "model=branching", f"data.root={shapes}", "epochs=2", "batch_size=4", "optim=sgd")
    recipe += ("trainer.precision=32-true",)  # the tolerance is float32's, and some processors default to bf16
    for ranks in (1, 3):
        run(*recipe, "logger=none", "guards.checksum_every_steps=1", f"trainer.devices={ranks}", f"run_dir={ranks}")
    torch.testing.assert_close(checkpoint(tmp_path / "1")["state_dict"], checkpoint(tmp_path / "3")["state_dict"])
