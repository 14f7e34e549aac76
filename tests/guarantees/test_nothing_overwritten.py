"""Random commands over a few folders and mirrors. Each may change its own run's places, and nothing else."""

import random
from pathlib import Path

import pytest

from detfit.runs.checkpoints import CheckpointFolder, read_checkpoint
from detfit.runs.folder import run_in
from harness import Command, rows
from tests.runs.stores import snapshot

FOLDERS, MIRRORS, USERS = ["a", "b", "c", "d"], ["m", "n", "o"], "mine"
COMMANDS_IN_A_SEQUENCE = 16


def places():
    """Each place with something in it: its run, its files, and the rows that the run has recorded."""
    found = {}
    for name in [*FOLDERS, *MIRRORS, USERS]:
        trials = [Path(name, trial) for trial in "01" if Path(name, trial).is_dir()]
        for place in [Path(name), *trials]:
            files = {file: digest for file, digest in snapshot(place).items() if file[:3] not in ("/0/", "/1/")}
            if files := {file: digest for file, digest in files.items() if "/.detfit" not in file}:
                found[place] = run_in(place), files, rows(place)
    return found


def draw(dice, exact, runs, step):
    """A command, and the places whose run it may go on with."""
    folder, mirror = dice.choice([*FOLDERS, *FOLDERS, *MIRRORS, USERS]), dice.choice([*MIRRORS * 3, *FOLDERS, USERS])
    mirrored = [f"save.mirror={mirror}"] if dice.random() < 0.6 else []
    source = dice.choice(runs) if runs else None
    kind = dice.choice(["train", "auto", "auto", "sweep", *(["resume", "branch", "branch", "eval"] if source else [])])
    stop, recipe = f"stop_at_step={step}", (*exact, "epochs=99", "val.every_epochs=99")
    if kind == "eval":
        return ("eval", f"checkpoint={source}", f"run_dir={folder}"), []
    if kind == "resume":
        return ("train", f"resume={source}", stop, *mirrored), [source]
    if kind == "branch":
        is_own_mirror = mirrored and run_in(Path(mirror)) == run_in(source) and source.parts[0] in MIRRORS
        goes_on = [source] if Path(folder) == source or is_own_mirror else []
        return ("train", f"resume={source}", f"run_dir={folder}", stop, *mirrored), goes_on
    if kind == "train":
        return (*recipe, f"run_dir={folder}", stop, *mirrored), []
    trials = ["0", "1"] if kind == "sweep" else [""]
    # The folder's run goes on. Only where there is none does the mirror's.
    goes_on = [Path(folder if run_in(Path(folder, trial)) or not mirrored else mirror, trial) for trial in trials]
    seeds = ("--multirun", "seed=0,1") if kind == "sweep" else ()
    return (*recipe, *seeds, "resume=auto", f"run_dir={folder}", stop, *mirrored), goes_on


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.variant) for seed in range(2, 12))])
def test_no_command_changes_a_run_but_its_own(exact, seed):
    dice, codes, history = random.Random(seed), [], []
    Path(USERS).mkdir()
    Path(USERS, "report.html").write_text("mine")
    for step in range(1, COMMANDS_IN_A_SEQUENCE + 1):
        before = places()
        runs = [place for place in before if CheckpointFolder(place).files()]
        command, goes_on = draw(dice, exact, runs, step)
        own = {before[place][0] for place in goes_on if place in before} - {None}
        with Command(*command) as job:
            outcome = job.wait()
        codes.append(outcome.code)
        history.append(f"{outcome.code}: {' '.join(word for word in command if word not in exact[1:])}")
        story, after = "\n".join([*history, outcome.output]), places()

        assert outcome.code in (0, 2) and "Traceback" not in outcome.output, story
        for place, (run, files, recorded) in before.items():
            run_after, files_after, recorded_after = after[place]
            if run is None:
                assert files.items() <= files_after.items(), story
            elif run in own:
                assert run_after == run and recorded_after[: len(recorded)] == recorded, story
            else:
                assert files_after == files, story
        for place, (run, _, _) in after.items():
            assert all(read_checkpoint(path).run == run for path in CheckpointFolder(place).files()), story
    assert codes.count(0) >= 4 and codes.count(2) >= 2, history
