"""Evaluation hooks that communicate, or that expect every rank to have samples."""

import torch
import torch.distributed as dist
import torchmetrics
from torch.distributed import all_reduce as add_up

from ddp_programs.parts import ONE, STOCK, Toy, numbers, pl, program


class Keeps(Toy):
    def validation_step(self, batch, _):
        self.kept.append(batch)


class Criterion(torch.nn.Module):
    """Counts over all ranks, as DETR's does."""

    def forward(self, batch):
        return total(torch.tensor(float(len(batch))))


def total(value):
    if dist.is_initialized():
        add_up(value)
    return value


@program(STOCK)
def gather_in_the_step(side):
    class Gathers(Toy):
        def test_step(self, batch, _):
            self.log("mean", self.all_gather(batch).view(side.ranks, -1).mean())

    return side.trainer().test(Gathers(), numbers(7))


@program(STOCK, ranks=3)
def collective_in_a_submodule(side):
    class WithCriterion(Toy):
        def validation_step(self, batch, _):
            self.log("count", self.criterion(batch), sync_dist=True)

    (module := WithCriterion()).criterion = Criterion()
    (trainer := side.trainer(num_sanity_val_steps=2)).fit(module, numbers(6), numbers(7))
    return trainer.callback_metrics


@program(STOCK)
def barrier_in_a_callback(side):
    def wait(trainer, *_):
        trainer.strategy.barrier()

    callback = pl.callbacks.LambdaCallback(on_validation_batch_end=wait)
    side.trainer(callbacks=[callback]).validate(module := Keeps(), numbers(5))
    return module.kept


@program(STOCK)
def reduce_through_the_strategy(side):
    class Reduces(Toy):
        def validation_step(self, batch, _):
            self.log("mean", self.trainer.strategy.reduce(batch.mean()))

    return side.trainer().validate(Reduces(), numbers(5))


@program(STOCK)
def metric_that_syncs_on_every_step(side):
    class Synced(Toy):
        def validation_step(self, batch, _):
            self.kept.append(self.mean(batch))

    (module := Synced()).mean = torchmetrics.MeanMetric(dist_sync_on_step=True)
    side.trainer().validate(module, numbers(5))
    return module.kept


@program(STOCK)
def metric_computed_in_the_step(side):
    class Running(Toy):
        def validation_step(self, batch, _):
            self.mean.update(batch)
            self.kept.append(self.mean.compute())

    (module := Running()).mean = torchmetrics.MeanMetric()
    side.trainer().validate(module, numbers(5))
    return module.kept


@program(STOCK)
def metric_that_wraps_another(side):
    class Tracks(Toy):
        def validation_step(self, batch, _):
            self.kept.append(self.extremes(batch)["raw"])

    (module := Tracks()).extremes = torchmetrics.MinMaxMetric(torchmetrics.MeanMetric())
    side.trainer().validate(module, numbers(5))
    return module.kept


@program(STOCK)
def own_metric_that_counts_over_ranks(side):
    class Count(torchmetrics.SumMetric):
        def update(self, batch):
            super().update(total(batch.sum()))

    class Counts(Toy):
        def validation_step(self, batch, _):
            self.count.update(batch)
            self.log("count", self.count)

    (module := Counts()).count = Count()
    return side.trainer().validate(module, numbers(5))


@program(STOCK)
def gather_at_the_end_and_cut_the_padding(side):
    class Cuts(Keeps):
        def on_validation_epoch_end(self):
            self.log("mean", self.all_gather(torch.cat(self.kept)).view(side.ranks, -1).T.flatten()[:7].mean())

    return side.trainer().validate(Cuts(), numbers(7))


@program(STOCK)
def gather_in_a_helper_object(side):
    class Evaluator:
        def merged(self, values):
            parts = [torch.empty_like(values) for _ in range(side.ranks)]
            if dist.is_initialized():
                dist.all_gather(parts, values)
            return torch.cat(parts) if dist.is_initialized() else values

    class Helped(Keeps):
        def on_validation_epoch_start(self):
            self.evaluator = Evaluator()

        def on_validation_epoch_end(self):
            self.log("sum", self.evaluator.merged(torch.cat(self.kept)).sum())

    return side.trainer().validate(Helped(), numbers(7))


@program(STOCK)
def mean_of_the_batches_means(side):
    class Averages(Toy):
        def validation_step(self, batch, _):
            self.kept.append(batch.mean())

        def on_validation_epoch_end(self):
            self.log("mean", torch.stack(self.kept).mean(), sync_dist=True)

    return side.trainer().validate(Averages(), numbers(5))


@program(STOCK, ranks=3)
def epoch_hook_with_fewer_samples_than_ranks(side):
    class Joins(Keeps):
        def on_validation_epoch_end(self):
            self.log("largest", torch.cat(self.kept).max())

    return side.trainer().validate(Joins(), numbers(2))


@program(ONE)
def metric_computed_at_the_end(side):
    class Computes(Toy):
        def validation_step(self, batch, _):
            self.average.update(batch)

        def on_validation_epoch_end(self):
            self.log("value", self.average.compute(), sync_dist=True)

    (module := Computes()).average = torchmetrics.MeanMetric()
    return side.trainer().validate(module, numbers(5))


@program(ONE)
def gather_in_training_leaves_validation_exact(side):
    class Contrastive(Toy):
        def training_step(self, batch, _):
            return self.all_gather(self.weight - batch, sync_grads=True).square().mean()

        def validation_step(self, batch, _):
            self.log("mean", batch.mean(), sync_dist=True)

    (trainer := side.trainer()).fit(Contrastive(), numbers(4), numbers(5))
    return trainer.callback_metrics
