"""`detfit train --multirun`: one run after another, each on all the ranks and in a folder of its own."""

from collections.abc import Sequence
from pathlib import Path

from detfit.commands import train
from detfit.config.commands import request_for
from detfit.config.compose import as_override, expand_sweep
from detfit.distributed.topology import find_topology
from detfit.errors import DetfitError, StoppedError, UserError
from detfit.messages import logger, table
from detfit.runs.folder import new_folder


def run(overrides: Sequence[str], config_dir: str | None) -> None:
    """Every trial's config is checked before the first starts. A trial that fails does not end the sweep."""
    trials = expand_sweep(overrides)
    configs = [request_for("train", trial, config_dir).config for trial in trials]
    if any(find_topology(config.trainer).launcher for config in configs):
        raise UserError("--multirun starts its own ranks. Run it without torchrun or srun, with trainer.devices=N.")
    if any(config.resume not in (None, "auto") or (config.resume and not config.run_dir) for config in configs):
        raise UserError("A sweep is resumed by repeating its command with resume=auto run_dir=SWEEP_DIR.")
    folder = Path(configs[0].run_dir or new_folder("sweep"))
    rows: list[list[object]] = [["trial", "best", "folder"]]
    failures = []
    for number, (trial, config) in enumerate(zip(trials, configs, strict=True)):
        varied = " ".join(override for override in trial if not all(override in other for other in trials))
        logger.info(f"Trial {number + 1} of {len(trials)}: {varied}")
        try:
            request = request_for("train", trial + as_override("run_dir", folder / str(number)), config_dir)
            best = train.run(request).best_score
            outcome = "-" if best is None else f"{config.monitor} {best:.4f}"
        except StoppedError:
            raise
        except DetfitError as error:
            logger.warning(f"That trial failed: {error}")
            failures.append(error)
            outcome = "failed"
        rows.append([varied, outcome, folder / str(number)])
    print(table(rows), flush=True)
    if failures:
        raise type(failures[0])(f"{len(failures)} of {len(trials)} trials failed. The reasons are above.")
