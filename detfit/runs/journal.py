"""What an unfinished `predict` has done so far, on disk."""

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Self

from detfit.errors import UserError
from detfit.messages import listing
from detfit.storage import atomic_write, write_json

JOURNAL = "unfinished"
_HEADER = "job.json"

Record = dict[str, Any]


@dataclass(frozen=True)
class Journal:
    """A record for each image, in a file for each chunk of images.

    A chunk's file is whole or absent, and says nothing of who wrote it. So any number of ranks can fill in the rest.
    """

    folder: Path
    chunk_size: int

    @staticmethod
    def is_in(run_dir: Path) -> bool:
        return (run_dir / JOURNAL / _HEADER).exists()

    @classmethod
    def open(cls, run_dir: Path, job: dict[str, Any], chunk_size: int) -> Self:
        """Begin, or go on with the stored chunk size. `job` is whatever the records depend on, by name."""
        folder = run_dir / JOURNAL
        if cls.is_in(run_dir) and any(folder.glob("*.jsonl")):
            header = json.loads((folder / _HEADER).read_text())
            if different := [key for key in job if job[key] != header["job"].get(key, job[key])]:
                raise UserError(
                    f"{run_dir} holds an unfinished predict that differs in {listing(different)}. Repeat its command "
                    "to finish it, or choose another run_dir."
                )
            return cls(folder, header["chunk_size"])
        folder.mkdir(exist_ok=True)
        write_json(folder / _HEADER, {"job": job, "chunk_size": chunk_size})
        return cls(folder, chunk_size)

    def has(self, chunk: int) -> bool:
        return self._path(chunk).exists()

    def write(self, chunk: int, records: Sequence[Record]) -> None:
        with atomic_write(self._path(chunk)) as file:
            file.writelines(json.dumps(record).encode() + b"\n" for record in records)

    def __iter__(self) -> Iterator[Record]:
        """Up to the first chunk that is missing."""
        for chunk in takewhile(self.has, count()):
            yield from map(json.loads, self._path(chunk).read_bytes().splitlines())

    def __getitem__(self, position: int) -> Record:
        chunk, line = divmod(position, self.chunk_size)
        return json.loads(self._path(chunk).read_bytes().splitlines()[line])

    def remove(self) -> None:
        (self.folder / _HEADER).unlink()  # first, so that a kill cannot leave what looks like work to go on with
        shutil.rmtree(self.folder)

    def _path(self, chunk: int) -> Path:
        return self.folder / f"{chunk:07}.jsonl"
