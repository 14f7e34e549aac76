from copy import deepcopy

import pytest
import torch

from detfit.training.optim.ema import Ema
from detfit.training.optim.muon import Muon, orthogonalised
from detfit.training.optim.optimizer import build_optimizer, set_lr
from detfit.training.optim.schedule import lr_factor
from tests.helpers import tiny_config, tiny_model


def test_warm_up_then_cosine():
    optim = tiny_config("optim.warmup_steps=9", "optim.final_lr_scale=0").optim
    assert [lr_factor(optim, step, 109) for step in (0, 4, 9, 59, 109)] == pytest.approx([0.1, 0.5, 1, 0.5, 0])
    assert lr_factor(optim, 2, 20) == 1  # the warm-up is a tenth of a short run


@pytest.mark.parametrize("name", ["adamw", "muon", "sgd"])
def test_rates_by_stage_and_no_decay_on_norms_and_biases(name):
    model, optim = (
        tiny_model(),
        tiny_config(f"optim={name}", "optim.backbone_lr_scale=0.5", "optim.layer_decay=0.1").optim,
    )
    optimizer = build_optimizer(model, optim)
    set_lr(optimizer, 2.0)
    by_parameter = {
        p: (group["lr"], group["weight_decay"]) for group in optimizer.param_groups for p in group["params"]
    }
    settings = {name: by_parameter[parameter] for name, parameter in model.named_parameters()}
    assert settings["rpn.head.cls_logits.weight"] == (2, optim.weight_decay)
    assert settings["rpn.head.cls_logits.bias"] == (2, 0)
    assert settings["backbone.body.layer4.0.bn1.weight"] == (1, 0)
    assert settings["backbone.body.layer3.0.conv1.weight"] == pytest.approx((0.1, optim.weight_decay))
    assert settings["backbone.body.conv1.0.weight"][0] == pytest.approx(1e-4)


def test_muon_takes_the_hidden_matrices_of_the_heads():
    model = tiny_model(classes=[f"class {n}" for n in range(40)])
    groups = build_optimizer(model, tiny_config("optim=muon").optim).param_groups
    orthogonal = {parameter for group in groups if group["orthogonal"] for parameter in group["params"]}
    names = {name for name, parameter in model.named_parameters() if parameter in orthogonal}
    assert {"fpn.layer_blocks.0.0.weight", "rpn.head.conv.0.0.weight", "roi_heads.box_head.1.weight"} <= names
    assert [name for name in names if any(word in name for word in ("backbone", "bias", "cls_", "bbox_pred"))] == []


@pytest.mark.parametrize("shape", [(24, 200), (200, 24), (32, 32)])
def test_orthogonalising_keeps_the_directions_and_evens_out_their_sizes(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    result = orthogonalised(left * torch.logspace(1, -1, min(shape)) @ right)
    sizes = (left.T @ result @ right.T).diagonal()
    assert ((sizes > 0.65) & (sizes < 1.25)).all()
    torch.testing.assert_close(result, left * sizes @ right, atol=2e-3, rtol=0)
    assert not orthogonalised(torch.zeros(shape)).any()


def test_muon_follows_torchs_muon_and_adamw_across_a_reload():
    start = [torch.randn(16, 64), torch.randn(16)]
    ours, theirs = ([torch.nn.Parameter(tensor.clone()) for tensor in start] for _ in range(2))
    references = [
        # torch scales its updates to a root mean square of a fifth of the rate.
        torch.optim.Muon(theirs[:1], 5 * 0.01, 0.5 / 5, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[1:], 0.01, weight_decay=0.5),
    ]
    state = None
    for _ in range(4):
        groups = [{"params": [parameter], "orthogonal": parameter.ndim > 1} for parameter in ours]
        optimizer = Muon(groups, 0.01, weight_decay=0.5, fused=True)
        if state:
            optimizer.load_state_dict(state)
        for own, other in zip(ours, theirs, strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.clone()
        for each in (optimizer, *references):
            each.step()
        state = deepcopy(optimizer.state_dict())
    assert (ours[0] - theirs[0]).norm() < 0.03 * (theirs[0] - start[0]).norm()  # torch's is in bf16
    torch.testing.assert_close(ours[1], theirs[1])


def test_the_ema_averages_and_swaps_in_and_out():
    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(1)
    ema = Ema(model, decay=0.75)
    model.weight.data.fill_(5)
    ema.update(updates_before=1000)
    ema.swap()
    assert model.weight.item() == 2
    ema.swap()
    assert (model.weight.item(), ema.state_dict()["weight"].item()) == (5, 2)
