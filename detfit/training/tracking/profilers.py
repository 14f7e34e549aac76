"""Lightning's profilers, which write into the run folder."""

from pathlib import Path

from lightning.pytorch.profilers import AdvancedProfiler, Profiler, PyTorchProfiler, SimpleProfiler

from detfit.config.fields import Target
from detfit.config.targets import instantiate_as
from detfit.messages import logger

_BY_NAME = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}


def build_profiler(config: str | Target | None, run_dir: Path) -> Profiler | None:
    if config is None:
        return None
    profiler = instantiate_as(Profiler, config) if isinstance(config, Target) else _BY_NAME[config]()
    profiler.dirpath, profiler.filename = profiler.dirpath or run_dir, profiler.filename or "profile"
    logger.info(f"The profile goes to {Path(profiler.dirpath) / f'fit-{profiler.filename}*.txt'}.")
    return profiler
