"""The statistics of `compare`: one score for a group of runs, and its paired difference from another group's."""

from collections.abc import Collection, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from detfit.tasks.evaluation import Difference, Evaluation, Values, draw_counts, interval


class Measured(NamedTuple):
    """One headline score on the compared images."""

    score: float
    resampled: np.ndarray  # for each of `draw_counts`' resamples, or NaN
    by_class: Values


def measure(evaluation: Evaluation, shared: Collection[str], known: Collection[str]) -> dict[str, Measured]:
    """By headline, over the `shared` classes. A class that the model does not know has no score."""
    measured, images = {}, len(evaluation.images)
    for headline, metric in evaluation.headlines.items():
        if (score := evaluation.score(headline, shared)) is None:
            continue
        # One image's resamples are all alike, which would look like certainty.
        resampled = evaluation.resampled(headline, shared, draw_counts(images)) if images > 1 else np.full(1, np.nan)
        by_class = {name: value if name in known else None for name, value in evaluation.by_class[metric].items()}
        measured[headline] = Measured(score, resampled, by_class)
    return measured


def average(repeats: Sequence[Measured], seed: int) -> Measured:
    """Each resample draws the repeats anew too, so that an interval covers the luck of the training seed.

    Groups share the resamples of the images, but not these draws: give each its own `seed`.
    """
    values = np.stack([repeat.resampled for repeat in repeats])
    drawn = np.random.default_rng(seed).integers(len(repeats), size=values.shape)
    by_class: dict[str, float | None] = {}
    for name in repeats[0].by_class:
        scores = [score for repeat in repeats if (score := repeat.by_class[name]) is not None]
        by_class[name] = fmean(scores) if scores else None
    resampled = np.take_along_axis(values, drawn, axis=0).mean(axis=0)
    return Measured(fmean(repeat.score for repeat in repeats), resampled, by_class)


def difference(own: Measured, baseline: Measured) -> Difference | None:
    """None without an interval."""
    if (bounds := interval(own.resampled - baseline.resampled)) is None:
        return None
    return Difference(baseline.score, own.score - baseline.score, bounds, not bounds[0] <= 0 <= bounds[1])
