"""What the harness's fork server imports, so that the commands forked from it need not."""

import gc
from contextlib import suppress
from importlib import import_module

from PIL import Image

from detfit.config.compose import compose
from detfit.garbage import collector_paused

with collector_paused():
    for name in ("cli", "api", "commands.check", "models.transformers.adapter"):
        with suppress(ImportError):  # an extra
            import_module(f"detfit.{name}")
    Image.init()
    compose([])  # Hydra's first call looks for plugins
    gc.freeze()  # a collection in a fork would touch, and so copy, every object
