"""The checkpoint format, and reading and writing it safely."""

import re
import zipfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from detfit.config.compose import option_name
from detfit.config.schema import Config
from detfit.datasets.intake import recall_training_images
from detfit.errors import UserError, first_line
from detfit.loading.step_plan import Timeline
from detfit.messages import listing, logger
from detfit.models.build import ModelSpec
from detfit.models.pretrained import read_tensor_file
from detfit.runs.identity import Identity
from detfit.runs.migrations import migrate_config
from detfit.runs.state import Position, RunState
from detfit.storage import atomic_copy, atomic_link, atomic_write

FORMAT_VERSION = 2
LAST, BEST = "last.ckpt", "best.ckpt"
_FACTS_OF_FORMAT_1 = (
    "run_dir", "init_from", "seed", "epochs", "batch_size", "loss_group_size", "image_size", "exact", "batch_norm",
    "tiles", "data", "model", "backbone", "augment", "optim", "ema",
)  # fmt: skip


def describe(
    run: Identity,
    config: dict[str, Any],
    typed_keys: list[str],
    spec: ModelSpec,
    fingerprint: dict[str, Any],
    trained_on: list[str] | None,
    timeline: Timeline,
) -> dict[str, Any]:
    """The `detfit` entry of a checkpoint, less the `state`. Plain values, so that it loads with `weights_only=True`."""
    return {
        "format_version": FORMAT_VERSION,
        "run": asdict(run),
        "config": config,
        "locates_dataset": True,
        "typed_keys": typed_keys,
        "blueprint": asdict(spec),
        "dataset": fingerprint,
        "trained_on": trained_on,
        "timeline": asdict(timeline),
    }


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    run: Identity
    config: dict[str, Any]
    typed_keys: list[str]
    spec: ModelSpec
    fingerprint: dict[str, Any]
    trained_on: list[str] | None  # content fingerprints of the training images; format 1 has none
    timeline: Timeline
    state: RunState
    weights: dict[str, Tensor]
    ema: dict[str, Tensor]
    resumable: bool
    locates_dataset: bool  # an export's config lacks the dataset's paths

    @property
    def validated_weights(self) -> dict[str, Tensor]:
        """The weights that the run's metrics are about: the EMA where there is one."""
        return self.weights | self.ema

    @property
    def position(self) -> Position:
        return self.state.position(self.step)

    def training_images(self) -> list[str] | None:
        """`trained_on`, or for format 1 the same from the run's dataset, if that is still there."""
        if self.trained_on is not None or not self.locates_dataset:
            return self.trained_on
        return recall_training_images(self.config["data"], self.fingerprint)

    @classmethod
    def parse(cls, content: Any, path: Path) -> "Checkpoint":
        if not is_detfit(content):
            raise UserError(f"{path} is not a detfit checkpoint. To start a run from its weights, use init_from.")
        if (version := content["detfit"].get("format_version")) not in range(1, FORMAT_VERSION + 1):
            raise NewerFormatError(
                f"{path} has checkpoint format {version}, and this detfit reads {FORMAT_VERSION}. Upgrade detfit."
            )
        try:
            stored = _migrated(content["detfit"])
            return cls(
                path,
                content["global_step"],
                Identity(**stored["run"]),
                stored["config"],
                stored["typed_keys"],
                ModelSpec(**stored["blueprint"]),
                stored["dataset"],
                stored["trained_on"],
                Timeline(**stored["timeline"]),
                RunState(**stored["state"]),
                {name.removeprefix("model."): tensor for name, tensor in content["state_dict"].items()},
                content.get("ema", {}),
                "optimizer_states" in content,
                stored["locates_dataset"],
            )
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is incomplete ({first_line(error)}). Use another checkpoint.") from error


class NewerFormatError(UserError):
    """Not damage, so nothing falls back past it."""


def is_detfit(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("detfit"), dict)


def read_checkpoint(path: Path) -> Checkpoint:
    return checkpoint_in(read_tensor_file(path), path)


def checkpoint_in(content: Any, path: Path) -> Checkpoint:
    """Raises `UserError` for a damaged file. `torch.load` alone would accept flipped bits, so the CRCs are checked."""
    if is_detfit(content) and path.suffix != ".safetensors":
        intact = False
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            intact = archive.testzip() is None
        if not intact:
            raise UserError(f"{path} is damaged: its checksums do not match. Use another checkpoint.")
    return Checkpoint.parse(content, path)


def copy_for_branch(original: Path, copy: Path, run: Identity, config: Config) -> None:
    """The copy is the branch's own: it names neither the first run nor that run's folder and mirror."""
    content, own = read_tensor_file(original), config.plain()
    stored = _migrated(content["detfit"])
    places = {"run_dir": own["run_dir"], "save": own["save"]}
    content["detfit"] = stored | {"run": asdict(run), "config": stored["config"] | places}
    with atomic_write(copy) as file:
        torch.save(content, file)


def _migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no identity. Its folder, recipe and dataset give one, in which a run's folder and mirror agree."""
    if stored["format_version"] == 1:
        config = stored["config"] | {"data": stored["config"]["data"] | {"workers": None}}
        facts = [stored["dataset"], *(config.get(key) for key in _FACTS_OF_FORMAT_1)]
        typed = (key.partition("=") for key in stored["typed_keys"])
        stored = stored | {"typed_keys": [group + sign + option_name(option) for group, sign, option in typed]}
        stored = stored | {"run": asdict(Identity.derived_from(facts)), "locates_dataset": True, "trained_on": None}
    return stored | {"format_version": FORMAT_VERSION, "config": migrate_config(stored["config"])}


class CheckpointFolder:
    """`step-N.ckpt` for the last few saves, `last.ckpt` as a second name for the newest, and a copy as `best.ckpt`."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "checkpoints"

    def for_step(self, step: int) -> Path:
        return self.path / f"step-{step:07}.ckpt"

    def files(self) -> list[Path]:
        return [path for path in (self.path / LAST, *reversed(self._numbered()), self.path / BEST) if path.exists()]

    def newest_step(self) -> int:
        """By the files' names, or -1."""
        return max((int(path.stem[5:]) for path in self._numbered()), default=-1)

    def has_only_the_start(self) -> bool:
        """Whether all that it holds is the validated model of step 0."""
        return self.newest_step() == 0

    def newest_intact(self) -> Checkpoint | None:
        """Names each damaged file that it passes over. A folder with damaged files only is an error."""
        newest, damaged = None, []
        for path in self.files():
            if newest and (self._is_behind(path, newest.step) or path.samefile(newest.path)):
                continue
            try:
                checkpoint = read_checkpoint(path)
            except NewerFormatError:
                raise
            except UserError as error:
                logger.warning(f"Passing over a checkpoint. {str(error).rpartition('. ')[0]}.")
                damaged.append(path.name)
                continue
            if newest is None or checkpoint.position > newest.position:
                newest = checkpoint
        if damaged and newest is None:
            raise UserError(
                f"Every checkpoint in {self.path} is damaged: {listing(damaged)}. Restore one, or use a new run_dir."
            )
        return newest

    def publish(self, saved: Path, is_best: bool, keep: int) -> None:
        """Best comes first: a checkpoint must not claim a best score whose weights were never kept."""
        if is_best and saved.name != BEST:
            atomic_copy(saved, self.path / BEST)
        if saved.name != LAST:
            (atomic_copy if saved.name == BEST else atomic_link)(saved, self.path / LAST)
        if saved in (numbered := self._numbered()):
            for old in numbered[: numbered.index(saved) + 1][:-keep]:
                old.unlink()

    def _numbered(self) -> list[Path]:
        files = [path for path in self.path.glob("step-*.ckpt") if re.fullmatch(r"step-\d+", path.stem)]
        return sorted(files, key=lambda path: int(path.stem[5:]))

    @staticmethod
    def _is_behind(path: Path, step: int) -> bool:
        return path.stem.startswith("step-") and int(path.stem[5:]) < step
