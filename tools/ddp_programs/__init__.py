"""The programs of compare_ddp.py, in one module for each kind."""

from ddp_programs import arguments, backward, communication, detection, logs, samples
from ddp_programs.parts import PROGRAMS, Program, Side

__all__ = ["PROGRAMS", "Program", "Side", "arguments", "backward", "communication", "detection", "logs", "samples"]
