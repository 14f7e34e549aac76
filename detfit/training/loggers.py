"""The logger and the callbacks that the config names."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from detfit.config.schema import Config, MlflowLogger, Target, WeightsAndBiasesLogger
from detfit.config.targets import add_to_import_path, check_arguments, instantiate
from detfit.errors import UserError
from detfit.training.trackers import mlflow_logger, wandb_logger


def build_loggers(config: Config, run_dir: Path, first_step: int) -> list[Logger]:
    """Each goes on with the same run after a resume. Call this on rank 0 only."""
    settings = config.logger
    if isinstance(settings, Target):
        return [_checked(instantiate(settings), Logger, settings)]
    if isinstance(settings, MlflowLogger):
        return [mlflow_logger(settings, config, run_dir)]
    if isinstance(settings, WeightsAndBiasesLogger):
        return [wandb_logger(settings, config, run_dir)]
    if settings.kind == "tensorboard":
        # purge_step hides what a killed run had logged past its last checkpoint.
        return [
            TensorBoardLogger(run_dir, name="tensorboard", version="", default_hp_metric=False, purge_step=first_step)
        ]
    return []


def build_callbacks(config: Config) -> list[Callback]:
    return [_checked(instantiate(target), Callback, target) for target in config.callbacks.values() if target]


def check_plugins(config: Config) -> None:
    """Find import and argument errors before any rank starts."""
    add_to_import_path(config.config_dir)
    if isinstance(config.logger, MlflowLogger | WeightsAndBiasesLogger) and not find_spec(extra := config.logger.kind):
        raise UserError(f'logger={extra} needs an extra. In detfit\'s checkout: pip install ".[{extra}]"')
    for target in (config.logger, *config.callbacks.values()):
        if isinstance(target, Target):
            check_arguments(target)


def _checked(built: object, base: type, target: Target) -> Any:
    if not isinstance(built, base):
        raise UserError(f"{target.target} is not a Lightning {base.__name__}. Make it a subclass of one.")
    return built
