"""Reading a logged value back."""

import torch
import torchmetrics

from ddp_programs.parts import ONE, STOCK, Toy, numbers, pl, program


@program(STOCK)
def in_the_same_training_step(side):
    class Scales(Toy):
        def training_step(self, batch, index):
            self.log("loss", loss := super().training_step(batch, index), sync_dist=True)
            return loss / self.trainer.callback_metrics["loss"]

    side.trainer().fit(module := Scales(), numbers(8))
    return module.weight


@program(STOCK)
def on_one_rank_alone(side):
    class Prints(Toy):
        def training_step(self, batch, index):
            self.log("mean", batch.mean(), sync_dist=True, on_epoch=True)
            if self.global_rank == 0:
                self.kept.append(self.trainer.logged_metrics["mean_step"])
            return super().training_step(batch, index)

    side.trainer().fit(module := Prints(), numbers(8))
    return module.kept


@program(STOCK)
def in_the_next_callback(side):
    class Logs(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            module.log("step", batch.mean(), sync_dist=True)

        def on_train_epoch_start(self, trainer, module):
            module.log("start", float(trainer.global_rank), sync_dist=True)

        def on_train_epoch_end(self, trainer, module):
            module.log("end", float(trainer.global_rank), sync_dist=True, reduce_fx="max")

    class Reads(pl.Callback):
        def read(self, trainer, module, *_):
            module.kept.append(dict(trainer.callback_metrics))

        on_train_batch_end = on_train_epoch_start = on_train_epoch_end = read

    side.trainer(callbacks=[Logs(), Reads()]).fit(module := Toy(), numbers(8))
    return module.kept


@program(STOCK)
def scheduler_at_the_end_of_validation(side):
    class Plateau(Toy):
        def validation_step(self, batch, _):
            self.kept.append(batch)

        def on_validation_epoch_end(self):
            self.log("loss", (self.weight - torch.cat(self.kept)).square().mean(), sync_dist=True)
            self.plateau.step(self.trainer.callback_metrics["loss"])

        def configure_optimizers(self):
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(own := super().configure_optimizers(), patience=0)
            return own

    side.trainer(max_epochs=4).fit(module := Plateau(), numbers(8, 8), numbers(5))
    return module.all_gather(module.weight.detach())


@program(STOCK)
def validation_steps_in_a_logger(side):
    class Stepwise(Toy):
        def validation_step(self, batch, _):
            self.log("mean", batch.mean(), sync_dist=True, on_step=True, on_epoch=False)

        def on_validation_batch_end(self, *_):
            self.kept.append(self.trainer.logged_metrics["mean"])

    side.trainer().validate(module := Stepwise(), numbers(8))
    return module.kept


@program(ONE)
def validation_steps_of_uneven_shards(side):
    class Stepwise(Toy):
        def validation_step(self, batch, _):
            self.log("mean", batch.mean(), sync_dist=True, on_step=True, on_epoch=True)

    return side.trainer().validate(Stepwise(), numbers(9))


@program(STOCK)
def progress_bar_and_a_metric_that_is_reset(side):
    class Resets(Toy):
        def training_step(self, batch, index):
            self.mean(batch)
            self.log("metric", self.mean, on_step=True, on_epoch=True, prog_bar=True)
            self.log("value", batch.mean(), on_epoch=True, prog_bar=True, sync_dist=True)
            return super().training_step(batch, index)

        def on_train_epoch_end(self):
            self.kept.append(dict(self.trainer.callback_metrics))
            self.mean.reset()

    (module := Resets()).mean = torchmetrics.MeanMetric()
    side.trainer(enable_progress_bar=True).fit(module, numbers(8))
    return module.kept


@program(STOCK)
def progress_bar_and_a_metric_that_the_module_computes(side):
    """Rank 0's progress bar computes the metric before the module does, and the other rank's does not."""

    class Computes(Toy):
        def training_step(self, batch, index):
            self.mean.update(batch)
            self.log("metric", self.mean, on_step=False, on_epoch=True, prog_bar=True)
            return super().training_step(batch, index)

        def on_train_epoch_end(self):
            self.kept.append(self.mean.compute())

    (module := Computes()).mean = torchmetrics.MeanMetric()
    side.trainer(enable_progress_bar=True).fit(module, numbers(8))
    return module.kept


@program(STOCK)
def compiled_step(side):
    class Compiled(Toy):
        @torch.compile(backend="eager")
        def training_step(self, batch, _):
            self.log("loss", loss := (self.weight - batch).square().mean(), sync_dist=True)
            return loss

    (trainer := side.trainer()).fit(Compiled(), numbers(8))
    return trainer.callback_metrics


@program(STOCK)
def names_without_sync_stay_on_their_rank(side):
    class ByRank(Toy):
        def validation_step(self, batch, _):
            self.log(f"rank{self.global_rank}", batch.mean())
            if self.global_rank == 0:
                self.log("alone", batch.mean(), sync_dist=True, rank_zero_only=True)

    return side.trainer().validate(ByRank(), numbers(8))


@program(STOCK)
def infinity_and_double_precision(side):
    class Extreme(Toy):
        def validation_step(self, batch, _):
            self.log("infinite", float("inf") if self.global_rank else 1.0, sync_dist=True)
            self.log("large", batch.double().mean() + 2**30, sync_dist=True)

    torch.set_default_dtype(torch.float64)
    return side.trainer().validate(Extreme(), numbers(8))


@program(ONE, hangs_under=STOCK)
def name_that_only_some_batches_log(side):
    class Sometimes(Toy):
        def training_step(self, batch, index):
            if batch.item() == 3:
                self.log("rare", batch.item(), sync_dist=True, on_epoch=True)
            return super().training_step(batch, index)

    (trainer := side.trainer()).fit(Sometimes(), numbers(4, 1))
    return trainer.callback_metrics


@program(ONE, hangs_under=STOCK)
def metric_that_only_some_batches_log(side):
    class Sometimes(Toy):
        def validation_step(self, batch, _):
            if batch.item() % 2:
                self.mean.update(batch)
                self.log("odd", self.mean)

    (module := Sometimes()).mean = torchmetrics.MeanMetric()
    (trainer := side.trainer()).fit(module, numbers(4), numbers(4, 1))
    return trainer.callback_metrics
