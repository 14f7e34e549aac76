"""Hydra's own settings. Those of its sweeper take effect, and any other is refused, since detfit launches itself."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, RangeSweep
from hydra.errors import HydraException

from detfit.config.checking import check_as, flatten
from detfit.config.fields import Count, Section, Target, Whole
from detfit.config.overrides import is_hydras, key_of, quote_path
from detfit.errors import UserError

_SET_BY_HYDRA = ("runtime", "overrides", "job.override_dirname", "job.config_name")
_HONOURED = ("searchpath", "mode", "sweeper.params")
_OPTUNA_KEYS = ("n_trials", "direction", "sampler")
# Files that were written for Hydra's Optuna plugin often say this, and it is what happens.
_TRUE_OF_OPTUNA = {
    "sweeper._target_": "hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper",
    "sweeper.n_jobs": 1,
}
_IN_TURN = "Trials run one after another, each on all of trainer.devices."
_REMEDIES = {
    "hydra.run": "Set run_dir.",
    "hydra.sweep": "Set run_dir; the trials go into 0, 1, ... under it.",
    "hydra.launcher": f"{_IN_TURN} On a cluster, put the command in a job script.",
    "hydra.sweeper.n_jobs": _IN_TURN,
    "hydra.sweeper.storage": "The trials are recorded in run_dir, and resume=auto goes on with them.",
    "hydra.sweeper.study_name": "A sweep is known by its run_dir.",
    "hydra.sweeper.search_space": "Write the search space as hydra.sweeper.params.",
    "hydra.sweeper.sampler": "With hydra/sweeper=optuna, choose tpe or random, and add an argument with a plus sign.",
    "hydra.sweeper": "The sweepers are basic, and hydra/sweeper=optuna with n_trials, direction, sampler and params.",
    "hydra.searchpath": "With --config-dir, only that folder is searched.",
}


class Sampler(Target):
    seed: Whole | None = None


class OptunaSettings(Section):
    n_trials: Count
    direction: Literal["maximize", "minimize"] | None
    sampler: Sampler


class Sweeper(NamedTuple):
    params: list[str]  # overrides from a config file
    optuna: OptunaSettings | None


class Dimension(NamedTuple):
    """The values that a sweep gives to one key."""

    key: str  # with any plus sign
    values: list[str]  # of an interval, its ends
    bounds: tuple[float, float] | None = None  # the least and the greatest of a range or an interval
    step: float | None = None  # of a range
    log: bool = False

    @property
    def is_interval(self) -> bool:
        return self.bounds is not None and self.step is None


def read_sweeper(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> Sweeper | None:
    """Both are a `hydra` section. None unless the first asks for a sweep."""
    choices, sweeper = settings["runtime"]["choices"], settings["sweeper"]
    is_optuna, honoured, usual = choices["hydra/sweeper"] == "optuna", [*_HONOURED], flatten(defaults)
    if is_optuna:
        honoured += [f"sweeper.{key}" for key in _OPTUNA_KEYS]
        usual |= _TRUE_OF_OPTUNA
    for group, option in choices.items():
        is_optunas = is_optuna and group.startswith("hydra/sweeper")
        if is_hydras(group) and not is_optunas and option != defaults["runtime"]["choices"].get(group):
            raise UserError(no_effect(group))
    for key, value in flatten(settings).items():
        is_known = any(f"{key}.".startswith(f"{known}.") for known in (*honoured, *_SET_BY_HYDRA))
        if not is_known and value != usual.get(key):
            raise UserError(no_effect(f"hydra.{key}"))
    params = [f"{key}={value}" for key, value in flatten(sweeper.get("params") or {}).items()]
    if is_optuna:
        return Sweeper(params, check_as(OptunaSettings, {key: sweeper.get(key) for key in _OPTUNA_KEYS}))
    return Sweeper(params, None) if params or settings["mode"] == "MULTIRUN" else None


def no_effect(key: str) -> str:
    dotted = f"{key.replace('/', '.')}."
    remedy = next((remedy for start, remedy in _REMEDIES.items() if dotted.startswith(f"{start}.")), "")
    return f"{key} has no effect in detfit, so remove it. {remedy}".strip()


def dimension_of(override: str) -> Dimension | None:
    """Of Hydra's sweeps: `seed=0,1`, `epochs=range(1,4)`, `optim.lr=tag(log,interval(1e-4,1e-2))`. Else None."""
    try:
        parsed = OverridesParser.create().parse_override(override if "," in override else quote_path(override))
    except HydraException:
        return None  # `compose` explains it, or quotes it
    key, sweep = override.partition("=")[0], parsed.value()
    if not parsed.is_sweep_override() or key_of(override) == "run_dir":
        return None
    if is_hydras(key_of(override)) or isinstance(sweep, Glob):
        raise UserError(f"{override} cannot be swept. Give a setting of the run, and list its values: seed=0,1.")
    if isinstance(sweep, IntervalSweep):
        ends = cast(tuple[float, float], (sweep.start, sweep.end))
        return Dimension(key, list(map(str, ends)), ends, log="log" in sweep.tags)
    values = list(parsed.sweep_string_iterator())
    if not values:
        raise UserError(f"{override} has no values. A range runs from its start up to, but not including, its stop.")
    if isinstance(sweep, RangeSweep):
        return Dimension(key, values, (min(sweep.range()), max(sweep.range())), abs(sweep.step))
    return Dimension(key, values)
