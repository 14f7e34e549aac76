"""`detfit train --multirun`: one run after another, each on all the ranks with a folder and a mirror of its own."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from detfit.config.compose import Request, as_override, expand_sweep
from detfit.config.schema import Config
from detfit.distributed.topology import find_topology
from detfit.errors import DetfitError, OutageError, StoppedError, UserError
from detfit.jobs import train
from detfit.messages import logger
from detfit.runs.folder import new_folder, run_in
from detfit.runs.identity import Contents, require_empty_or_own
from detfit.runs.mirror import Mirror
from detfit.tables import table


def run(overrides: Sequence[str], request_for: Callable[[Sequence[str]], Request]) -> None:
    """Every trial's config is checked before the first starts. A trial that fails does not end the sweep."""
    trials = expand_sweep(overrides)
    configs = [request_for(trial).config for trial in trials]
    if any(find_topology(config.trainer).launcher for config in configs):
        raise UserError("--multirun starts its own ranks. Run it without torchrun or srun, with trainer.devices=N.")
    if any(config.resume not in (None, "auto") or (config.resume and not config.run_dir) for config in configs):
        raise UserError("A sweep is resumed by repeating its command with resume=auto run_dir=SWEEP_DIR.")
    folder = Path(configs[0].run_dir or new_folder("sweep"))
    _require_no_run(folder, {config.save.mirror for config in configs if config.save.mirror})
    rows: list[list[object]] = [["trial", "best", "folder"]]
    failures = []
    for number, (trial, config) in enumerate(zip(trials, configs, strict=True)):
        varied = " ".join(override for override in trial if not all(override in other for other in trials))
        logger.info(f"Trial {number + 1} of {len(trials)}: {varied}")
        try:
            request = request_for(trial + _own_places(config, folder, number))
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
