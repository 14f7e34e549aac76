"""The logger and the callbacks that the config names."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from detfit.config.schema import Config, Target
from detfit.config.targets import add_to_import_path, check_arguments, instantiate
from detfit.errors import UserError


def build_loggers(config: Config, run_dir: Path, first_step: int) -> list[Logger]:
    """Each goes on with the same run after a resume. The recorder sends the rows of `first_step` again."""
    settings = config.logger
    if isinstance(settings, Target):
        return [_checked(instantiate(settings), Logger, settings)]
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
    for target in (config.logger, *config.callbacks.values()):
        if isinstance(target, Target):
            check_arguments(target)


def _checked(built: object, base: type, target: Target) -> Any:
    if not isinstance(built, base):
        raise UserError(f"{target.target} is not a Lightning {base.__name__}. Make it a subclass of one.")
    return built
