"""A user's own dataset."""

from detfit.config.schema import Target
from detfit.data.formats.draft import Draft


def read(target: Target, split: str) -> Draft:
    raise NotImplementedError
