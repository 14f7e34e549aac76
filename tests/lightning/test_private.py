"""These fail when Lightning changes the private parts that detfit's own trainer relies on.

Those that `SafeDDP` relies on are patched by name, so the other tests here fail when one goes or behaves differently.
"""

import inspect
import signal
from unittest.mock import MagicMock, Mock

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from detfit.distributed.private import instead_of_signal_handlers
from detfit.distributed.rank import RankContext
from detfit.distributed.topology import Topology
from detfit.lightning import SafeDDP
from detfit.training.private import run_validation_loop, seek, validation_on_request_only
from detfit.training.strategy import ConnectedDDP


class Counter(LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, *_):
        self.seen.append((self.current_epoch, self.global_step, signal.getsignal(signal.SIGTERM)))
        self.optimizers().step()


def test_seek_moves_the_counters_and_the_signal_handler_stays():
    module, handler = Counter(), signal.getsignal(signal.SIGTERM)
    trainer = Trainer(accelerator="cpu", max_epochs=5, barebones=True)
    seek(trainer, step=70, epoch=3)
    with instead_of_signal_handlers(trainer):
        trainer.fit(module, [0, 1])
    assert module.seen == [(3, 70, handler), (3, 71, handler), (4, 72, handler), (4, 73, handler)]


def test_validation_runs_when_it_is_asked_for_and_only_then():
    class Validating(Counter):
        def validation_step(self, *_):
            self.seen.append(
                (self.global_step, self.trainer.validating, self.training, torch.is_inference_mode_enabled())
            )

        def on_train_batch_end(self, *_):
            self.seen.pop()
            if self.global_step == 3:
                run_validation_loop(self.trainer)
            assert self.trainer.training and self.training

    module, trainer = Validating(), Trainer(accelerator="cpu", max_epochs=2, barebones=True, inference_mode=False)
    with validation_on_request_only(trainer):
        trainer.fit(module, [0, 1], torch.utils.data.DataLoader([0]))
    assert module.seen == [(3, True, False, True)]


def test_the_broadcast_before_each_step_is_still_the_one_that_is_switched_off():
    source = inspect.getsource(type(Trainer(accelerator="cpu", barebones=True).fit_loop.epoch_loop).advance)
    assert source.count("broadcast") == source.count("self._broadcast_sigterm_tensor()") == 1


@pytest.mark.parametrize(
    ("make", "side_streams"),
    [
        (lambda: DDPStrategy(gradient_as_bucket_view=True), 1),  # once this is 0, `on_current_stream` can go
        (lambda: SafeDDP(gradient_as_bucket_view=True), 0),
        (lambda: ConnectedDDP(RankContext(Topology(1, 1, 1, (3,)), 0, 0, 0), Mock()), 0),
    ],
)
def test_ddp_is_built_on_the_current_stream_with_its_options_and_hooks(monkeypatch, make, side_streams):
    strategy, module = make(), Counter()
    monkeypatch.setattr(type(strategy), "root_device", torch.device("cuda", 3))
    monkeypatch.setattr(DistributedDataParallel, "__init__", build := Mock(return_value=None))
    monkeypatch.setattr("torch.cuda.Stream", Mock())
    monkeypatch.setattr("torch.cuda.stream", stream := MagicMock())
    monkeypatch.setattr("lightning.pytorch.strategies.ddp._register_ddp_comm_hook", register := Mock())
    strategy.connect(module)
    strategy.configure_ddp()
    assert (stream.call_count, register.call_count) == (side_streams, 1)
    assert build.call_args.kwargs["device_ids"] == [3] and build.call_args.kwargs["gradient_as_bucket_view"]
