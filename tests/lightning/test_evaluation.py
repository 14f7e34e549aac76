"""Under `SafeDDP` every sample is evaluated once, and what is logged is merged by name and count."""

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BasePredictionWriter, EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics.detection import MeanAveragePrecision

from detfit.lightning import GlobalBatchLoader, SafeDDP
from tests.lightning.ranks import on_ranks, trainer

HITS = torch.tensor([1.0, 0, 0, 0, 0])


class Scores(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1)
        self.mean, self.trained = torchmetrics.MeanMetric(), torchmetrics.SumMetric()
        self.auroc, self.seen = torchmetrics.AUROC("binary"), []
        vars(self)["map"] = MeanAveragePrecision()  # no submodule, like one in a callback

    def training_step(self, x, _):
        self.trained(len(x))
        self.log("trained", self.trained, on_step=False, on_epoch=True)
        return self.norm(self.layer(torch.cat([x, x + 1])[:, None])).square().mean()

    def validation_step(self, hits, _, dataloader_idx=0):
        self.log("accuracy", hits.mean(), sync_dist=True)
        self.log("samples", float(len(hits)), sync_dist=True, reduce_fx="sum")
        self.log("local", hits.mean())
        if not dataloader_idx:
            self.mean(hits), self.auroc.update(0.8 * hits + 0.1, hits.long())
            self.log_dict({"mean": self.mean, "auroc": self.auroc})
            self.seen += hits.tolist()
            for hit in hits:
                box = {"boxes": torch.tensor([[0.0, 0, 9, 9]]), "labels": torch.tensor([0])}
                self.map.update([box | {"scores": hit[None], "boxes": box["boxes"] + 50 * (1 - hit)}], [box])

    def on_validation_batch_end(self, outputs, batch, *_):
        assert len(batch) and torch.is_inference_mode_enabled() == (self.trainer.state.fn != "fit")

    def on_validation_epoch_end(self):
        self.log("recall", self.map.compute()["mar_100"])
        self.log("gathered", self.all_gather(torch.tensor(self.seen)).flatten(0, 1).mean())
        self.map.reset(), self.mean.reset(), self.seen.clear()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, hits, _):
        return hits

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Indices(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, indices):
        self.seen = [index for batch in indices[0] for index in batch]


LOADERS = {
    "single samples": lambda: DataLoader(HITS),
    "uneven batches": lambda: DataLoader(HITS, batch_size=2, num_workers=1),
    "one batch": lambda: DataLoader(HITS, batch_size=8),
    "own sampler": lambda: DataLoader(HITS, 2, sampler=DistributedSampler(HITS, shuffle=False)),
    "global": lambda: GlobalBatchLoader(HITS, 4),
    "a rank with none": lambda: DataLoader(HITS[:2]),
    "global, a rank with none": lambda: GlobalBatchLoader(HITS[:2], 4),
}


def unpadded():
    """`Scores` gathers, which by default keeps the padding."""
    return SafeDDP(30, pad_evaluation=False)


def evaluate_all():
    results = {}
    trainer(SafeDDP()).validate(Scores(), DataLoader(HITS), verbose=False)  # a sampler needs the process group
    for name, loader in LOADERS.items():
        (fitted := trainer(unpadded(), max_epochs=2)).fit(Scores(), GlobalBatchLoader(torch.rand(7), 3), loader())
        results[name] = {"fit": {key: float(value) for key, value in fitted.callback_metrics.items()}}
        results[name] |= {
            stage: getattr(fitted, stage)(Scores(), loader(), verbose=False)[0] for stage in ("validate", "test")
        }
        results[name]["predict"] = [float(hit) for batch in fitted.predict(Scores(), loader()) for hit in batch]
    (both := trainer(unpadded())).validate(Scores(), [DataLoader(HITS[:1]), DataLoader(HITS)], verbose=False)
    trainer(SafeDDP(30), callbacks=[indices := Indices("epoch")]).predict(Scores(), DataLoader(HITS[:2]))
    (part := trainer(unpadded(), limit_val_batches=0.5)).validate(Scores(), DataLoader(HITS), verbose=False)
    results["a fraction"] = float(part.callback_metrics["samples"])
    (padded := trainer(SafeDDP(30))).validate(Scores(), GlobalBatchLoader(HITS, 3), verbose=False)
    results["padded"] = float(padded.callback_metrics["samples"])
    seconds = 0 if part.global_rank else 600  # as if rank 0's clock were late
    timed = trainer(unpadded(), max_epochs=1, val_check_interval={"seconds": seconds}, num_sanity_val_steps=0)
    timed.fit(Scores(), GlobalBatchLoader(torch.rand(7), 3), DataLoader(HITS))
    results["timed"] = float(timed.callback_metrics["samples"])
    return results | {"two loaders": dict(both.callback_metrics), "indices": indices.seen}


@pytest.fixture(scope="module")
def evaluated_with_output():
    return on_ranks(3, evaluate_all)


@pytest.fixture
def evaluated(evaluated_with_output):
    return evaluated_with_output[0]


def test_a_module_that_gathers_keeps_the_padding_and_is_told(evaluated_with_output):
    results, output = evaluated_with_output
    assert [rank["padded"] for rank in results] == [6] * 3
    assert "count twice, as under stock DDP, because the validation hooks call all_gather" in output
    assert "recommended to use `Trainer(devices=1" not in output


@pytest.mark.parametrize("name", LOADERS)
def test_every_sample_counts_once_on_every_rank(evaluated, name):
    count = 2 if "none" in name else 5
    expected = {"accuracy": 1 / count, "samples": count, "mean": 1 / count, "auroc": 1}
    if "none" not in name:  # or the module's own list has the sample that stands in
        expected |= {"gathered": 1 / count, "recall": 1 / count}
    for rank in evaluated:
        for stage in ("fit", "validate", "test"):
            assert {key: rank[name][stage][key] for key in expected} == pytest.approx(expected), stage
            assert "local" in rank[name][stage]
        assert rank[name]["fit"]["trained"] == 7, "an idle rank's batch must not count"
    if name != "own sampler":  # which pads predictions, as under stock DDP
        assert [rank[name]["predict"] for rank in evaluated] == [HITS[:count][n::3].tolist() for n in range(3)]


def test_several_loaders_and_a_prediction_writers_indices(evaluated):
    for rank in evaluated:
        assert [float(rank["two loaders"][f"accuracy/dataloader_idx_{n}"]) for n in (0, 1)] == pytest.approx([1, 0.2])
    assert [rank["indices"] for rank in evaluated] == [[0], [1], []]


def test_a_fraction_of_a_short_shard_and_an_interval_in_time_keep_the_ranks_together(evaluated):
    assert [(rank["a fraction"], rank["timed"]) for rank in evaluated] == [(3, 5)] * 3


class LogsByRank(Scores):
    def log_by_rank(self, prefix, **options):
        own = {"a": 1.0, "c": 10.0} if self.global_rank == 0 else {"c": 20.0, "b": 2.0}
        for name, value in own.items():
            self.log(prefix + name, value, sync_dist=True, batch_size=1 if self.global_rank else 3, **options)

    def training_step(self, x, index):
        self.log_by_rank("train_", on_step=True, on_epoch=True)
        return self.layer(x[:, None]).square().mean()

    def on_train_batch_end(self, *_):
        self.log_by_rank("after_")

    def validation_step(self, *_):
        self.log_by_rank("val_")
        self.log("most", float(self.global_rank), sync_dist=True, reduce_fx="max")

    def on_validation_epoch_end(self):
        self.log_by_rank("end_")

    def on_train_epoch_end(self):
        if self.global_rank == 1:
            self.log("only_here", float(self.current_epoch), sync_dist=True)


def log_different_names(folder):
    best = ModelCheckpoint(folder, "{only_here:.0f}", monitor="only_here", mode="min")
    stepwise = ModelCheckpoint(f"{folder}/steps", monitor="train_b_step", every_n_train_steps=1)
    options = {"callbacks": [best, stepwise, EarlyStopping("val_b", patience=2)], "logger": CSVLogger(folder, "", "")}
    fitted = trainer(SafeDDP(30), max_epochs=9, enable_checkpointing=True, log_every_n_steps=1, **options)
    fitted.fit(LogsByRank(), DataLoader(torch.rand(4)), DataLoader(torch.rand(2)))
    return dict(fitted.callback_metrics), best.best_model_path, stepwise.best_model_score, fitted.current_epoch


def test_different_names_reach_callbacks_and_loggers_with_their_own_values(tmp_path):
    results, _ = on_ranks(2, log_different_names, str(tmp_path))
    values = {"a": 1, "b": 2, "c": 12.5}
    forms = ("train_{}_step", "train_{}_epoch", "after_{}", "val_{}", "end_{}")
    expected = {form.format(name): value for form in forms for name, value in values.items()} | {"most": 1}
    for metrics, best, best_of_steps, epochs in results:
        assert {key: float(metrics[key]) for key in expected} == expected
        assert (best, float(best_of_steps), epochs) == (str(tmp_path / "only_here=0.ckpt"), 2, 3)
    header, *lines = (line.split(",") for line in (tmp_path / "metrics.csv").read_text().splitlines())
    for key, value in expected.items():
        assert {float(line[header.index(key)]) for line in lines if line[header.index(key)]} == {value}, key
