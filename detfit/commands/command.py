"""What the command line knows of a command."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass

from detfit.config.descriptions import Description, describe_keys
from detfit.tables import table


@dataclass(frozen=True)
class Command:
    """Keys that only this command has are in configs/command/NAME.yaml, with their defaults and meanings."""

    name: str
    summary: str
    examples: tuple[str, ...]
    run: Callable[..., object]
    job: str  # the module that `run` imports
    config_keys: tuple[str, ...]  # of config.yaml; commands that do not list them refuse them
    usual_keys: tuple[str, ...] = ()  # of config.yaml too, and only to be shown
    experiment: str | None = None  # unless one is typed
    has_ranks: bool = False

    @property
    def own_keys(self) -> list[str]:
        return [*describe_keys(f"command/{self.name}.yaml"), *self.config_keys]

    def described_keys(self) -> dict[str, Description]:
        known = describe_keys("config.yaml") | describe_keys(f"command/{self.name}.yaml")
        if self.experiment:
            chosen = describe_keys(f"experiment/{self.experiment}.yaml")
            known |= {key: known[key]._replace(default=own.default) for key, own in chosen.items()}
        return {key: known[key] for key in (*self.own_keys, *self.usual_keys)}

    def help(self) -> str:
        keys = self.described_keys().items()
        rows = [(f"{key}={own.default}", textwrap.fill(own.meaning, 80)) for key, own in keys]
        examples = "".join(f"\n  python -m detfit {self.name} {example}" for example in self.examples)
        return f"keys:\n{textwrap.indent(table(rows, 'left'), '  ')}\n\nexamples:{examples}"
