"""Under `SafeDDP`, a plain module ends with the weights that one device gives it."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.utils.checkpoint import checkpoint

from detfit.lightning import GlobalBatchLoader, SafeDDP
from detfit.plugins.user_code import communicates_in_training
from tests.lightning.ranks import on_ranks, trainer

DATA = torch.linspace(0, 1, 11)[:, None]  # in steps of 5, 5 and 1, so shares are uneven and empty


class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head, self.rare, self.never = (nn.Linear(1, 1) for _ in range(4))

    def train_dataloader(self):
        return GlobalBatchLoader(DATA, 5, shuffle=True)

    def features(self, x):
        return self.backbone(x)

    def training_step(self, x, _):
        out = [(self.rare if value > 0.95 else self.head)(row) for value, row in zip(x, self.features(x), strict=True)]
        return (torch.stack(out) - 3 * x).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.05, 0.9, weight_decay=0.1)


class FreezesInConfigureOptimizers(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.backbone.requires_grad_(False)
        return optimizer


class FreezesAndUnfreezesWithinAStep(Plain):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, 0.9, weight_decay=0.1)

    def setup(self, stage):
        self.backbone.requires_grad_(False)

    def training_step(self, x, index):
        self.backbone.requires_grad_(self.global_step in (1, 2, 6))
        return super().training_step(x, index)


class Unfreezing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer, initial_denom_lr=1)


class Finetuned(Plain):
    def configure_callbacks(self):
        return Unfreezing()


class Recomputing(Plain):
    def features(self, x):
        return checkpoint(self.backbone, x.clone().requires_grad_(), use_reentrant=True)


class NamesItsLoader(Plain):
    def train_dataloader(self):
        return {"main": super().train_dataloader()}

    def training_step(self, batch, index):
        return super().training_step(batch["main"], index)


class TwoOptimizers(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        parts = (self.backbone, nn.ModuleList([self.head, self.rare, self.never]))
        return [torch.optim.SGD(part.parameters(), 0.05, 0.9, weight_decay=0.1) for part in parts]

    def training_step(self, x, index):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(super().training_step(x, index))
                optimizer.step()


CASES = {
    "unused": (Plain, {}),
    "accumulated and clipped": (Plain, {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}),
    "bf16": (Plain, {"precision": "bf16-mixed"}),
    "frozen after the wrap": (FreezesInConfigureOptimizers, {}),
    "changed within a step": (FreezesAndUnfreezesWithinAStep, {}),
    "BaseFinetuning": (Finetuned, {"accumulate_grad_batches": 2}),
    "reentrant checkpointing": (Recomputing, {}),
    "loader in a dict": (NamesItsLoader, {}),
    "manual": (TwoOptimizers, {}),
}


def fit(name, strategy):
    kind, options = CASES[name]
    trainer(strategy, max_epochs=3, **options).fit(module := kind())
    return module.state_dict()


def fit_all():
    weights = {}
    for name in CASES:
        print(f"case: {name}", flush=True)
        weights[name] = fit(name, SafeDDP(hang_seconds=30))
    return weights


@pytest.fixture(scope="module")
def on_three():
    results, output = on_ranks(3, fit_all)
    return results, dict(zip(CASES, output.split("case: ")[1:], strict=False))


@pytest.mark.parametrize("name", CASES)
def test_three_ranks_stay_equal_and_end_where_one_device_does(on_three, name):
    first, *others = (weights[name] for weights in on_three[0])
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)
    torch.testing.assert_close(first, fit(name, "auto"), rtol=0, atol=0.03 if name == "bf16" else 1e-5)
    start = Plain().state_dict()
    unchanged = {key.partition(".")[0] for key in start if torch.equal(start[key], first[key])}
    assert unchanged == ({"never", "backbone"} if name == "frozen after the wrap" else {"never"})


def test_unused_frozen_and_unfrozen_parameters_are_named_once(on_three):
    said = on_three[1]
    assert [said["unused"].count(name) for name in ("never.weight", "rare.bias", "backbone")] == [1, 1, 0]
    assert said["frozen after the wrap"].count("are frozen: backbone.weight, backbone.bias.") == 1
    assert said["BaseFinetuning"].count("trained from now on: backbone.weight, backbone.bias.") == 1


def test_invalid_settings_are_refused():
    with pytest.raises(Exception, match="hang_seconds=0 is not valid"):
        SafeDDP(0)
    with pytest.raises(Exception, match="checksum_every_steps=-1 is not valid"):
        SafeDDP(checksum_every_steps=-1)


class Drifts(Plain):
    def train_dataloader(self):
        return GlobalBatchLoader(torch.rand(500, 1), 2)

    def on_train_batch_end(self, *_):
        if self.global_step == 150 and self.global_rank == 1:
            self.head.bias.data += 1e-3


def fit_drifting():
    trainer(SafeDDP(checksum_every_steps=0), max_epochs=1).fit(unchecked := Drifts())
    with pytest.raises(Exception, match="drifted apart") as caught:
        trainer(SafeDDP(), max_epochs=1).fit(Drifts())
    return unchecked.global_step, str(caught.value)


def test_weights_that_drift_apart_are_named_on_every_rank():
    for steps, message in on_ranks(2, fit_drifting)[0]:
        assert steps == 250 and "by step 200: the ranks [0], [1] differ in head.bias." in message


def test_a_model_that_communicates_is_known_before_it_runs():
    """On a GPU, only such a model gets a second process group."""
    synced, hooked = Plain(), Plain()
    synced.norm = nn.SyncBatchNorm(1)
    hooked.head.register_full_backward_hook(lambda _, gradients, __: torch.distributed.all_reduce(gradients[0]))
    assert [communicates_in_training(module) for module in (Plain(), synced, hooked)] == [False, True, True]
