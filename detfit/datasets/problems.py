"""What the intake found in a dataset and what it did about it, grouped by kind."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Self

from detfit.config.data import Data
from detfit.datasets.problem_kinds import KINDS, Severity
from detfit.errors import UserError
from detfit.messages import listing

_MOST_EXAMPLES = 5


@dataclass
class Problems:
    """Reading goes on past a refused problem, so that `check` can show everything. `raise_refusals` ends the rest."""

    counts: dict[str, int] = field(default_factory=dict)
    examples: dict[str, list[str]] = field(default_factory=dict)
    to_repair: tuple[str, ...] = ()  # data.repair
    to_ignore: tuple[str, ...] = ()  # data.ignore_problems

    @classmethod
    def of(cls, config: Data) -> Self:
        """No problems yet, and the user's word on each kind."""
        _require_known("data.repair", config.repair, [name for name, kind in KINDS.items() if kind.repair])
        ignorable = [name for name, kind in KINDS.items() if kind.ignore]
        _require_known("data.ignore_problems", config.ignore_problems, ignorable)
        return cls(to_repair=tuple(config.repair), to_ignore=tuple(config.ignore_problems))

    def emptied(self) -> Self:
        """The same settings, for a reading whose problems are counted apart or not at all."""
        return replace(self, counts={}, examples={})

    def add(self, kind: str, example: str) -> None:
        self.add_many(kind, 1, [example])

    def add_many(self, kind: str, count: int, examples: Iterable[str]) -> None:
        if count:
            self.counts[kind] = self.counts.get(kind, 0) + count
            kept = self.examples.setdefault(kind, [])
            kept.extend(islice(examples, _MOST_EXAMPLES - len(kept)))

    def extend(self, other: "Problems") -> None:
        for kind, count in other.counts.items():
            self.add_many(kind, count, other.examples[kind])

    def severity(self, kind: str) -> Severity:
        """After the user's word. A kind that is in both settings is repaired."""
        if kind in self.to_repair:
            return Severity.REPAIRED
        return Severity.NOTED if kind in self.to_ignore else KINDS[kind].severity

    def repairs(self, kind: str) -> bool:
        """Whether a reader is to make the repair of this kind."""
        return self.severity(kind) is Severity.REPAIRED

    @property
    def skipped_images(self) -> int:
        return self.counts.get("missing_image", 0) + self.counts.get("unreadable_image", 0)

    def rows(self) -> list[dict[str, Any]]:
        return [
            {
                "kind": kind,
                "severity": self.severity(kind).value,
                "count": count,
                "message": " ".join([f"{KINDS[kind].message}.", *self._choices(kind)]).removesuffix("."),
                "examples": self.examples[kind],
            }
            for kind, count in self.counts.items()
        ]

    def lines(self, refused: bool = True) -> list[str]:
        return [self._line(kind) for kind in self.counts if refused or self.severity(kind) is not Severity.REFUSED]

    def raise_refusals(self) -> None:
        """For every command that trains on, scores or writes out what was read."""
        refused = [self._line(kind) for kind in self.counts if self.severity(kind) is Severity.REFUSED]
        if refused:
            raise UserError("\n  ".join(["The result would probably be wrong, because:", *refused]))

    def _line(self, kind: str) -> str:
        found = f"{self.counts[kind]} {KINDS[kind].message}: {'; '.join(self.examples[kind])}"
        choices = self._choices(kind)
        return " ".join([f"{found}.", *choices]) if choices else found

    def _choices(self, name: str) -> list[str]:
        """What the user has said about this kind, or else can say. Each setting is given whole, ready to type."""
        kind = KINDS[name]
        if name in self.to_repair:
            return [f"data.repair says to {kind.repair}."]
        if name in self.to_ignore:
            return [f"data.ignore_problems says to {kind.ignore}."]
        choices = []
        if kind.repair:
            choices.append(f"Set data.repair=[{','.join([*self.to_repair, name])}] to {kind.repair}.")
        if kind.ignore:
            choices.append(f"Set data.ignore_problems=[{','.join([*self.to_ignore, name])}] to {kind.ignore}.")
        return choices


def _require_known(key: str, given: Iterable[str], known: list[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise UserError(f"{key} cannot take {listing(unknown)}. Choose from {listing(sorted(known), 100)}.")
