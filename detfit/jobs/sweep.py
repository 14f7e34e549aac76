"""`detfit train --multirun`: one run after another, each on all the ranks with a folder and a mirror of its own."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from detfit.config.checking import check
from detfit.config.compose import Request, as_override
from detfit.config.overrides import key_of
from detfit.config.schema import Config
from detfit.config.sweeps import Dimension, OptunaSettings, dimension_of
from detfit.distributed.topology import find_topology
from detfit.errors import DetfitError, OutageError, StoppedError, UserError
from detfit.jobs import train
from detfit.messages import command_line, listing, logger
from detfit.runs.folder import CONFIG, new_folder, run_in
from detfit.runs.identity import Contents, require_empty_or_own
from detfit.runs.mirror import Mirror
from detfit.runs.settings import read_config
from detfit.runs.state import TrainResult
from detfit.tables import table
from detfit.training.monitor import is_maximised

RequestFor = Callable[[Sequence[str]], Request]
Values = dict[str, Any]
"""Of one trial, by swept key."""


class _Space(NamedTuple):
    overrides: Sequence[str]
    dimensions: list[Dimension]

    @classmethod
    def of(cls, overrides: Sequence[str]) -> "_Space":
        return cls(overrides, [dimension for override in overrides if (dimension := dimension_of(override))])

    @property
    def first(self) -> Values:
        return {dimension.key: dimension.values[0] for dimension in self.dimensions}

    def command(self, values: Values) -> list[str]:
        keys = (override.partition("=")[0] for override in self.overrides)
        return [f"{key}={values[key]}" if key in values else own for key, own in zip(keys, self.overrides, strict=True)]


class _Trial(NamedTuple):
    varied: str
    outcome: TrainResult | DetfitError
    monitor: str = ""


def run(overrides: Sequence[str], request_for: RequestFor) -> None:
    """The configs are checked before the first trial starts. A trial that fails does not end the sweep."""
    space = _Space.of(overrides)
    sweeper = request_for(space.command(space.first)).sweeper
    if sweeper:
        typed = set(map(key_of, overrides))
        space = _Space.of([*(param for param in sweeper.params if key_of(param) not in typed), *overrides])
    if sweeper and sweeper.optuna:
        folder, trials = _search(space, sweeper.optuna, request_for)
    else:
        folder, trials = _grid(space, request_for)
    rows = [(trial.varied, _outcome(trial), folder / str(number)) for number, trial in enumerate(trials)]
    print(table([("trial", "best", "folder"), *rows]), flush=True)
    if failures := [trial.outcome for trial in trials if isinstance(trial.outcome, DetfitError)]:
        raise type(failures[0])(f"{len(failures)} of {len(trials)} trials failed. The reasons are above.")


def _grid(space: _Space, request_for: RequestFor) -> tuple[Path, list[_Trial]]:
    if intervals := [dimension.key for dimension in space.dimensions if dimension.is_interval]:
        raise UserError(f"{intervals[0]} has an interval. Add hydra/sweeper=optuna to search it, or list the values.")
    keys = [dimension.key for dimension in space.dimensions]
    grid = [dict(zip(keys, own, strict=True)) for own in product(*(each.values for each in space.dimensions))]
    folder = _folder_for([request_for(space.command(values)).config for values in grid])
    return folder, [_train(space, values, request_for, folder, number, len(grid)) for number, values in enumerate(grid)]


def _search(space: _Space, settings: OptunaSettings, request_for: RequestFor) -> tuple[Path, list[_Trial]]:
    if not find_spec("optuna"):
        raise UserError('hydra/sweeper=optuna needs an extra. In detfit\'s checkout: pip install ".[optuna]"')
    from detfit.jobs.search import Search

    probes = [{**space.first, each.key: value} for each in space.dimensions for value in each.bounds or each.values]
    configs = [request_for(space.command(values)).config for values in probes or [space.first]]
    if len(monitors := {config.monitor for config in configs}) > 1:
        raise UserError(f"The trials would monitor {listing(sorted(monitors))}. Set val.monitor to one score.")
    if any(config.trainer.limit_val_batches == 0 and config.monitor.startswith("val/") for config in configs):
        raise UserError("Optuna needs each trial's score. Remove trainer.limit_val_batches=0.")
    maximise = is_maximised(configs[0])
    search, folder, trials = Search(settings, space.dimensions, maximise), _folder_for(configs), []
    search.open(folder, resume=configs[0].resume == "auto")
    scores: dict[int, float] = {}
    for number in range(settings.n_trials):
        trials.append(_train(space, search.values(number), request_for, folder, number, settings.n_trials))
        result = trials[-1].outcome
        if isinstance(result, TrainResult) and result.finished and result.best_score is not None:
            scores[number] = result.best_score
            search.record(number, result.best_score)
    if scores:
        best = (max if maximise else min)(scores, key=scores.__getitem__)
        logger.info(
            f"The best trial has {trials[best].varied}. It was picked on the validation images, which flatters its "
            f"score. Compare the trials with:\n  {command_line('compare', f'runs={folder}')}"
        )
    return folder, trials


def _train(space: _Space, values: Values, request_for: RequestFor, folder: Path, number: int, count: int) -> _Trial:
    varied, command = " ".join(f"{key}={value}" for key, value in values.items()), space.command(values)
    logger.info(f"Trial {number + 1} of {count}: {varied}")
    try:
        result = train.run(request_for(command + _own_places(request_for(command).config, folder, number)))
    except StoppedError:
        raise
    except DetfitError as error:
        logger.warning(f"That trial failed: {error}")
        return _Trial(varied, error)
    return _Trial(varied, result, check(read_config(result.run_dir / CONFIG)).monitor)  # the plan may have chosen it


def _outcome(trial: _Trial) -> str:
    if isinstance(trial.outcome, DetfitError):
        return "failed"
    return "-" if trial.outcome.best_score is None else f"{trial.monitor} {trial.outcome.best_score:.4f}"


def _folder_for(configs: Sequence[Config]) -> Path:
    if any(find_topology(config.trainer).launcher for config in configs):
        raise UserError("--multirun starts its own ranks. Run it without torchrun or srun, with trainer.devices=N.")
    if any(config.resume not in (None, "auto") or (config.resume and not config.run_dir) for config in configs):
        raise UserError("A sweep is resumed by repeating its command with resume=auto run_dir=SWEEP_DIR.")
    folder = Path(configs[0].run_dir or new_folder("sweep"))
    _require_no_run(folder, {config.save.mirror for config in configs if config.save.mirror})
    return folder


def _require_no_run(folder: Path, mirrors: Iterable[str]) -> None:
    """The trials go into numbered places under these, which are not to lie inside another run."""
    require_empty_or_own(folder, Contents(run_in(folder)), None, "Choose another run_dir.")
    for url in mirrors:
        with suppress(OutageError):  # each trial decides whether it can do without
            found = Mirror(url).contents()
            others = [name for name in found.files if not name.isdigit()]
            require_empty_or_own(f"The mirror {url}", found._replace(files=others), None, "Choose another save.mirror.")


def _own_places(config: Config, folder: Path, number: int) -> list[str]:
    """An environment variable in either stays an interpolation."""
    interpolations = config.interpolations
    overrides = as_override("run_dir", f"{interpolations.get('run_dir', folder)}/{number}")
    if config.save.mirror:
        mirror = interpolations.get("save.mirror", config.save.mirror)
        overrides += as_override("save.mirror", f"{mirror.rstrip('/')}/{number}")
    return overrides
