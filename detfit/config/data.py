"""The keys of the `data` section."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)

from detfit.config.fields import (
    Fraction,
    Local,
    Location,
    Names,
    Operational,
    Placement,
    Recipe,
    Section,
    Target,
    Whole,
    as_list,
)

Format = Literal["coco", "yolo", "voc", "labelme", "via", "cvat", "label_studio", "masks", "class_masks", "csv"]
MaskFormat = Literal["masks", "class_masks"]  # what a value in a picture of masks is: an object or a class

_USUAL_FOLDS = 5


class SplitPaths(Section):
    annotations: Local | None = None
    images: Local | None = None
    dataset: Target | None = None  # the user's own, in place of files

    @model_validator(mode="after")
    def _files_or_dataset(self) -> Self:
        if self.dataset and (self.annotations or self.images):
            raise ValueError("A split has a dataset and also annotations or images. Remove one of them")
        return self


class Source(Section):
    root: Location | None = None
    name: str | None = None
    weight: Annotated[float, Field(gt=0, le=1000)] = 1.0
    format: Format | None = None
    train: SplitPaths = SplitPaths()
    val: SplitPaths = SplitPaths()
    test: SplitPaths = SplitPaths()

    @property
    def datasets(self) -> dict[str, Target]:
        return {split: own for split in ("train", "val", "test") if (own := getattr(self, split).dataset)}

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not (self.root or self.datasets):
            raise ValueError("Each of data.sources needs a root, or a dataset as in {train: {dataset: {_target_: X}}}")
        return self


class Data(Section):
    # Paths may move. What they lead to is compared by the dataset's fingerprint.
    root: Operational[Location | None]
    format: Operational[Format | None]
    train: Operational[SplitPaths]
    val: Operational[SplitPaths]
    test: Operational[SplitPaths]
    sources: Operational[list[Source]]
    classes: Recipe[Names | None]
    class_ids: Recipe[list[tuple[str, int | str]]]
    balance: Recipe[Fraction]
    holdout: Recipe[Annotated[float, Field(gt=0, lt=1)]]
    folds: Recipe[Annotated[int, Field(ge=2, strict=True)] | None]
    fold: Recipe[Whole | None]
    group_by: Recipe[str]
    leaked_images: Recipe[Literal["drop", "keep"]]
    undeclared_classes: Recipe[Literal["ignore", "background"]]
    # These change the reading, which the fingerprint covers too.
    repair: Operational[Annotated[list[str], BeforeValidator(as_list)]]
    ignore_problems: Operational[Annotated[list[str], BeforeValidator(as_list)]]
    class_field: Operational[str | None]
    ignore_index: Recipe[Literal["auto"] | Whole | str | list[Whole | str] | None]
    crowd_as_objects: Recipe[bool]
    exif: Recipe[Literal["apply", "ignore"]]
    bands: Recipe[Annotated[list[Whole], BeforeValidator(as_list), Field(min_length=1, max_length=3)] | None]
    pixel_range: Recipe[tuple[float, float] | None]
    max_unreadable: Operational[Whole]
    workers: Placement[Whole | None]

    @property
    def fold_count(self) -> int | None:
        """None without cross-validation, which either of its two keys turns on."""
        return _USUAL_FOLDS if self.folds is None and self.fold is not None else self.folds

    @model_validator(mode="after")
    def _fold_exists(self) -> Self:
        if self.fold and self.fold_count and self.fold >= self.fold_count:
            raise ValueError(
                f"data.fold={self.fold} is not among {self.fold_count} folds, which count from 0. Lower it, or raise "
                "data.folds"
            )
        return self

    @model_validator(mode="after")
    def _root_or_sources(self) -> Self:
        if self.root and self.sources:
            raise ValueError("data.root and data.sources are both set; set data.root=null or data.sources=[]")
        return self

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError("data.pixel_range is [black, white]; make its second value the larger")
        return self
