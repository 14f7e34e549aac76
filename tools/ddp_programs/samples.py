"""Which rank gets which sample, also from other people's samplers and loaders."""

import torch
import torchmetrics
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SubsetRandomSampler

from ddp_programs.parts import ONE, STOCK, Toy, numbers, pl, program


class Scores(Toy):
    def validation_step(self, batch, _, dataloader_idx=0):
        self.log("mean", batch.mean(), sync_dist=True)
        self.log("samples", float(len(batch)), sync_dist=True, reduce_fx="sum")

    test_step = validation_step


class Counts(Toy):
    def validation_step(self, batch, *_):
        self.kept.append(batch)
        self.log("samples", float(len(batch)), sync_dist=True, reduce_fx="sum")


@program(STOCK)
def sorted_set_without_sync(side):
    class Local(Toy):
        def validation_step(self, batch, _):
            self.log("accuracy", (batch < 20).float().mean())

    return side.trainer().validate(Local(), numbers(41, 4))


@program(STOCK, ranks=3)
def order_of_predictions(side):
    class Predicts(Toy):
        def predict_step(self, batch, _):
            return batch

    return side.trainer().predict(Predicts(), numbers(11))


@program(ONE, ranks=3)
def uneven_test(side):
    return side.trainer().test(Scores(), numbers(10, 3, num_workers=1))


@program(ONE)
def two_loaders_in_a_fit(side):
    (trainer := side.trainer(num_sanity_val_steps=2)).fit(Scores(), numbers(4), [numbers(5), numbers(1)])
    return trainer.callback_metrics


@program(ONE)
def subset_sampler(side):
    return side.trainer().validate(Scores(), numbers(20, sampler=[3, 1, 4, 15, 9]))


@program(ONE)
def random_subset_sampler(side):
    return side.trainer().validate(Counts(), numbers(20, sampler=SubsetRandomSampler(range(7))))


@program(ONE)
def own_distributed_sampler(side):
    class Own(Scores):
        def val_dataloader(self):
            self.sampler = DistributedSampler(range(7), side.ranks, self.global_rank, shuffle=False)
            return numbers(7, sampler=self.sampler)

    return side.trainer().validate(module := Own()), len(module.sampler) * side.ranks - (side.ranks - 1)


@program(STOCK)
def subclass_of_distributed_sampler(side):
    class Reversed(DistributedSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    class Own(Counts):
        def val_dataloader(self):
            return numbers(7, sampler=Reversed(range(7), side.ranks, self.global_rank))

    return side.trainer().validate(module := Own()), module.kept


@program(STOCK)
def batch_sampler_that_needs_the_padding(side):
    class Pairs(BatchSampler):
        def __init__(self, sampler):
            self.source = sampler

        def __iter__(self):
            return iter(torch.tensor(list(self.source)).view(-1, 2).tolist())

        def __len__(self):
            return len(self.source) // 2

    class Own(Counts):
        def val_dataloader(self):
            return DataLoader(range(15), batch_sampler=Pairs(range(15)))

    return side.trainer().validate(Own())


@program(STOCK)
def drop_last(side):
    return side.trainer().validate(Scores(), numbers(7, drop_last=True))


@program(STOCK)
def fraction_of_the_batches(side):
    return side.trainer(limit_val_batches=0.5).validate(Scores(), numbers(15))


@program(STOCK)
def cycled_loaders(side):
    class Both(Toy):
        def validation_step(self, batch, _):
            self.log("sum", batch["a"].sum() + batch["b"].sum(), sync_dist=True, reduce_fx="sum")

    both = pl.utilities.CombinedLoader({"a": numbers(9), "b": numbers(3)}, "max_size_cycle")
    return side.trainer().validate(Both(), both)


@program(STOCK)
def loader_is_still_the_users_class(side):
    class Tagged(DataLoader):
        tag = 7

    class Looks(Counts):
        def on_validation_end(self):
            loader = self.trainer.val_dataloaders
            self.seen = [loader.tag, loader.batch_size, len(loader.dataset), loader.sampler.num_replicas]

    side.trainer().validate(module := Looks(), Tagged(range(5), 2))
    return module.seen


@program(STOCK)
def stream_that_one_rank_reads_alone(side):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.arange(3.0 if trainer.is_global_zero else 0))

    class Local(Toy):
        def validation_step(self, batch, _, dataloader_idx=0):
            self.log("mean", batch.mean())

    return (trainer := side.trainer()).validate(Local(), [numbers(4), DataLoader(Stream()), numbers(6)])


@program(STOCK)
def loader_that_is_empty_on_purpose(side):
    class RankZeroOnly(Toy):
        def val_dataloader(self):
            return numbers(0 if self.global_rank else 4)

        def validation_step(self, batch, _):
            self.kept.append(batch)

        def on_validation_epoch_end(self):
            self.log("mean", torch.cat(self.kept).mean())

    (module := RankZeroOnly()).allow_zero_length_dataloader_with_multiple_devices = True
    return side.trainer(use_distributed_sampler=False).validate(module)


@program(ONE, ranks=3)
def metric_objects_with_fewer_samples_than_ranks(side):
    class Tally(pl.Callback):
        def __init__(self):
            self.values = torchmetrics.CatMetric()

        def on_validation_batch_end(self, trainer, module, outputs, batch, *_):
            self.values.update(batch)

        def on_validation_epoch_end(self, trainer, module):
            module.log("count", float(len(self.values.compute())))

    class WithMetric(Scores):
        def validation_step(self, batch, index):
            super().validation_step(batch, index)
            self.mean.update(batch)
            self.log("metric", self.mean)

    (module := WithMetric()).mean = torchmetrics.MeanMetric()
    return side.trainer(callbacks=[Tally()]).validate(module, numbers(2))
