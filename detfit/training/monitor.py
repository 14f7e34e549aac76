"""Which way the monitored value improves."""

import re

from detfit.config.schema import Config
from detfit.config.targets import class_of
from detfit.tasks.task import task_of

_LOSS = re.compile(r"loss(es)?(?![a-z])", re.IGNORECASE)


def is_maximised(config: Config) -> bool:
    """Under `val.mode=auto` the metric decides. The name of a class or a source after it plays no part."""
    if config.val.mode != "auto":
        return config.val.mode == "max"
    if config.monitor.rpartition("/")[2] in task_of(config).metric_names:
        return True
    scope, _, name = config.monitor.partition("/")
    metric = name.partition("/")[0]
    if own := config.val.metrics.get(metric):
        declared = getattr(class_of(own), "higher_is_better", None)  # as torchmetrics' classes have it
        if declared is not None:
            return bool(declared)
    return not _LOSS.search(f"{scope}/{metric}")
