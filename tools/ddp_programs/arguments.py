"""The strategy's arguments, and habits around a fit."""

import pickle
import signal
import time
from datetime import timedelta
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from ddp_programs.parts import ONE, STOCK, Side, Toy, numbers, pl, program


class Uneven(Toy):
    def train_dataloader(self):
        return numbers(6 + 4 * self.global_rank)


class Signalled(Toy):
    def __init__(self, number):
        super().__init__()
        self.number = number

    def setup(self, stage):
        signal.signal(self.number, lambda *_: self.kept.append(self.global_step))

    def on_train_batch_end(self, *_):
        if self.global_step == 2:
            signal.raise_signal(self.number)


@program(STOCK)
def slow_hooks_that_keep_nobody_waiting(side):
    class Slow(Toy):
        def on_train_start(self):
            time.sleep(4.5 * (side.ranks > 1))

        def on_train_end(self):
            time.sleep(4.5 * (side.ranks > 1 and self.global_rank == 0))

    side.trainer({"timeout": timedelta(seconds=3)}).fit(module := Slow(), numbers(4))
    return module.weight


@program(STOCK)
def own_handler_for_sigusr1(side):
    side.trainer().fit(module := Signalled(signal.SIGUSR1), numbers(12))
    return module.kept, module.global_step, len(list(Path().iterdir()))


@program(ONE)
def own_handler_for_sigterm(side):
    try:
        (trainer := side.trainer()).fit(module := Signalled(signal.SIGTERM), numbers(16, 4 // side.ranks))
    except pl.utilities.exceptions.SIGTERMException as stop:
        return module.kept, module.global_step, trainer.received_sigterm, stop.code


@program(STOCK)
def home_and_url_in_paths(side):
    class Saves(Toy):
        def on_train_end(self):
            self.trainer.save_checkpoint("~/new/a.ckpt")
            self.trainer.save_checkpoint(f"file://{Path.home()}/b.ckpt")

    side.trainer().fit(Saves(), numbers(4))
    return {str(path): dict.fromkeys(torch.load(path), 0) for path in Path().rglob("*.ckpt")}


@program(STOCK, forks=True)
def saving_and_validating_after_a_fork(side):
    class Scores(Toy):
        def validation_step(self, batch, _):
            self.log("error", (self.weight - batch).mean(), sync_dist=True)

    (trainer := side.trainer({"start_method": "fork"})).fit(module := Scores(), numbers(8))
    trainer.save_checkpoint("after.ckpt")
    return torch.load("after.ckpt")["state_dict"], trainer.validate(module, numbers(4))


@program(STOCK)
def second_fit_and_pickling(side):
    (trainer := side.trainer()).fit(module := Toy(), numbers(8))
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, numbers(8))
    return pickle.loads(pickle.dumps(trainer.strategy)).lightning_module.weight


@program(STOCK)
def uneven_shards_with_max_steps(side):
    side.trainer(use_distributed_sampler=False, max_epochs=-1, max_steps=11).fit(module := Uneven())
    return module.weight, module.current_epoch


@program(STOCK)
def uneven_shards_and_an_early_stop(side):
    class Stops(Uneven):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.global_step == 2

    side.trainer(use_distributed_sampler=False).fit(module := Stops())
    return module.weight


def resumed(side, first, step, **options):
    saving = pl.callbacks.ModelCheckpoint(".", "early", every_n_train_steps=step)
    first.trainer(max_steps=step, max_epochs=9, callbacks=[saving], enable_checkpointing=True).fit(Toy(), numbers(24))
    side.trainer(max_epochs=3, **options).fit(module := Toy(), numbers(24), ckpt_path="early.ckpt")
    return module.weight, module.global_step


@program(STOCK)
def stock_checkpoint_from_the_first_epoch(side):
    return resumed(side, side if side.name == ONE else Side(STOCK, side.ranks), 4)


@program(STOCK)
def checkpoint_from_longer_epochs(side):
    return resumed(side, side, 8, limit_train_batches=4)


@program(STOCK)
def subclass_with_its_own_wrapper(side):
    class Marked(DistributedDataParallel):
        pass

    class Own(side.strategy):
        def _setup_model(self, model):
            return Marked(model)

    class Looks(Toy):
        def on_train_end(self):
            self.kept.append(isinstance(self.trainer.model, Marked))

    side.trainer(strategy=Own()).fit(module := Looks(), numbers(4))
    return module.kept, module.weight


@program(STOCK)
def learning_rate_finder(side):
    (module := Toy()).lr = 0.1
    finder = pl.callbacks.LearningRateFinder(num_training_steps=5, update_attr=False)
    side.trainer(callbacks=[finder]).fit(module, numbers(24))
    return module.weight, module.global_step
