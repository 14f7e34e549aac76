"""What the harness's fork server does once, so that the commands forked from it need not."""

import gc
import pickle
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import TextIO

from omegaconf import DictConfig, OmegaConf
from PIL import Image

from detfit.config.compose import compose
from detfit.garbage import collector_paused

MODULES = (
    "detfit.cli",
    "detfit.api",
    "detfit.jobs.check",
    "detfit.jobs.evaluate",
    "detfit.jobs.predict",
    "detfit.jobs.train",
    "detfit.models.onnx_check",
    "detfit.models.transformers.adapter",
    "s3fs",  # Lightning imports it in every fit, to see whether a folder is a bucket
    "torch.distributed.algorithms.ddp_comm_hooks",
)

_load = OmegaConf.load


@cache
def _parsed(path: str, _text: str) -> bytes:
    return pickle.dumps(_load(path))


def _load_parsing_once(file: TextIO) -> DictConfig:
    """Hydra parses the same files for every command, which is a third of its time."""
    return pickle.loads(_parsed(file.name, file.read()))


with collector_paused():
    for name in MODULES:
        with suppress(ImportError):  # an extra
            import_module(name)
    from detfit.datasets.formats.documents import encoding_of
    from detfit.doctor.trials import TINY
    from detfit.report.page import TEMPLATES

    OmegaConf.load = _load_parsing_once
    compose(TINY)
    Image.init()
    encoding_of(b"{}")
    TEMPLATES.get_template("page.html")
    gc.freeze()  # a collection in a fork would touch, and so copy, every object
