"""The guarantees as stock Lightning parts, for any LightningModule. Importing this registers `strategy="safe_ddp"`."""

from lightning.pytorch.strategies import StrategyRegistry

from detfit.lightning.coco_ap import CocoAP
from detfit.lightning.loader import GlobalBatchLoader
from detfit.lightning.memory import MemoryGuard
from detfit.lightning.strategy import SafeDDP

__all__ = ["CocoAP", "GlobalBatchLoader", "MemoryGuard", "SafeDDP"]

SafeDDP.register_strategies(StrategyRegistry)
