from detfit.distributed.memory import MemoryMonitor

__all__ = ["MemoryMonitor"]
