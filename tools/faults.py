"""Lightning callbacks that plant a fault in a run, or watch it. `harness.fault` adds one to a command."""

import hashlib
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers.logger import DummyLogger

import detfit
from detfit.loading import samples
from detfit.report import page
from detfit.tasks.instances import evaluation


def _rank() -> int:
    return int(os.environ["RANK"])


def _before_each_call(module: ModuleType, name: str, action: Callable[..., object]) -> None:
    """The action gets the call's positional arguments. Loader workers are forked later, and inherit this."""
    function = getattr(module, name)

    def preceded(*arguments: Any, **options: Any) -> Any:
        action(*arguments)
        return function(*arguments, **options)

    setattr(module, name, preceded)


class Witness(Callback):
    """Writes down what each rank trains on, to FOLDER/rank-N.jsonl, and which images it opens."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        _before_each_call(samples, "decode", lambda path, *_: self._write("opened", path.name))

    def on_train_batch_start(self, trainer: Trainer, module: Any, item: Any, _: int) -> None:
        for batch in item.batches:
            for position, image, target, seed in zip(
                batch.positions, batch.images, batch.targets, batch.seeds, strict=True
            ):
                content = b"".join(t.numpy().tobytes() for t in (image, target.boxes, target.labels, target.masks))
                seen = {"step": trainer.global_step, "position": position, "seed": seed, "shape": list(image.shape)}
                self._write(f"rank-{_rank()}", seen | {"digest": hashlib.sha256(content).hexdigest()})

    def _write(self, name: str, value: object) -> None:
        with (self.folder / f"{name}.jsonl").open("a") as file:
            file.write(json.dumps(value) + "\n")


class Trouble(Callback):
    """Does `what` on one rank, the `nth` time that it gets to `where`.

    The places are set-up, loader, step, backward, validation, scoring, saving and report.
    """

    def __init__(self, what: str, where: str, rank: int = 1, nth: int = 1) -> None:
        self.what, self.where, self.rank, self.nth = what, where, rank, nth
        self._visit("set-up")
        _before_each_call(samples, "decode", lambda *_: self._visit("loader"))
        _before_each_call(page, "line_chart", lambda *_: self._visit("report"))
        _before_each_call(evaluation, "find_errors", lambda *_: self._visit("scoring"))

    def on_before_backward(self, *_: Any) -> None:
        self._visit("backward")

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        module.model.fpn.register_forward_hook(lambda layer, *_: self._visit("step") if layer.training else None)

    def on_validation_batch_start(self, *_: Any) -> None:
        self._visit("validation")

    def on_save_checkpoint(self, *_: Any) -> None:
        self._visit("saving")

    def _visit(self, place: str) -> None:
        if place == self.where and self.rank in (_rank(), -1):
            self.nth -= 1
            if self.nth == 0:
                getattr(self, f"_{self.what}")()

    def _hang(self) -> None:
        time.sleep(600)

    def _pause(self) -> None:
        time.sleep(1)

    def _spin(self) -> None:
        while True:
            pass

    def _hang_gpu(self) -> None:
        torch.cuda._sleep(10**12)  # clock cycles
        torch.cuda.synchronize()

    def _freeze(self) -> None:
        os.kill(os.getpid(), signal.SIGSTOP)

    def _terminate(self) -> None:
        os.kill(os.getpid(), signal.SIGTERM)

    def _die(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def _lose_worker(self) -> None:
        multiprocessing.active_children()[0].kill()
        time.sleep(1)  # so that the news arrives here

    def _raise(self) -> None:
        raise ZeroDivisionError("a planted error")

    def _lose_nccl(self) -> None:
        raise torch.distributed.DistBackendError("NCCL error: remote process exited or there was a network error")

    def _exhaust_memory(self) -> None:
        torch.empty(2**55)

    def _hang_up(self) -> None:
        os.killpg(0, signal.SIGHUP)

    def _abort(self) -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()

    def _lose_data(self) -> None:
        Path("data").rename("away")

    def _lose_data_briefly(self) -> None:
        self._lose_data()
        threading.Timer(1.5, Path("away").rename, ["data"]).start()

    def _delete_run(self) -> None:
        shutil.rmtree("run")

    def _fill_disk_briefly(self) -> None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, resource.RLIM_INFINITY))
        threading.Timer(1.5, resource.setrlimit, [resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2]).start()

    def _fill_disk(self) -> None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


class Mishaps(Trouble):
    """Does `what` in each of the `steps`, once for the whole job: FOLDER remembers it across restarts."""

    def __init__(self, what: str, where: str, steps: list[int], folder: str, rank: int = 1) -> None:
        self.steps, self.folder, self.step = steps, Path(folder), 0
        super().__init__(what, where, rank)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self.step = trainer.global_step + 1

    def _visit(self, place: str) -> None:
        is_due = place == self.where and self.rank == _rank() and self.step in self.steps
        if is_due and not (done := self.folder / f"{self.what}-{self.step}").exists():
            done.touch()
            getattr(self, f"_{self.what}")()


class ShortOfMemory(Callback):
    """A pass of several images fails at random: forward, or in the middle of the backward pass.

    A rank's passes are soon too small to fail, so each rank starts with another kind.
    """

    def __init__(self, probability: float) -> None:
        self.probability, self.dice, self.failures = probability, random.Random(_rank()), _rank()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        module.model.backbone.register_forward_hook(self._after_backbone)

    def _after_backbone(self, backbone: Any, inputs: Any, maps: Any) -> None:
        if len(maps[0]) == 1:
            return
        if not backbone.training:
            self._fail("validation")
        if self.dice.random() < self.probability:
            self.failures += 1
            if self.failures % 2:
                maps[-1].register_hook(partial(self._fail, "backward"))
            else:
                self._fail("forward")

    def _fail(self, where: str, *_: Any) -> None:
        print(f"planted in {where}", flush=True)
        raise torch.OutOfMemoryError("planted")


class MemoryCap(Callback):
    """Each image of a pass takes `megabytes`, and the process has room for `images` of them."""

    def __init__(self, megabytes: int, images: float) -> None:
        self.bytes, self.images = megabytes * 2**20, images

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        limit = psutil.Process().memory_info().vms + int(self.bytes * self.images)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        module.model.backbone.register_forward_pre_hook(self._allocate)

    def _allocate(self, backbone: Any, inputs: Any) -> None:
        torch.empty(len(inputs[0]) * self.bytes, dtype=torch.uint8)


class SlowScoring(Callback):
    """Makes rank 0 compute for `seconds` while the others wait for the score."""

    def __init__(self, seconds: float) -> None:
        score = evaluation.score

        def slow_score(*arguments: Any) -> Any:
            deadline = time.monotonic() + seconds / 2  # for each of boxes and masks
            while time.monotonic() < deadline:
                hashlib.sha256(bytes(2**20))
            return score(*arguments)

        evaluation.score = slow_score


class DeafToPeers(Callback):
    """As on NCCL, a rank whose peer is gone stays in its backward pass. On gloo it gets an error."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        backward = trainer.strategy.backward

        def waiting(*arguments: Any, **options: Any) -> Any:
            try:
                return backward(*arguments, **options)
            except RuntimeError:
                time.sleep(600)

        trainer.strategy.backward = waiting


class LateToFail(Callback):
    """Holds an exception up on the `ranks`, as a busy machine would."""

    def __init__(self, ranks: list[int]) -> None:
        self.ranks = ranks

    def on_exception(self, *_: Any) -> None:
        time.sleep(2 * (_rank() in self.ranks))


class ShowSetting(Callback):
    """Prints how each rank is connected, and the mode that it validates in."""

    def on_validation_batch_start(self, trainer: Trainer, module: Any, item: Any, number: int) -> None:
        if number == 0:
            mode = "inference mode" if torch.is_inference_mode_enabled() else "no_grad"
            how = f"{multiprocessing.current_process()._start_method}, {torch.distributed.get_backend()}"
            print(f"rank {_rank()} of {trainer.world_size} on {module.device}: {how}, {mode}\n", end="", flush=True)


class ShowOutputs(Callback):
    def on_validation_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        for found in outputs:
            print(f"{len(found)} detections with scores {found.scores.shape}", flush=True)


class Leak(Callback):
    """Keeps `megabytes` for each step of a rank, or for each image that its loader decodes."""

    def __init__(self, where: str, rank: int, megabytes: float) -> None:
        self.where, self.rank, self.size, self.kept = where, rank, int(megabytes * 2**20), []
        _before_each_call(samples, "decode", lambda *_: self._leak("loader"))

    def on_train_batch_end(self, *_: Any) -> None:
        self._leak("step")

    def _leak(self, place: str) -> None:
        if place == self.where and _rank() == self.rank:
            self.kept.append(b"x" * self.size)


class CountWorkers(Callback):
    def on_train_batch_end(self, *_: Any) -> None:
        print(f"{len(multiprocessing.active_children())} workers alive", flush=True)


class Poison(Callback):
    """Makes the loss of each step's last image NaN, in the given steps."""

    def __init__(self, steps: list[int]) -> None:
        self.steps = steps

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        losses = module.model.losses

        def poisoned(batch: detfit.Batch) -> dict[str, torch.Tensor]:
            terms = losses(batch)
            if trainer.global_step + 1 in self.steps and _rank() == trainer.world_size - 1:
                terms["class"] = terms["class"] * torch.tensor([1.0] * (len(batch) - 1) + [float("nan")])
            return terms

        module.model.losses = poisoned


class Drift(Callback):
    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if _rank() == 1:
            module.model.rpn.head.cls_logits.bias.data += 1e-6


class RankKeys(Callback):
    """Rank 0 logs a then c, rank 1 logs c then b, and any other rank logs nothing."""

    def on_train_batch_end(self, *_: Any) -> None:
        if _rank() == 0:
            detfit.log("a", 1.0)
            self.log("c", torch.tensor(10.0), batch_size=3, sync_dist=True)
        elif _rank() == 1:
            detfit.log("c", 20.0, count=1)
            detfit.log("b", 2.0)

    def on_validation_end(self, *_: Any) -> None:
        if _rank() == 1:
            detfit.log("val/mine", 7.0)

    def on_train_epoch_end(self, *_: Any) -> None:
        detfit.log("late", 5.0)


class BrokenCharts(Callback):
    def __init__(self) -> None:
        page.line_chart = None


class ResetThreads(Callback):
    def on_train_start(self, *_: Any) -> None:
        torch.set_num_threads(2)


class StopAt(Callback):
    def __init__(self, step: int, token: str = "") -> None:
        self.step = step
        print(f"the token has {len(token)} characters", flush=True)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop |= trainer.global_step == self.step


class Tells(Callback):
    """Gets secrets, and gives one away in its error as a careless client library would."""

    def __init__(self, login: str, address: str, signed: str) -> None:
        self.login, self.address = login, address

    def on_train_start(self, *_: Any) -> None:
        print(f"login has {len(self.login)} characters", flush=True)
        if os.getenv("TELLS_FAILS"):
            raise ConnectionError(f"no login for {self.login} at {self.address}")


class MeasureMemory(Callback):
    """Prints the MB of the job's ranks and workers at the last step, as the kernel has them."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.current_epoch + 1 == trainer.max_epochs and trainer.is_last_batch and _rank() == 0:
            job = psutil.Process().parent().children(recursive=True)
            print(f"the job has {sum(p.memory_full_info().pss for p in job) / 2**20:.0f} MB", flush=True)


class FlakyLogger(DummyLogger):
    """Appends each row's step to the file `logged`, and fails or hangs while there is a file `down`."""

    def __init__(self, hangs: bool = False) -> None:
        super().__init__()
        self.hangs = hangs

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        if Path("down").exists():
            time.sleep(600 * self.hangs)
            raise ConnectionError("the server is down")
        if "train/lr" in metrics:
            with Path("logged").open("a") as file:
                file.write(f"{step}\n")
