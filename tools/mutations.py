"""Takes each guarantee's mechanism out of a copy of the source, and fails unless the guarantee's test then fails.

Name mutations as arguments to run only those.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).parents[1]

# name: (source file, the mechanism, its replacement, test file, test)
MUTATIONS = {
    "augmentation seeded by rank": (
        "loading/batches.py",
        "Stream.AUGMENTATION, step, slot",
        "Stream.AUGMENTATION, step, slot, self.rank",
        "same_result",
        "five_steps and divide",
    ),
    "padding depends on the micro-batch": (
        "loading/batches.py",
        "for size in originals]",
        "for size in originals] + [(32 * self.sharding.pass_size, 1)]",
        "same_result",
        "only_a_memory_setting",
    ),
    "DDP's division left in": (
        "training/optim/gradients.py",
        "self._module, collectives.ranks()",
        "self._module, 1",
        "same_result",
        "five_steps and divide",
    ),
    "idle rank skips the backward pass": (
        "training/optim/gradients.py",
        "        self._reached.clear()",
        "        if not passes:\n            return",
        "same_result",
        "five_steps and more",
    ),
    "whole micro-batches dealt": (
        "loading/step_plan.py",
        "bool(config.loss_group_size or config.exact)",
        "True",
        "same_result",
        "still_uses_every_rank",
    ),
    "loss normalised by batch": (
        "models/rcnn/model.py",
        "term.sums / term.counts.clamp(min=1)",
        "term.sums.sum() / term.counts.sum().clamp(min=1)",
        "same_result",
        "only_a_memory_setting",
    ),
    "exact sums in float32": (
        "training/optim/gradients.py",
        "dtype=torch.float64",
        "dtype=torch.float32",
        "same_result",
        "same_bits",
    ),
    "resume restarts the data": (
        "training/fit.py",
        "range(job.first_step, ",
        "range(0, ",
        "resume_anywhere",
        "through_1_3_and_2",
    ),
    "workers hear signals": (
        "distributed/workers.py",
        "    signals.die_with(rank_pid)",
        "    signals.die_with(rank_pid)\n    signals.unblock()",
        "resume_anywhere",
        "saves_and_exits and group-143",
    ),
    "Lightning's launcher resets the threads": (
        "training/strategy.py",
        "def launcher(",
        "def unused(",
        "same_result",
        "same_bits",
    ),
    "exact leaves the threads alone": (
        "models/precision.py",
        "torch.set_num_threads(1)",
        "pass",
        "same_result",
        "same_bits",
    ),
    "a step trains on no image": (
        "loading/batches.py",
        "            if samples:\n",
        "            if samples and False:\n",
        "same_result",
        "five_steps and Muon",
    ),
    "a resume reads the skipped images": (
        "training/fit.py",
        "    return workers.load(",
        "    [batches[step] for step in range(job.first_step)]\n    return workers.load(",
        "resume_anywhere",
        "reads_no_skipped_image",
    ),
    "shared pages counted for each process": (
        "distributed/memory_usage.py",
        'getattr(info, "pss", info.uss)',
        "info.rss",
        "flat_memory",
        "healthy_run",
    ),
    "nothing frozen": (
        "training/optim/freezing.py",
        "    for parameter in frozen:\n",
        "    for parameter in []:\n",
        "freezing",
        "frozen_weights_stay",
    ),
    "unused parameters not touched": (
        "training/optim/gradients.py",
        "touch(self._parameters)",
        "touch(self._parameters[:1])",
        "freezing",
        "only_some_batches",
    ),
    "validation shards overlap": (
        "loading/batches.py",
        "[rank::ranks]",
        "[rank :: ranks + (ranks > 1)]",
        "whole_validation",
        "any_rank_count",
    ),
    "no empty batch": (
        "loading/batches.py",
        "max(1, len(self._batches))",
        "len(self._batches)",
        "whole_validation",
        "more_ranks_than_images",
    ),
    "mixed shapes batched": (
        "structures/geometry.py",
        "self.padded([size])",
        "self.padded(sizes)",
        "whole_validation",
        "alone_as_beside",
    ),
    "metrics merged by position": (
        "distributed/metrics.py",
        "in collections:\n        for name, value, count in entries:",
        "in (ranks := list(collections)):\n"
        "        for (name, _, _), (_, value, count) in zip(max(ranks, key=len), entries):",
        "true_metrics",
        "different_keys",
    ),
    "empty tensors made on the CPU": (
        "models/rcnn/geometry.py",
        "truth.new_zeros(len(truth),",
        "torch.zeros(len(truth),",
        "right_device",
        "made_on_its_device",
    ),
    "collectives not counted": (
        "distributed/collectives.py",
        "_activity.collectives += 1",
        "pass",
        "no_silent_hang",
        "stuck_rank and step",
    ),
    "a busy wait in a save counts as work": (
        "training/tracking/checkpointer.py",
        "writing=True",
        "long_call=True",
        "no_silent_hang",
        "busy_wait",
    ),
    "memory trend not followed": (
        "distributed/memory.py",
        "self._trends[name].add(now, value)",
        "pass",
        "flat_memory",
        "right_places",
    ),
}


def is_caught(file: str, old: str, new: str, guarantee: str, test: str) -> bool:
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        for folder in ("detfit", "configs", "tests", "tools"):
            shutil.copytree(PROJECT / folder, copy / folder)
        shutil.copy(PROJECT / "pyproject.toml", copy)
        source = copy / "detfit" / file
        if source.read_text().count(old) != 1:
            raise ValueError(f"{file} no longer has exactly one {old!r}. Update this mutation.")
        source.write_text(source.read_text().replace(old, new))
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-xq",
            "--timeout=60",
            f"tests/guarantees/test_{guarantee}.py",
            "-k",
            test,
        ]
        done = subprocess.run(
            command, cwd=copy, env=os.environ | {"PYTHONPATH": str(copy)}, capture_output=True, text=True
        )
    reason = next((line for line in done.stdout.splitlines() if line.startswith("E  ")), "")
    print(f"    {reason[:110]}", flush=True)
    return done.returncode == 1 and "1 failed" in done.stdout


def main() -> None:
    missed = []
    for name in sys.argv[1:] or MUTATIONS:
        print(name, flush=True)
        if not is_caught(*MUTATIONS[name]):
            missed.append(name)
    print(f"Not caught: {missed}" if missed else "Every mutation was caught.")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
