"""Reading many files at once. Decoders and the file system both work without the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from detfit.images.decoding import MAX_PIXELS
from detfit.messages import progress_bar

_MOST_THREADS = 16
_FILES_FOR_A_BAR = 500

T = TypeVar("T")
R = TypeVar("R")


def read_all(read: Callable[[T], R], files: Sequence[T], description: str, largest_pixels: int = 1) -> list[R]:
    """In order. The pictures that are decoded at one time have no more pixels together than one may have."""
    threads = max(1, min(_MOST_THREADS, (os.cpu_count() or 1) + 4, MAX_PIXELS // largest_pixels))
    results = []
    bar = progress_bar(description, len(files), "file", shown=len(files) >= _FILES_FOR_A_BAR)
    with bar, ThreadPoolExecutor(threads) as pool:
        for result in pool.map(read, files):  # which cancels the rest after an error or Ctrl-C
            results.append(result)
            bar.update()
    return results
