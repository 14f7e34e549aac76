"""With a `GlobalBatchLoader`, a checkpoint goes on at the next unseen sample on any number of ranks."""

import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import ConcatDataset, DataLoader, Dataset, DistributedSampler, WeightedRandomSampler

from detfit.lightning import GlobalBatchLoader, SafeDDP
from tests.lightning.ranks import on_ranks, trainer


class Noisy(Dataset):
    def __init__(self, first=0, count=16):
        self.first, self.count = first, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.tensor([(self.first + index) / 16, random.random(), np.random.random(), torch.rand(())]).float()


class Linear(pl.LightningModule):
    def __init__(self, loader=GlobalBatchLoader):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.loader, self.steps = torch.nn.Linear(4, 1), loader, []

    def train_dataloader(self):
        return self.loader(ConcatDataset([Noisy(0, 6), Noisy(6, 10)]), batch_size=5, shuffle=True)

    def training_step(self, x, index):
        self.steps.append((self.current_epoch, index, self.global_step))
        return (self.layer(x) - x.sum(dim=1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.1)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}]


class StopAt(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == self.step


def fit(strategy, path=None, loader=GlobalBatchLoader, **options):
    (fitted := trainer(strategy, **{"max_epochs": 3} | options)).fit(module := Linear(loader), ckpt_path=path)
    return fitted, module


def save_every_step(folder, strategy="auto", **options):
    every = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    return fit(strategy, callbacks=[every], enable_checkpointing=True, **options)[1].state_dict()


def resume_all(paths, options):
    fits = [fit(SafeDDP(30), path, **options) for path in paths]
    return [(fitted.global_step, module.steps, module.state_dict()) for fitted, module in fits]


@pytest.mark.parametrize(
    ("options", "steps_an_epoch"),
    [({}, 4), ({"accumulate_grad_batches": 2}, 2), ({"max_epochs": -1, "max_steps": 12}, 4)],
)
def test_one_device_to_three_ranks_from_any_step(tmp_path, options, steps_an_epoch):
    unbroken, end = save_every_step(tmp_path, **options), 3 * steps_an_epoch
    saved = [(step, tmp_path / f"step={step}.ckpt") for step in range(1, end)]
    for step in (steps_an_epoch, end // 2, end - 1):  # after a fit, Lightning has counted a broken epoch as whole
        fit("auto", callbacks=[StopAt(step)], **options)[0].save_checkpoint(path := tmp_path / f"after-{step}.ckpt")
        saved.append((step, path))
    whole = fit("auto", **options)[1].steps
    for results in on_ranks(3, resume_all, [path for _, path in saved], options)[0]:
        for (step, path), (last, steps, weights) in zip(saved, results, strict=True):
            assert (last, steps) == (end, [place for place in whole if place[2] >= step]), path
            torch.testing.assert_close(weights, unbroken, rtol=0, atol=1e-5)


def save_on_ranks(folder):
    return save_every_step(folder, SafeDDP(30))


def test_three_ranks_to_one(tmp_path):
    (unbroken, *_), _ = on_ranks(3, save_on_ranks, tmp_path)
    ([(step, _, weights)],), _ = on_ranks(1, resume_all, [tmp_path / "step=6.ckpt"], {})
    assert step == 12
    torch.testing.assert_close(weights, unbroken, rtol=0, atol=1e-5)
    torch.testing.assert_close(weights, fit("auto")[1].state_dict(), rtol=0, atol=1e-5)


def test_a_checkpoint_without_a_position_goes_on_from_its_next_epoch(tmp_path):
    save_every_step(tmp_path, loader=DataLoader)
    (results, _), output = on_ranks(2, resume_all, [tmp_path / f"step={step}.ckpt" for step in (2, 4, 6)], {})
    assert [steps[0] for _, steps, _ in results] == [(1, 0, 2), (1, 0, 4), (2, 0, 6)]
    assert "has no GlobalBatchLoader's position, so the run goes on from the start of epoch 2" in output


def test_a_plain_loader_on_another_rank_count_is_told_what_changes(tmp_path):
    save_every_step(tmp_path, loader=DataLoader)
    _, output = on_ranks(2, resume_all, [tmp_path / "step=4.ckpt"], {"loader": DataLoader})
    assert "had 4 batches on each rank and now has 2" in output and "a schedule that counts steps" in output


def epochs(loader):
    return [torch.cat(list(loader)) for _ in range(2)]


@pytest.mark.parametrize(
    "order",
    [lambda: {"shuffle": True}, lambda: {"sampler": WeightedRandomSampler([1] * 16, 16, generator=torch.Generator())}],
)
def test_order_and_draws_come_from_the_seed_and_the_epoch_alone(order):
    before = torch.get_rng_state()
    first, second = epochs(GlobalBatchLoader(Noisy(), 5, **order()))
    assert torch.equal(before, torch.get_rng_state())
    assert len(first) == 16 and not torch.equal(first[:, 0], second[:, 0])
    assert len(torch.cat([first, second])[:, 1:].unique()) == 2 * 16 * 3
    torch.manual_seed(5), random.seed(5), np.random.seed(5)
    torch.testing.assert_close(epochs(GlobalBatchLoader(Noisy(), 5, **order())), [first, second], rtol=0, atol=0)
    assert not torch.equal(epochs(GlobalBatchLoader(Noisy(), 5, seed=1, **order()))[0], first)


@pytest.mark.slow
def test_workers_change_nothing():
    loaders = (GlobalBatchLoader(Noisy(), 5, True, num_workers=n, persistent_workers=bool(n)) for n in (0, 2))
    torch.testing.assert_close(*map(epochs, loaders), rtol=0, atol=0)


def test_what_cannot_be_shared_out_is_refused():
    with pytest.raises(Exception, match="Remove the DistributedSampler"):
        GlobalBatchLoader(Noisy(), 5, sampler=DistributedSampler(Noisy(), 2, 0))
    with pytest.raises(Exception, match="map-style dataset"):
        GlobalBatchLoader(torch.utils.data.ChainDataset([]), 5)
