"""What the schema is built from: the kinds of key, the types of value, and the bases of its sections."""

import enum
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
)

from detfit.redaction import redact_url

_TARGET_KEYS = ("_args_", "_partial_", "_object_", "_convert_", "_recursive_")


class Kind(enum.Enum):
    """What a resume does with a key."""

    RECIPE = "stored, and may not change"
    OPERATIONAL = "inherited, and may change"
    PLACEMENT = "never inherited"


T = TypeVar("T")
Recipe = Annotated[T, Kind.RECIPE]
Operational = Annotated[T, Kind.OPERATIONAL]
Placement = Annotated[T, Kind.PLACEMENT]


def _local(path: str) -> str:
    if re.match(r"[A-Za-z][\w+.-]+:/", path):  # a Path has lost the second slash
        raise ValueError(f"{path} is a URL, and detfit works on local files. Give a local or mounted path")
    return path


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _url_or_absolute(location: str) -> str:
    if (address := location.partition("?")[0]) != redact_url(address):
        raise ValueError(f"{location} holds a password. Put the credentials in the environment")
    return location if "://" in location else _absolute(_local(location))


def as_list(value: object) -> object:
    return [value] if isinstance(value, str | int) else value


Count = Annotated[int, Field(ge=1, strict=True)]
Whole = Annotated[int, Field(ge=0, strict=True)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=32, le=16384)]
Names = Annotated[list[str], BeforeValidator(as_list), Field(min_length=1)]
Local = Annotated[str, AfterValidator(_local)]
Location = Annotated[Local, Field(min_length=1), AfterValidator(_absolute)]
"""Absolute, so that a resume works from any folder; a string, so that checkpoints load with `weights_only`."""
Stored = Annotated[str, Field(min_length=1), AfterValidator(_url_or_absolute)]
"""A location or a URL."""


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, serialize_by_alias=True
    )


class Target(Section):
    """A user's own class or function. The keys that the schema does not know are its arguments."""

    model_config = ConfigDict(extra="allow")
    target: Recipe[str] = Field(alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in self._extra.items() if name not in _TARGET_KEYS}

    @property
    def positional(self) -> list[Any]:
        return list(self._extra.get("_args_", ()))

    @property
    def is_partial(self) -> bool:
        return bool(self._extra.get("_partial_"))

    @property
    def object_key(self) -> str | None:
        """Set if this stands for an object that was given from Python."""
        return self._extra.get("_object_")

    @property
    def _extra(self) -> dict[str, Any]:
        return self.model_extra or {}
