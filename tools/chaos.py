"""Kills a training run at random moments, restarts it on other rank counts, and compares it with an unbroken one."""

import argparse
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from detfit.datasets.demo import write_shapes
from detfit.runs.checkpoints import read_checkpoint
from harness import TINY, Command, differences, run

SECONDS_TO_START = 90
SECONDS_TO_END = 20
STEPS_FOR_A_FAULT = 16
FAULTS = [
    *((signal.SIGTERM, victim) for victim in ("launcher", "rank", "group")),
    *((signal.SIGKILL, victim) for victim in ("launcher", "rank", "worker", "group")),
]


def chaos(folder: Path, faults: int, seed: int, epochs: int) -> Counter[str]:
    """Raises on a hang, an orphan, an unreadable checkpoint or a different result. Returns what was done."""
    dice, tally = random.Random(seed), Counter[str]()
    write_shapes(folder / "data", train=14, val=6)
    recipe = [*TINY, f"data.root={folder / 'data'}", f"epochs={epochs}", "exact=true", "micro_batch_size=1"]
    run("train", *recipe, f"run_dir={folder / 'unbroken'}", seconds=900)

    ranks, runs = 1, 0
    while True:  # a run that finishes before the faults are used up is compared, and followed by another
        run_dir = folder / f"broken-{runs}"
        ranks = dice.choice([count for count in (1, 2, 3) if count != ranks])
        placement = [f"trainer.devices={ranks}", "data.workers=1", "save.every_steps=2", f"run_dir={run_dir}"]
        with Command("train", *recipe, *placement, "resume=auto") as job:
            fault = _strike(job, run_dir, dice) if tally.total() < faults else None
            lost_worker = fault is not None and "worker" in fault
            if lost_worker:
                _wait_while_saving(job, run_dir)
            outcome = job.wait(SECONDS_TO_END if fault else 900)
        for path in run_dir.glob("checkpoints/*.ckpt"):
            read_checkpoint(path)
        if fault:
            tally[fault] += 1
            print(f"{tally.total():3}  {ranks} ranks  {fault:18}  exit {outcome.code}", flush=True)
        if outcome.code not in ((0,) if not fault else (0, 143, -15) if "SIGTERM" in fault else (0, 1, -9)):
            raise ChildProcessError(f"Exit code {outcome.code} after {fault}:\n{outcome.output}")
        if lost_worker and outcome.code and "loader worker" not in outcome.output.lower():
            raise ChildProcessError(f"Something else was blamed after {fault}:\n{outcome.output}")
        if outcome.code == 0:
            if found := differences(run_dir, folder / "unbroken"):
                raise ValueError(f"{run_dir} differs from the unbroken run in {found}")
            print("     finished, with the same bits and metrics as the unbroken run", flush=True)
            runs += 1
            if tally.total() >= faults:
                return tally


def unattended(folder: Path, faults: int, seed: int) -> Counter[str]:
    """One command, which nobody restarts, through kills, freezes and outages of the dataset."""
    dice, tally, data, run_dir = random.Random(seed), Counter[str](), folder / "data", folder / "broken"
    write_shapes(data, train=14, val=6)
    recipe = ["train", *TINY, f"data.root={data}", f"epochs={STEPS_FOR_A_FAULT * faults // 4}", "val.every_epochs=3"]
    recipe += ["exact=true", "micro_batch_size=1"]
    run(*recipe, f"run_dir={folder / 'unbroken'}", seconds=1800)
    placement = ["trainer.devices=3", "data.workers=1", "save.every_steps=2", f"run_dir={run_dir}"]
    with Command(*recipe, *placement, f"guards.restarts={faults}", "guards.hang_seconds=5") as job:
        while tally.total() < faults:
            for _ in range(2):  # so that it is never the same failure at the same step, which is not tried again
                _wait_for_checkpoint(job, run_dir, SECONDS_TO_START)
            if not job.running:
                raise ChildProcessError(f"The job has ended after {tally.total()} faults:\n{job.output}")
            time.sleep(dice.uniform(0, 0.2))
            if fault := _harm(job, data, dice):
                tally[fault] += 1
                print(f"{tally.total():3}  {fault}", flush=True)
        outcome = job.wait(1800)
    if outcome.code or (found := differences(run_dir, folder / "unbroken")):
        raise ChildProcessError(f"Exit code {outcome.code}, or other bits: {outcome.code or found}\n{outcome.output}")
    print(f"     finished after {outcome.output.count('(guards.restarts)')} restarts", flush=True)
    return tally


def _harm(job: Command, data: Path, dice: random.Random) -> str | None:
    """Returns once the outage is over, or the victim is gone."""
    if dice.random() < 0.2:
        away = data.rename(data.with_name("away"))
        time.sleep(dice.uniform(0.5, 7))
        away.rename(data)
        return "the dataset away"
    number, victim = dice.choice([signal.SIGKILL, signal.SIGSTOP]), dice.choice(["rank", "worker"])
    with suppress(psutil.Error, IndexError):
        rank = dice.choice(job.ranks())
        process = rank if victim == "rank" else dice.choice(rank.children())
        process.send_signal(number)
        job.wait_until(lambda: process not in job.group(), SECONDS_TO_START)
        return f"{number.name} to {victim}"
    return None


def _strike(job: Command, run_dir: Path, dice: random.Random) -> str | None:
    """Send one fault, during start-up or once the run is under way. None if there was nobody left to hit."""
    number, victim = dice.choice(FAULTS)
    if dice.random() < 0.75:
        _wait_for_checkpoint(job, run_dir, SECONDS_TO_START)
    time.sleep(dice.uniform(0.1, 1.0))
    while job.running:
        with suppress(psutil.Error, ProcessLookupError):
            if victim == "group":
                job.signal_group(number)
                return f"{number.name} to group"
            ranks = job.ranks()
            candidates = {
                "launcher": [psutil.Process(job.pid)],
                "rank": ranks,
                "worker": [w for r in ranks for w in r.children()],
            }
            if candidates[victim]:
                dice.choice(candidates[victim]).send_signal(number)
                return f"{number.name} to {victim}"
        time.sleep(0.05)
    return None


def _wait_while_saving(job: Command, run_dir: Path) -> None:
    """A validation's worker may be hit after its last batch. The run then rightly goes on, but it must not stall."""
    while job.running:
        _wait_for_checkpoint(job, run_dir, SECONDS_TO_END)


def _wait_for_checkpoint(job: Command, run_dir: Path, seconds: float) -> None:
    """For a new one, or for the job's end."""
    before = set(run_dir.glob("checkpoints/step-*"))
    job.wait_until(lambda: set(run_dir.glob("checkpoints/step-*")) - before or not job.running, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--unattended", action="store_true", help="one command has to mend itself; sets its own epochs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments = Path(folder), options.faults, options.seed
        tally = unattended(*arguments) if options.unattended else chaos(*arguments, options.epochs)
    print(f"{tally.total()} faults, no hang, no orphan, no unreadable checkpoint, the same final bits: {dict(tally)}")


if __name__ == "__main__":
    main()
