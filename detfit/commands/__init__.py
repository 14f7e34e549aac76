"""One file for each command: its keys, its help, and a call to its job. None imports torch before that call."""

from collections.abc import Sequence
from pathlib import Path

from detfit.commands import check, compare, convert, doctor, evaluate, export, predict, train
from detfit.config.compose import Request, compose
from detfit.config.overrides import key_of
from detfit.errors import UserError

COMMANDS = {
    module.COMMAND.name: module.COMMAND
    for module in (train, evaluate, compare, predict, check, convert, export, doctor)
}


def request_for(
    name: str, overrides: Sequence[str], config_dir: str | Path | None = None, multirun: bool = False
) -> Request:
    """Compose, and refuse another command's keys, which would otherwise be ignored in silence."""
    command = COMMANDS[name]
    for key in map(key_of, overrides):
        owners = [other.name for other in COMMANDS.values() if key in other.own_keys]
        if owners and name not in owners:
            raise UserError(
                f"{key} is a setting of {' and '.join(owners)}, not of {name}, which takes "
                f"{', '.join(command.own_keys)}."
            )
    if any(key_of(override) == "recipe" and not override.endswith("=null") for override in overrides):
        request = train.request_on_recipe(overrides, config_dir)
    else:
        request = compose(overrides, config_dir, name, command.experiment)
        if request.command_values.get("recipe"):
            raise UserError("recipe has no effect in a config file. Type it on the command line.")
    if request.sweeper and not multirun:
        raise UserError("hydra.sweeper and hydra.mode have no effect without a sweep. Use train --multirun.")
    return request
