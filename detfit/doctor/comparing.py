"""Comparing the folders of two runs."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from detfit.runs.checkpoints import BEST, LAST
from detfit.runs.records import METRICS, Record


def rows(run_dir: Path, name: str = METRICS) -> list[Record]:
    """Every whole line. Unlike `read_rows`, this raises at a damaged one."""
    text = (run_dir / name).read_text() if (run_dir / name).exists() else ""
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]


def checkpoint(run_dir: Path, name: str = LAST) -> dict[str, Any]:
    return torch.load(run_dir / "checkpoints" / name, map_location="cpu", weights_only=True)


def distance(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> float:
    return sum(float((first[name].double() - second[name].double()).square().sum()) for name in first) ** 0.5


def deviations(run_dir: Path, reference: Path, start: Mapping[str, Tensor]) -> dict[str, float]:
    """The largest relative difference in any step, and that of the last weights relative to their way from `start`.

    AdamW hides a wrong scale of the gradient, so its norm is compared as well.
    """
    steps, expected = ([row for row in rows(folder) if "train/lr" in row] for folder in (run_dir, reference))
    found = {"steps": abs(len(steps) / len(expected) - 1)}
    for name in ("lr", "loss", "grad_norm"):
        key = f"train/{name}"  # a value that was not finite is missing
        found[name] = max(abs(a.get(key, math.inf) / b[key] - 1) for a, b in zip(steps, expected, strict=False))
    weights, expected_weights = (checkpoint(folder)["state_dict"] for folder in (run_dir, reference))
    return found | {"weights": distance(weights, expected_weights) / distance(start, expected_weights)}


def differences(run_dir: Path, other: Path) -> list[str]:
    """What is not the same, bit for bit, at the end of two runs."""

    def tensors(content: dict[str, Any]) -> list[Tensor]:
        moments = [tensor for state in content["optimizer_states"][0]["state"].values() for tensor in state.values()]
        return [*content["state_dict"].values(), *content["ema"].values(), *moments]

    found = [] if rows(run_dir) == rows(other) else [METRICS]
    for name in (LAST, BEST):
        first, second = checkpoint(run_dir, name), checkpoint(other, name)
        if not all(torch.equal(a, b) for a, b in zip(tensors(first), tensors(second), strict=True)):
            found.append(f"the tensors of {name}")
        if (first["global_step"], first["detfit"]["state"]) != (second["global_step"], second["detfit"]["state"]):
            found.append(f"the state of {name}")
    return found
