"""The settings that a run has stored, for a new run to start from."""

from pathlib import Path
from typing import Any

import yaml

from detfit.config.recipes import RunSettings
from detfit.errors import UserError, first_line
from detfit.runs.checkpoints import CheckpointFolder, read_checkpoint
from detfit.runs.folder import CONFIG
from detfit.runs.migrations import migrate_config
from detfit.runs.mirror import local_copy


def read_settings(location: str) -> RunSettings:
    """Of a run folder, a checkpoint, the URL of either, or a config.yaml, which alone does not say what was typed."""
    path = local_copy(location)
    if path.is_dir():
        path = next(iter(CheckpointFolder(path).files()), path / CONFIG)
    if not path.is_file():
        raise UserError(f"recipe={location} is no run. Give a run folder, its {CONFIG}, or a checkpoint.")
    if path.suffix.lower() in (".yaml", ".yml"):
        return RunSettings(read_config(path), [])
    checkpoint = read_checkpoint(path)
    return RunSettings(checkpoint.config, checkpoint.typed_keys, checkpoint.locates_dataset)


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML ({first_line(error)}). Mend it, or give a checkpoint.") from None
    if not isinstance(config, dict) or not {"model", "data", "optim"} <= config.keys():
        raise UserError(f"{path} is not the {CONFIG} of a run. Give a file of some settings as +experiment.")
    return migrate_config(config)
