from detfit.distributed.memory_usage import MB

__all__ = ["MB"]
