import json
from pathlib import Path

import pytest

from detfit.config.sweeps import OptunaSettings, dimension_of
from detfit.jobs.search import Search
from harness import checkpoint, rows, run

OPTUNA = ("--multirun", "hydra/sweeper=optuna")
RATE = "optim.lr=tag(log,interval(1e-4,1e-2))"


def test_a_search_runs_on_two_ranks_and_goes_on_where_it_ended(tiny):
    quick = ("epochs=1", "trainer.limit_train_batches=1", "trainer.limit_val_batches=1", "val.monitor=val/loss")
    sweep = (*tiny, *quick, *OPTUNA, RATE, "augment=none,flip", "trainer.devices=2", "run_dir=sweep")
    output = run(*sweep, "hydra.sweeper.n_trials=2").output
    record = json.loads(Path("sweep/sweep.json").read_text())
    assert record["direction"] == "minimize" and output.count("2 CPU ranks") == 2
    for number, trial in enumerate(record["trials"]):
        folder = Path(f"sweep/{number}")
        assert checkpoint(folder)["detfit"]["config"]["optim"]["lr"] == trial["values"]["optim.lr"]
        assert rows(folder)[-1]["val/loss"] == trial["score"]
    best = min(record["trials"], key=lambda trial: trial["score"])
    assert f"The best trial has optim.lr={best['values']['optim.lr']} " in output

    assert "Go on with it by resume=auto" in run(*sweep, expect=2).output
    assert run(*sweep, "hydra.sweeper.n_trials=3", "resume=auto").output.count("already finished") == 2
    trials = json.loads(Path("sweep/sweep.json").read_text())["trials"]
    assert trials[:2] == record["trials"] and len({trial["values"]["optim.lr"] for trial in trials}) == 3


@pytest.mark.parametrize("maximise", [True, False])
def test_the_scores_steer_the_search(tmp_path, maximise):
    sampler = {"_target_": "optuna.samplers.TPESampler", "seed": 0, "n_startup_trials": 5}
    search = Search(
        OptunaSettings(n_trials=30, direction=None, sampler=sampler), [dimension_of("x=interval(0,1)")], maximise
    )
    search.open(tmp_path, resume=False)
    for number in range(30):
        search.record(number, search.values(number)["x"])
    late = sum(search.values(number)["x"] for number in range(15, 30)) / 15
    assert late > 0.7 if maximise else late < 0.3


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (("--multirun", RATE), "Add hydra/sweeper=optuna"),
        (OPTUNA, "nothing to search"),
        ((*OPTUNA, "optim.lr=interval(0,1)"), "optim.lr=0.0 is not valid"),
        ((*OPTUNA, RATE, "hydra.sweeper.direction=minimize"), "the runs maximize"),
        ((*OPTUNA, RATE, "+hydra.sweeper.sampler.colour=red"), "does not fit its config"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_any_trial(tiny, settings, complaint):
    assert complaint in run(*tiny, *settings, expect=2).output
    assert not Path("runs").exists()
