"""Optuna chooses a sweep's trials. Hydra's plugin for it needs Optuna 2, and would start the runs in Hydra's way."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from detfit.config.sweeps import Dimension, OptunaSettings
from detfit.config.targets import instantiate, trying
from detfit.errors import UserError
from detfit.storage import make_folder, write_json, writing_to

RECORD = "sweep.json"


class Search:
    """A trial's values depend only on the sampler's seed, the trial's number and the scores before it.

    They are recorded before it starts, so that a sweep that is taken up again gives each folder the same ones.
    """

    def __init__(self, settings: OptunaSettings, dimensions: Sequence[Dimension], maximise: bool) -> None:
        self._settings = settings
        self._direction: Literal["maximize", "minimize"] = "maximize" if maximise else "minimize"
        if settings.direction not in (None, self._direction):
            raise UserError(
                f"hydra.sweeper.direction={settings.direction}, but the runs {self._direction} their monitored score. "
                "Remove it, or set val.monitor and val.mode."
            )
        if not dimensions:
            raise UserError("There is nothing to search. Add a space, such as 'optim.lr=tag(log,interval(1e-4,1e-2))'.")
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._space = {dimension.key: _distribution(dimension) for dimension in dimensions}
        self._trials: list[dict[str, Any]] = []
        with trying("hydra.sweeper.sampler", "Give one of Optuna's samplers, and only arguments that it takes."):
            self._suggest()

    def open(self, folder: Path, resume: bool) -> None:
        self._path = folder / RECORD
        if not self._path.exists():
            return
        if not resume:
            raise UserError(f"{folder} holds a sweep. Go on with it by resume=auto, or choose another run_dir.")
        try:
            self._trials = json.loads(self._path.read_bytes())["trials"]
            for trial in self._trials:
                optuna.trial.create_trial(params=trial["values"], distributions=self._space, value=0)
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"The trials in {self._path} do not lie in this search space. Repeat the sweep's command, or choose "
                "another run_dir."
            ) from None

    def values(self, number: int) -> dict[str, Any]:
        """By key."""
        if number == len(self._trials):
            self._trials.append({"values": self._suggest(), "score": None})
            self._save()
        return self._trials[number]["values"]

    def record(self, number: int, score: float) -> None:
        self._trials[number]["score"] = score
        self._save()

    def _suggest(self) -> dict[str, Any]:
        seed = self._settings.sampler.seed
        own_seed = None if seed is None else hash((seed, len(self._trials))) % 2**32
        sampler = instantiate(self._settings.sampler, seed=own_seed)
        study = optuna.create_study(sampler=sampler, direction=self._direction)
        study.add_trials(
            optuna.trial.create_trial(params=trial["values"], distributions=self._space, value=trial["score"])
            for trial in self._trials
            if trial["score"] is not None
        )
        return study.ask(self._space).params

    def _save(self) -> None:
        make_folder(self._path.parent, "run_dir")
        with writing_to(self._path):
            write_json(self._path, {"direction": self._direction, "trials": self._trials})


def _distribution(dimension: Dimension) -> BaseDistribution:
    if dimension.bounds is None:
        return CategoricalDistribution(dimension.values)
    (low, high), step = dimension.bounds, dimension.step
    try:
        if isinstance(low, int) and isinstance(high, int):
            return IntDistribution(low, high, dimension.log, int(step or 1))
        return FloatDistribution(low, high, dimension.log, step)
    except ValueError as error:
        raise UserError(f"{dimension.key} cannot be searched: {error} Correct its interval.") from None
