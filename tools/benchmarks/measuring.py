"""Taking turns, medians and verdicts."""

import multiprocessing
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Figures = dict[str, float]


@dataclass(frozen=True)
class Options:
    scratch: Path
    data: Path | None
    accelerator: str
    devices: int
    repeats: int
    stock: list[float] | None
    mirror: str | None
    checkpoint: Path | None = None

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))


def in_turns(repeats: int, *sides: Callable[[], Figures]) -> list[Figures]:
    """Each side's medians. Taking turns spreads the machine's slow spells over all of them."""
    rounds = [[side() for side in sides] for _ in range(repeats)]
    return [{key: statistics.median(run[key] for run in runs) for key in runs[0]} for runs in zip(*rounds, strict=True)]


def in_fresh_process(work: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def at_least(value: float, target: float) -> str:
    return f"{value:.3g} (target at least {target:g}: {'met' if value >= target else 'MISSED'})"


def at_most(value: float, target: float) -> str:
    return f"{value:.3g} (target at most {target:g}: {'met' if value <= target else 'MISSED'})"
