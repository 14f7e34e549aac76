from copy import deepcopy

import pytest
from hydra.core.config_store import ConfigStore

from detfit.commands import request_for
from detfit.config.sweeps import dimension_of
from detfit.errors import UserError
from tests.helpers import write_text

# As lightning-hydra-template has it for Hydra's Optuna plugin.
SEARCH = """# @package _global_
defaults:
  - override /hydra/sweeper: optuna
hydra:
  mode: MULTIRUN
  sweeper:
    _target_: hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper
    storage: null
    study_name: null
    n_jobs: 1
    direction: maximize
    n_trials: 7
    sampler:
      _target_: optuna.samplers.TPESampler
      seed: 1234
      n_startup_trials: 3
    params:
      optim.lr: interval(0.0001, 0.1)
      batch_size: choice(2, 4)
"""


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        (["hydra.run.dir=out"], "hydra.run.dir has no effect in detfit, so remove it. Set run_dir."),
        (["hydra.sweep.dir=out"], "the trials go into 0, 1"),
        (["hydra.job.chdir=true"], "hydra.job.chdir has no effect"),
        (["hydra.verbose=true"], "hydra.verbose has no effect"),
        (["+hydra.job.env_set.A=1"], "hydra.job.env_set.A has no effect"),
        (["hydra/job_logging=disabled"], "hydra/job_logging has no effect"),
        (["hydra/launcher=joblib"], "one after another"),
        (["hydra.launcher.n_jobs=2"], "one after another"),
        (["hydra/sweeper=ax"], "hydra/sweeper=optuna"),
        (["hydra.sweeper.n_trials=3"], "hydra/sweeper=optuna"),
        (["hydra.sweeper.max_batch_size=3"], "hydra.sweeper.max_batch_size has no effect"),
        (["hydra/sweeper=optuna", "hydra.sweeper.n_jobs=2"], "one after another"),
        (["hydra/sweeper=optuna", "+hydra.sweeper.storage=sqlite"], "resume=auto"),
        (["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid"], "tpe or random"),
        (["hydra/sweeper=optuna", "hydra.sweeper.n_trials=0"], "n_trials=0 is not valid"),
    ],
)
def test_a_hydra_setting_without_effect_is_refused(overrides, complaint):
    with pytest.raises(UserError) as caught:
        request_for("train", overrides, multirun=True)
    assert complaint in str(caught.value)


def test_a_config_file_can_set_up_a_search_but_nothing_else_of_hydras(tmp_path):
    write_text(tmp_path / "own/experiment/search.yaml", SEARCH)
    sweeper = request_for("train", ["+experiment=search"], "own", multirun=True).sweeper
    assert sweeper.params == ["optim.lr=interval(0.0001, 0.1)", "batch_size=choice(2, 4)"]
    assert (sweeper.optuna.n_trials, sweeper.optuna.sampler.seed) == (7, 1234)
    with pytest.raises(UserError, match="Use train --multirun"):
        request_for("train", ["+experiment=search"], "own")
    write_text(tmp_path / "own/experiment/moved.yaml", "# @package _global_\nhydra: {run: {dir: out}}\n")
    with pytest.raises(UserError, match=r"hydra\.run\.dir has no effect"):
        request_for("train", ["+experiment=moved"], "own")


def test_hydras_own_optuna_plugin_may_be_installed(monkeypatch):
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", deepcopy(store.repo))
    store.store("optuna", {"n_trials": 5, "defaults": [{"sampler": "tpe"}]}, group="hydra/sweeper")
    assert request_for("train", ["hydra/sweeper=optuna"], multirun=True).sweeper.optuna.n_trials == 20
    assert "optuna.yaml" in store.list("hydra/sweeper")


@pytest.mark.parametrize(
    ("override", "values", "bounds", "step", "log"),
    [
        ("optim=sgd,adamw", ["sgd", "adamw"], None, None, False),
        ("epochs=range(2,8,2)", ["2", "4", "6"], (2, 6), 2, False),
        ("epochs=int(interval(1,5))", ["1", "5"], (1, 5), None, False),
        ("optim.lr=tag(log,interval(1e-4,1e-2))", ["0.0001", "0.01"], (1e-4, 1e-2), None, True),
    ],
)
def test_hydras_sweeps_are_read(override, values, bounds, step, log):
    assert dimension_of(override) == (override.partition("=")[0], values, bounds, step, log)
