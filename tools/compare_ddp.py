"""Runs small Lightning programs on one device, under stock DDP and under `SafeDDP`: compare_ddp.py [KIND or NAME ...].

Each program in ddp_programs/ says whose result `SafeDDP` has to give. This needs only what `SafeDDP` itself needs, so
it also runs beside older versions of torch and Lightning. LIGHTNING=pytorch_lightning chooses that package.
"""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from ddp_programs import PROGRAMS, Program, Side

PATIENCE_SECONDS = 40


def outcome(program: Program, side: Side) -> object:
    """Rank 0's result, or how a rank failed. Every rank runs the whole program, as under torchrun."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fork, results = multiprocessing.get_context("fork"), {}
    receiver, sender = fork.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [None] if program.forks else range(side.ranks)
        processes = [fork.Process(target=_run, args=(program, side, rank, port, folder, sender)) for rank in ranks]
        for process in processes:
            process.start()
        sender.close()
        try:
            while len(results) < len(processes):
                if not receiver.poll(PATIENCE_SECONDS):
                    return "hangs"
                rank, results[rank] = receiver.recv()
                if isinstance(results[rank], Failure):
                    return results[rank]
        except EOFError:
            return "dies"
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.join()
    return results[ranks[0]]


class Failure(str):
    """The type of an exception, and its message."""


def _run(program: Program, side: Side, rank: int | None, port: int, folder: str, sender: Connection) -> None:
    os.setsid()
    os.chdir(folder)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", HOME=folder)
    os.environ.update(CUDA_VISIBLE_DEVICES="", **{} if rank is None else {"LOCAL_RANK": str(rank)})
    torch.set_num_threads(1)
    if not os.environ.get("VERBOSE"):
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        sender.send((rank, _plain(program.function(side))))
    except BaseException as error:
        sender.send((rank, Failure(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")))
    sender.close()
    time.sleep(2 * PATIENCE_SECONDS)  # a rank that left early would break the others' collectives


def _plain(value: object) -> object:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def agree(first: object, second: object) -> bool:
    if isinstance(first, Failure) and isinstance(second, Failure):
        return first.partition(":")[0] == second.partition(":")[0]
    try:
        torch.testing.assert_close(first, second, rtol=0, atol=1e-5, check_dtype=False)
    except (AssertionError, TypeError):
        return False
    return True


def main(chosen: list[str]) -> None:
    programs = [program for program in PROGRAMS if not chosen or {program.kind, program.name} & set(chosen)]
    wrong, broken = [], []
    for program in programs:
        sides = [Side("one device", 1), Side("stock", program.ranks), Side("SafeDDP", program.ranks)]
        # Where stock's fault is a hang, waiting for it would only take time.
        results = {side.name: outcome(program, side) for side in sides if side.name != program.hangs_under}
        expected = results[program.like]
        if isinstance(expected, str) != program.raises:  # as some are on an old torch or torchmetrics
            broken.append(program.name)
            verdict = "BROKEN without SafeDDP"
        elif agree(results["SafeDDP"], expected):
            verdict = f"as {program.like}"
        else:
            wrong.append(program.name)
            verdict = "WRONG"
        print(program.name, *(f"{name}: {result}" for name, result in results.items()), verdict, sep=" | ", flush=True)
    print(f"{len(programs)} programs. Wrong: {wrong}. Broken without SafeDDP: {broken}.")
    sys.exit(1 if wrong or not programs else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
