"""The trials that checks are made of: short runs of the real trainer on generated data, and probes of the devices."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from detfit.config.compose import Request, as_override, compose
from detfit.datasets.demo import write_shapes
from detfit.distributed.topology import Topology
from detfit.doctor.supervisor import Outcome, Supervisor, Trial
from detfit.errors import DetfitError

TINY = (
    "+experiment=doctor/tiny",
    "backbone.name=test_resnet",
    "backbone.pretrained=false",
    "backbone.freeze=0",
    "model.fpn_channels=16",
    "model.box_layers=[32]",
    "model.proposals=200",
    "model.test_proposals=200",
    "model.rois_per_image=16",
    "model.mask_channels=8",
    "model.mask_convs=1",
    "model.score_threshold=0.25",  # few detections, which makes validation and the report cheap
    "image_size=64",
    "val.every_epochs=1",
    "logger=none",
    "guards.restarts=0",  # which would hide a failure
    "trainer.precision=32-true",
)
"""A Mask R-CNN that takes a step in a few hundredths of a second, and downloads nothing."""

_SECONDS_OF_WORK = 240


class TrialError(DetfitError):
    """The message is the trial's own error."""


class NotApplicableError(Exception):
    """The message says why a check is skipped."""


@dataclass
class Trials:
    """A trial runs once, however many checks ask for it. It leaves NAME.log in `folder`, and a run its folder NAME."""

    supervisor: Supervisor
    trainer: Callable[[Request, Topology], object]
    given: Topology  # what `train` would use
    folder: Path
    hang_seconds: float

    def __post_init__(self) -> None:
        gpu = self.given.gpus[:1]
        # A single device gets two ranks, so that there is something to compare.
        self.all = self.given if self.given.ranks > 1 else Topology(2, 2, 1, gpu * 2)
        self.one = Topology(1, 1, 1, gpu)
        self.most_seconds = self.hang_seconds + _SECONDS_OF_WORK  # a trial that takes longer is killed
        self.seconds: dict[str, float] = {}
        self._outcomes: dict[str, list[Outcome]] = {}

    def run(self, name: str, topology: Topology, work: Callable[[Topology], Any], **env: str) -> list[Any]:
        """What `work` returned in each of the trial's processes."""
        if name not in self._outcomes:
            if topology.ranks > 1 and not all(outcome.succeeded for outcome in self._outcomes.get("all_reduce", [])):
                raise NotApplicableError("it needs all_reduce to work")  # and would only wait for the same failure
            start, trial = time.monotonic(), Trial(work, env, self.most_seconds)
            self._outcomes[name] = self.supervisor.run(trial, topology)
            self.seconds[name] = time.monotonic() - start
            log = "\n".join(outcome.output for outcome in self._outcomes[name])
            (self.folder / f"{name}.log").write_text(log, "utf-8")
        if failed := [outcome.output for outcome in self._outcomes[name] if not outcome.succeeded]:
            errors = [re.split(r"^error: ", output, maxsplit=1, flags=re.M)[-1].strip() for output in failed]
            error = max(errors, key=len)  # one rank explains, and the others only say that they end
            raise TrialError(f"{error}\nThe whole output is in {self.folder / name}.log")
        return [outcome.value for outcome in self._outcomes[name]]

    def train(self, name: str, topology: Topology, *overrides: str, **env: str) -> Path:
        """`detfit train`. Returns the run folder."""
        settings = [f"guards.hang_seconds={self.hang_seconds}", *overrides, *as_override("run_dir", self.folder / name)]
        self.run(name, topology, partial(self.trainer, compose(settings)), **env)
        return self.folder / name

    def data(self, train: int, val: int, repeats: int = 1) -> str:
        """The override for a dataset of so many images, of which an epoch draws each `repeats` times."""
        if not (root := self.folder / f"shapes-{train}-{val}").exists():
            write_shapes(root, train, val)
        return as_override("data.sources", [{"root": root, "weight": repeats}])[0]
