"""Reading for a run, whose result must not depend on what happened to be within reach."""

from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from detfit.errors import DetfitError, OutageError, first_line, is_out_of_memory, is_outage
from detfit.loading.augment import TransformParams
from detfit.loading.samples import SampleReader
from detfit.structures.batches import Sample


class StrictReader(SampleReader):
    """Only a damaged file is unreadable, and so skipped. One that cannot be reached raises `OutageError`."""

    def image(self, position: int, longest: int = 0) -> Image.Image:
        with self._naming_failures(position):
            return super().image(position, longest)

    def sample(self, position: int, transform: TransformParams, seed: int = 0) -> Sample:
        with self._naming_failures(position):
            return super().sample(position, transform, seed)

    @contextmanager
    def _naming_failures(self, position: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause, name = error.__cause__ or error, self.split.name(position)
            if is_outage(cause):
                raise OutageError(
                    f"Cannot read {name}: {cause.strerror or first_line(cause)}. It was there at the start, so its "
                    "disk or server may be away."
                ) from None
            if is_out_of_memory(cause):
                raise DetfitError(
                    f"Memory ran out while reading {name}. Lower data.workers, or scale that image down."
                ) from None
            raise
