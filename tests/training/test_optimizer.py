import pytest
import torch

from detfit.training.ema import Ema
from detfit.training.optimizer import build_optimizer, lr_factor, set_lr
from tests.helpers import tiny_config, tiny_model


def test_warm_up_then_cosine():
    optim = tiny_config("optim.warmup_steps=9", "optim.final_lr_scale=0").optim
    assert [lr_factor(optim, step, 109) for step in (0, 4, 9, 59, 109)] == pytest.approx([0.1, 0.5, 1, 0.5, 0])
    assert lr_factor(optim, 2, 20) == 1  # the warm-up is a tenth of a short run


@pytest.mark.parametrize("name", ["adamw", "sgd"])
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
