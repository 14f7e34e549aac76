"""Lightning's flags for trial runs. They choose images, not a rank's batches, so any rank count gives the same."""

from dataclasses import replace

import numpy as np

from detfit.config.schema import BuiltinLogger, Config, Trainer
from detfit.datasets.dataset import Dataset
from detfit.datasets.index import Split


def as_dev_run(config: Config) -> Config:
    """Under `trainer.fast_dev_run`, one short epoch that no logger or mirror hears of."""
    if not (batches := config.trainer.fast_dev_run):
        return config
    trainer = config.trainer.model_copy(update={"limit_train_batches": batches, "limit_val_batches": batches})
    unheard = {"logger": BuiltinLogger(kind="none"), "save": config.save.model_copy(update={"mirror": None})}
    return config.model_copy(update={"epochs": 1, "trainer": trainer} | unheard)


def limited_data(dataset: Dataset, settings: Trainer, batch_size: int) -> Dataset:
    splits = dict(dataset.splits)
    if settings.overfit_batches:
        splits["val"] = splits["train"] = _some(splits["train"], settings.overfit_batches, batch_size)
    if settings.limit_val_batches:
        splits["val"] = _some(splits["val"], settings.limit_val_batches, batch_size)
    return replace(dataset, splits=splits)


def limited_steps(steps: int, limit: float | None) -> int:
    """An epoch is then the beginning of its shuffle."""
    return steps if limit is None else max(1, min(steps, limit if isinstance(limit, int) else int(limit * steps)))


def _some(split: Split, limit: float, batch_size: int) -> Split:
    """Spread over the split, which is often sorted by class or source. The first image has objects."""
    count = limited_steps(len(split), limit * batch_size if isinstance(limit, int) else limit)
    keep, first = np.zeros(len(split), bool), split.objects_per_image().astype(bool).argmax()
    keep[(first + np.arange(count) * len(split) // count) % len(split)] = True
    if len(np.unique(split.images.sources[keep])) < len(split.sources):  # an epoch draws from every source
        keep[np.unique(split.images.sources, return_index=True)[1]] = True
    return split.keep_images(keep)
