"""What has to be known of a model, besides its network, to get the predictions that were scored."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from detfit.errors import UserError
from detfit.images.scaling import Scaling
from detfit.structures.thresholds import Thresholds


class Tiles(NamedTuple):
    size: int | None = None
    overlap: float = 0.25
    whole_image: bool = True


@dataclass(frozen=True)
class ModelCard:
    task: str
    classes: list[str]
    category_ids: list[int | str]
    masks: bool
    thresholds: Thresholds | None  # None in a task where every pixel gets a class
    tiles: Tiles
    apply_exif: bool
    scaling: Scaling
    max_detections: int | None = None  # a cap that the user wants
    wanted: frozenset[int] | None = None  # the labels to report; None: all
    palette: list[list[int]] | None = None  # RGB by label

    def thresholds_for(self, given: float | None) -> Thresholds:
        """A `given` threshold holds for every class."""
        if given is not None and self.thresholds is None:
            raise UserError(f"A {self.task} model gives every pixel a class, so it takes no threshold. Leave it out.")
        if given is not None:
            return Thresholds(given)
        return self.thresholds or Thresholds(0.0)

    @property
    def reported_classes(self) -> dict[int, str]:
        return {label: name for label, name in enumerate(self.classes) if self.wanted is None or label in self.wanted}

    @property
    def class_thresholds(self) -> dict[str, float]:
        own = self.thresholds.by_label if self.thresholds else {}
        return {self.classes[label]: threshold for label, threshold in own.items()}

    def as_metadata(self) -> dict[str, Any]:
        about: dict[str, Any] = {
            "task": self.task,
            "classes": self.classes,
            "category_ids": self.category_ids,
            "threshold": self.thresholds and self.thresholds.common,
            "class_thresholds": self.class_thresholds,
            "exif": "apply" if self.apply_exif else "ignore",
            "max_detections": self.max_detections,
        }
        if self.palette:
            about["palette"] = self.palette
        if self.tiles.size:
            about["tiles"] = self.tiles._asdict()
        return about | {name: value for name, value in self.scaling._asdict().items() if value}

    @classmethod
    def from_metadata(cls, about: dict[str, Any], masks: bool) -> Self:
        """The defaults are for the files of earlier releases."""
        classes, common = about["classes"], about["threshold"]
        by_label = {classes.index(name): own for name, own in about.get("class_thresholds", {}).items()}
        bands, pixel_range = (tuple(about[name]) if name in about else None for name in Scaling._fields)
        return cls(
            about.get("task", "instances"),
            classes,
            about["category_ids"],
            masks,
            None if common is None else Thresholds(common, by_label),
            Tiles(**about.get("tiles", {})),
            about.get("exif", "apply") == "apply",
            Scaling(bands, pixel_range),
            about.get("max_detections"),
            palette=about.get("palette"),
        )
