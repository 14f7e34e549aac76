"""Every config key with its type and its kind. The defaults are in the YAML files."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    PrivateAttr,
    StrictInt,
    Tag,
    model_validator,
)

from detfit.config.data import Data, MaskFormat
from detfit.config.fields import (
    Count,
    Fraction,
    Kind,
    Location,
    NonNegative,
    Operational,
    Placement,
    Positive,
    Recipe,
    Section,
    Side,
    Stored,
    Target,
    Whole,
    as_list,
)
from detfit.config.secrets import hide_secrets
from detfit.redaction import redact_url

OWN_BACKBONE = "This model brings its own backbone, which can only be frozen. Remove the other backbone settings"
_BUCKETS_TO_COMPILE = 6
_AUTO_PASS_SIZE = 4


def _as_url(location: str) -> str:
    if redact_url(location) != location:
        raise ValueError(f"{location} holds a secret, which would be stored. Put the credentials in the environment")
    return location if "://" in location else f"file://{location}"


def _variant(value: Any) -> str | None:
    fields = value.model_dump() if isinstance(value, BaseModel) else value
    if not isinstance(fields, dict):
        return None
    return "custom" if "_target_" in fields else fields.get("kind")


_BY_KIND = Discriminator(
    _variant,
    custom_error_type="kind",
    custom_error_message="choose one of the group's options (--help lists them), or give a _target_",
)


class Freezing(Section):
    freeze: Recipe[Annotated[list[StrictInt | str], BeforeValidator(as_list)]]
    unfreeze_at: Recipe[Count | None]


class TimmBackbone(Freezing):
    kind: Recipe[Literal["timm"]]
    name: Recipe[str]
    pretrained: Recipe[bool]
    weights: Operational[Location | None]
    drop_path: Recipe[Annotated[float, Field(ge=0, lt=1)]]


class BuiltinBackbone(Freezing):
    kind: Recipe[Literal["builtin"]]

    @model_validator(mode="before")
    @classmethod
    def _only_freezing(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.keys() & (TimmBackbone.model_fields.keys() - cls.model_fields.keys()):
            raise ValueError(OWN_BACKBONE)
        return values


class CustomBackbone(Freezing, Target):
    @model_validator(mode="before")
    @classmethod
    def _without_timm_keys(cls, values: Any) -> Any:
        """`+backbone._target_=...` lands on top of the default group, whose keys are not meant for the user's class."""
        if isinstance(values, dict) and values.get("kind") == "timm":
            timm_keys = TimmBackbone.model_fields.keys() - Freezing.model_fields.keys()
            return {name: value for name, value in values.items() if name not in timm_keys}
        return values


class ImageRule(Section):
    task: ClassVar[str | None] = "instances"  # that it serves; None for any

    masks: Recipe[bool]
    resize: Recipe[Literal["longest", "shortest", "stretch"] | None]
    default_size: Recipe[Side | None]
    max_detections: Recipe[Count | None]

    @property
    def brings_backbone(self) -> bool:
        return False


class RcnnModel(ImageRule):
    kind: Literal["rcnn"]
    coco: bool
    weights: Operational[Location | None]
    norm: Literal["group", "layer", "batch"]
    aligned_rois: bool
    fpn_channels: Count
    anchor_scale: Positive
    anchor_ratios: tuple[Positive, Positive, Positive]
    anchor_positive_iou: Annotated[float, Field(ge=0.3, le=1)]
    rpn_convs: Count
    anchors_per_image: Count
    proposals: Count
    test_proposals: Count
    rois_per_image: Annotated[int, Field(ge=4)]
    roi_samples: Count
    box_convs: Whole
    box_layers: Annotated[list[Count], Field(min_length=1)]
    refine_boxes: bool
    box_voting: bool
    mask_channels: Count
    mask_convs: Count
    mask_rois_per_image: Count
    score_threshold: Fraction
    nms_threshold: Fraction

    @property
    def brings_backbone(self) -> bool:
        return self.coco


class TransformersModel(ImageRule):
    kind: Literal["transformers"]
    name: str
    queries: Count | None
    auxiliary_loss: bool
    score_threshold: Fraction

    @property
    def brings_backbone(self) -> bool:
        return True


class TorchvisionModel(ImageRule):
    kind: Literal["torchvision"]
    name: str
    pretrained: bool
    weights: Operational[Location | None]
    score_threshold: Fraction
    arguments: dict[str, Any]

    @model_validator(mode="before")
    @classmethod
    def _masks_by_name(cls, values: Any) -> Any:
        is_open = isinstance(values, dict) and values.get("masks") is None
        return values | {"masks": str(values.get("name")).lower().startswith("maskrcnn")} if is_open else values

    @property
    def brings_backbone(self) -> bool:
        return True


class SegmenterModel(ImageRule):
    task = "semantic"

    kind: Literal["segmenter"]
    channels: Count


class SmpModel(ImageRule):
    task = "semantic"

    kind: Literal["smp"]
    name: str
    encoder: str
    encoder_weights: str | None
    arguments: dict[str, Any]

    @property
    def brings_backbone(self) -> bool:
        return True


class CustomModel(ImageRule, Target):
    task = None

    @model_validator(mode="before")
    @classmethod
    def _without_segmenter_keys(cls, values: Any) -> Any:
        """`+model._target_=...` lands on top of the experiment's model, whose keys are not for the user's class."""
        if isinstance(values, dict) and values.get("kind") == "segmenter":
            return {
                name: value
                for name, value in values.items()
                if name != "kind" and (name, value) != ("channels", "auto")
            }
        return values


def _as_targets(value: object) -> object:
    """One, several by name, or a list."""
    if isinstance(value, dict):
        return [value] if "_target_" in value else list(value.values())
    return value or []


class Augment(Section):
    flip: Fraction
    flip_pairs: list[tuple[str, str]]
    scale: tuple[Positive, Annotated[float, Field(gt=0, le=8)]]
    crop: Annotated[float, Field(gt=0, le=1)] | None
    crop_at_object: Fraction
    colour: Annotated[float, Field(ge=0, lt=1)]
    copy_paste: Fraction
    mosaic: Fraction
    vflip: Fraction
    quarter_turns: bool
    rotation: Annotated[float, Field(ge=0, le=180)]
    blur: Fraction
    transforms: Annotated[list[Target], BeforeValidator(_as_targets)]

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.scale[0] > self.scale[1]:
            raise ValueError("augment.scale is [smallest, largest]; swap its two values")
        return self


class Tiles(Section):
    size: Side | None
    overlap: Annotated[float, Field(ge=0.05, le=0.5)]
    whole_image: Annotated[float, Field(ge=0, lt=1)]


class OptimSettings(Section):
    lr: Positive
    backbone_lr_scale: NonNegative
    layer_decay: Annotated[float, Field(gt=0, le=1)]
    weight_decay: NonNegative
    momentum: Annotated[float, Field(ge=0, lt=1)]
    warmup_steps: Whole
    final_lr_scale: Fraction
    clip_norm: Positive | None
    schedule: Literal["cosine", "linear", "step", "constant"] | Target
    milestones: list[Fraction]


class NamedOptim(OptimSettings):
    name: str


class CustomOptim(OptimSettings, Target):
    @model_validator(mode="before")
    @classmethod
    def _without_name(cls, values: Any) -> Any:
        return {key: value for key, value in values.items() if key != "name"} if isinstance(values, dict) else values


class Ema(Section):
    decay: Annotated[float, Field(gt=0, lt=1)] | None


Engine = Literal["hotcoco", "pycocotools"]


class Val(Section):
    every_epochs: Recipe[Count]
    every_steps: Recipe[Count | None]
    at_start: Recipe[bool]
    loss: Operational[bool]
    metrics: Operational[dict[str, Target | None]]
    monitor: Recipe[str | None]
    mode: Recipe[Literal["auto", "max", "min"]]
    patience: Recipe[Count | None]
    engine: Operational[Engine]


def _long_precision(value: object) -> object:
    short = {"32": "32-true", "16": "16-mixed", "fp16": "16-mixed", "bf16": "bf16-mixed"}
    return short.get(str(value), value)


Precision = Literal["auto", "32-true", "bf16-mixed", "16-mixed"]
Batches = Whole | Annotated[float, Field(ge=0, le=1, strict=True)]
"""As in Lightning: a whole number counts batches, and a float is a share of them."""


def _duration(value: object) -> object:
    if isinstance(value, str) and not re.fullmatch(r"\d+(:\d+){3}", value):
        raise ValueError(f"{value} is no duration. Write DD:HH:MM:SS, such as 00:12:00:00, or {{hours: 12}}")
    if not re.search("[1-9]", str(value)):
        raise ValueError(f"{value} leaves no time for a step. Make trainer.max_time longer, or null for no limit")
    return value


Duration = Annotated[str | dict[Literal["days", "hours", "minutes", "seconds"], Whole], BeforeValidator(_duration)]


class Trainer(Section):
    accelerator: Placement[Literal["auto", "cpu", "cuda", "gpu"]]
    devices: Placement[Count | Literal["auto", -1] | Annotated[list[Whole], Field(min_length=1)]]
    num_nodes: Placement[Count | Literal["auto"]]
    precision: Operational[Annotated[Precision, BeforeValidator(_long_precision)]]
    fast_dev_run: Placement[Annotated[int, Field(ge=0)]]
    limit_train_batches: Recipe[Batches | None]
    limit_val_batches: Recipe[Batches | None]
    overfit_batches: Recipe[Batches]
    max_time: Placement[Duration | None]
    profiler: Placement[Literal["simple", "advanced", "pytorch"] | Target | None]
    detect_anomaly: Placement[bool]


class Save(Section):
    every_steps: Count | None
    every_minutes: Positive | None
    keep: Count
    mirror: Annotated[Stored, AfterValidator(_as_url)] | None


class Guards(Section):
    restarts: Whole
    hang_seconds: Annotated[float, Field(ge=1)]
    outage_seconds: NonNegative
    checksum_every_steps: Count
    max_nonfinite_steps: Count
    memory_every_seconds: NonNegative
    memory_fraction: Annotated[float, Field(gt=0, le=1)]
    memory_limit_mb: Positive | None


class BuiltinLogger(Section):
    kind: Literal["tensorboard", "csv", "none"]


class MlflowLogger(Section):
    kind: Literal["mlflow"]
    experiment: str
    tracking_uri: str | None


class WeightsAndBiasesLogger(Section):
    kind: Literal["wandb"]
    project: str
    entity: str | None
    offline: bool


Backbone = Annotated[
    Annotated[TimmBackbone, Tag("timm")]
    | Annotated[BuiltinBackbone, Tag("builtin")]
    | Annotated[CustomBackbone, Tag("custom")],
    _BY_KIND,
]
Model = Annotated[
    Annotated[RcnnModel, Tag("rcnn")]
    | Annotated[TransformersModel, Tag("transformers")]
    | Annotated[TorchvisionModel, Tag("torchvision")]
    | Annotated[SegmenterModel, Tag("segmenter")]
    | Annotated[SmpModel, Tag("smp")]
    | Annotated[CustomModel, Tag("custom")],
    _BY_KIND,
]
Optim = Annotated[
    Annotated[NamedOptim, Tag("named")] | Annotated[CustomOptim, Tag("custom")],
    Discriminator(lambda value: "custom" if _variant(value) == "custom" else "named"),
]
Logger = Annotated[
    Annotated[BuiltinLogger, Tag("builtin")]
    | Annotated[MlflowLogger, Tag("mlflow")]
    | Annotated[WeightsAndBiasesLogger, Tag("wandb")]
    | Annotated[Target, Tag("custom")],
    Discriminator(lambda value: _variant(value) if _variant(value) in ("custom", "mlflow", "wandb") else "builtin"),
]


class Config(Section):
    task: Recipe[Literal["instances", "semantic"]]
    seed: Recipe[Annotated[int, Field(ge=0, lt=2**32)]]
    size: Recipe[Literal["small", "medium", "large"]]
    epochs: Recipe[Count]
    batch_size: Recipe[Count]
    micro_batch_size: Operational[Count | Literal["auto"]]
    loss_group_size: Recipe[Count | None]
    image_size: Recipe[Side | None]
    exact: Recipe[bool]
    batch_norm: Recipe[Literal["frozen", "live"]]
    gradient_checkpointing: Operational[bool]
    compile: Operational[bool]
    size_buckets: Recipe[Annotated[int, Field(ge=1, le=32, strict=True)] | None]

    tiles: Recipe[Tiles]
    data: Data
    model: Recipe[Model]
    backbone: Recipe[Backbone]
    augment: Recipe[Augment]
    optim: Recipe[Optim]
    ema: Recipe[Ema]
    val: Val
    trainer: Trainer
    save: Operational[Save]
    guards: Operational[Guards]
    logger: Operational[Logger]
    callbacks: Operational[dict[str, Target | None]]

    run_dir: Placement[Location | None]
    resume: Placement[Literal["auto"] | Stored | None] = Field(union_mode="left_to_right")
    init_from: Operational[Stored | None]
    init_classes: Recipe[list[tuple[str, str | None]]]
    stop_at_step: Placement[Count | None]
    allow_data_change: Placement[bool]
    trust_code: Placement[bool]
    config_dir: Operational[Location | None]

    # By key, what is stored in place of a value that came from the environment.
    _interpolations: dict[str, str] = PrivateAttr(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _settle_buckets(cls, values: Any) -> Any:
        """Padding is part of the recipe, so a resume that changes `compile` keeps what this gave at the start."""
        if isinstance(values, dict) and values.get("size_buckets") == "auto":
            return values | {"size_buckets": _BUCKETS_TO_COMPILE if values.get("compile") else None}
        return values

    @model_validator(mode="before")
    @classmethod
    def _settle_passes(cls, values: Any) -> Any:
        """Under `exact`, the images that share a pass are part of the recipe."""
        is_open = isinstance(values, dict) and values.get("exact") and values.get("micro_batch_size") == "auto"
        return values | {"micro_batch_size": _AUTO_PASS_SIZE} if is_open else values

    @model_validator(mode="after")
    def _parts_fit_together(self) -> Self:
        model, hub_model = self.model, isinstance(self.model, TransformersModel)
        if model.task not in (None, self.task):
            raise ValueError(
                f"This model is for task={model.task}, and the run has task={self.task}. Choose another model, or "
                "another experiment"
            )
        if model.brings_backbone and not isinstance(self.backbone, BuiltinBackbone):
            raise ValueError(OWN_BACKBONE)
        if not hub_model and None in (model.resize, model.default_size):
            raise ValueError("model.resize and model.default_size can be null only for a hub model. Give them values")
        if self.exact and self.batch_norm == "live":
            raise ValueError("batch_norm=live makes the result depend on the rank count. Remove it, or exact=true")
        drops_paths = isinstance(self.backbone, TimmBackbone) and self.backbone.drop_path > 0
        if self.loss_group_size is None and (hub_model or drops_paths or isinstance(model, TorchvisionModel)):
            raise ValueError("This model's loss or stochastic depth pools over images. Set loss_group_size, such as 2")
        return self

    def plain(self) -> dict[str, Any]:
        """As nested dicts and lists, without secrets: the form that is printed, stored and sent to loggers."""
        return hide_secrets(self.model_dump(mode="json"), self._interpolations)

    @property
    def interpolations(self) -> dict[str, str]:
        return dict(self._interpolations)

    def storing(self, interpolations: dict[str, str]) -> Self:
        """A copy whose `plain` form has these in place of their keys' values."""
        copy = self.model_copy()
        copy._interpolations = interpolations
        return copy

    @property
    def mask_format(self) -> MaskFormat:
        """How a picture of masks is read. It is here, and not in the task, because `convert` does without torch."""
        return "masks" if self.task == "instances" else "class_masks"

    @property
    def pass_size(self) -> int:
        """The most images in a forward pass."""
        return _AUTO_PASS_SIZE if self.micro_batch_size == "auto" else self.micro_batch_size

    @property
    def monitor(self) -> str:
        """The logged name that decides which checkpoint is the best."""
        name = self.val.monitor or ("segm_ap" if self.model.masks else "bbox_ap")
        return f"val/{name}" if name.startswith(("bbox_", "segm_", "best_f1")) or name in self.val.metrics else name

    @property
    def validates_loss(self) -> bool:
        return self.val.loss or self.monitor.startswith("val/loss")

    def kind_of(self, key: str) -> Kind:
        """The innermost mark on the way to a dotted key."""
        if self.exact and key in ("micro_batch_size", "trainer.precision", "compile"):
            return Kind.RECIPE
        kinds: list[Kind] = []
        section: object = self
        for name in key.split("."):
            if not isinstance(section, BaseModel) or name not in type(section).model_fields:
                break
            kinds += [mark for mark in type(section).model_fields[name].metadata if isinstance(mark, Kind)]
            section = getattr(section, name)
        return kinds[-1]
