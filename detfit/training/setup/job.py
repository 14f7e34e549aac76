"""What every rank is handed. `fit` takes it apart, so that each part gets only what it needs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from detfit.config.schema import Config
from detfit.datasets.dataset import Dataset
from detfit.loading.step_plan import Timeline
from detfit.models.build import ModelSpec
from detfit.runs.identity import Identity
from detfit.runs.lease import Lease
from detfit.runs.state import RunState


@dataclass(frozen=True)
class Job:
    run: Identity
    lease: Lease  # on the mirror, if there is one
    config: Config
    typed_keys: list[str]
    dataset: Dataset
    trained_on: list[str]
    spec: ModelSpec
    timeline: Timeline
    weights: dict[str, Tensor]
    state: RunState
    first_step: int = 0
    checkpoint: Path | None = None

    @property
    def fingerprint(self) -> dict[str, Any]:
        return self.dataset.fingerprint()

    @property
    def run_dir(self) -> Path:
        assert self.config.run_dir is not None
        return Path(self.config.run_dir)
