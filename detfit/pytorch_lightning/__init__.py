"""detfit's plugins for code that imports `pytorch_lightning`. Importing this registers `strategy="safe_ddp"`."""

from pytorch_lightning import Callback
from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry

from detfit.plugins.coco_ap import CocoAP
from detfit.plugins.loader import GlobalBatchLoader
from detfit.plugins.memory_guard import MemoryGuardMixin
from detfit.plugins.strategy import SafeDDPMixin

__all__ = ["CocoAP", "GlobalBatchLoader", "MemoryGuard", "SafeDDP"]


class SafeDDP(SafeDDPMixin, DDPStrategy):
    __doc__ = SafeDDPMixin.__doc__


class MemoryGuard(MemoryGuardMixin, Callback):
    __doc__ = MemoryGuardMixin.__doc__


SafeDDP.register_strategies(StrategyRegistry)
