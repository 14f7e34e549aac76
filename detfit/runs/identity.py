"""A run's identity, and the one question that is asked before anything is written, pulled or pushed."""

import hashlib
import json
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import msgspec

from detfit.errors import UserError
from detfit.messages import listing

IDENTITY = "run.json"  # in a run folder and in its mirror
_ID_LENGTH = 16


@dataclass(frozen=True)
class Identity:
    """Made when a run starts, and kept through resumes and moves. `parent` is the run that it was branched from."""

    id: str
    parent: str | None

    @classmethod
    def new(cls, parent: str | None = None) -> "Identity":
        return cls(uuid.uuid4().hex[:_ID_LENGTH], parent)

    @classmethod
    def derived_from(cls, facts: Any) -> "Identity":
        """For a run that was stored without one. The same facts give the same id."""
        return cls(hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:_ID_LENGTH], None)

    @classmethod
    def from_json(cls, content: bytes) -> "Identity | None":
        """None for any other file of that name."""
        try:
            return msgspec.json.decode(content, type=cls)
        except msgspec.DecodeError:
            return None

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"


class Contents(NamedTuple):
    """What a folder, a mirror or a file name holds: a run, or else the files that are in a writer's way."""

    run: Identity | None = None
    files: Sequence[str] = ()


def require_empty_or_own(place: object, found: Contents, run: Identity | None, remedy: str) -> None:
    """Refuse a place that is someone else's. `run` is the writer, or None for a command that is no run."""
    if found.run is not None:
        if run is None or run.id != found.run.id:
            writer = f"run {run.id}" if run else "this command"
            raise UserError(f"{place} already holds a run, {found.run.id}, which {writer} would overwrite. {remedy}")
    elif found.files:
        raise UserError(f"{place} already holds results or other files ({listing(found.files, 3)}). {remedy}")
