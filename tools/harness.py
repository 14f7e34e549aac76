"""Runs detfit's command line in real processes, for the tools and the tests.

Each command is forked from a server that has imported torch already, which saves seconds a run.
"""

import multiprocessing
import os
import pkgutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from detfit.doctor.comparing import checkpoint, differences, distance, rows  # noqa: F401 (for the tools and the tests)
from detfit.doctor.trials import TINY  # noqa: F401

WITH_FAULTS = ("--config-dir", str(Path(__file__).parent))

# The fork server does not get this process's import path.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]))
_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["preload"])


@dataclass(frozen=True)
class Outcome:
    code: int
    output: str
    seconds: float


class Command:
    """A running command, in a process group of its own. Leaving the `with` block kills whatever is left of it.

    As in an ordinary shell, no variable sets a thread count. `threads` stands in for the machine's cores. `main` is
    the function that gets the arguments. With `spawn`, ranks start afresh as they do on a GPU, and are not forked.
    """

    always_spawn = False

    def __init__(
        self,
        *arguments: object,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        threads: int = 1,
        main: str = "detfit.cli:main",
        spawn: bool = False,
    ) -> None:
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115 (closed by __exit__)
        environment = {"CUDA_VISIBLE_DEVICES": "", **bare_environment(), **(env or {})}
        options = environment, self._log.name, cwd, threads, main, spawn or self.always_spawn
        self._process = _server.Process(target=_main, args=([str(a) for a in arguments], *options))
        self._process.start()
        self._started = time.monotonic()
        self.pid: int = self._process.pid

    def __enter__(self) -> "Command":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_all()
        self._log.close()

    def kill_all(self) -> None:
        for process in self.group():
            with suppress(psutil.Error):
                process.kill()
        self._process.kill()
        self._process.join()

    @property
    def output(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    @property
    def running(self) -> bool:
        return self._process.is_alive()

    def group(self) -> list[psutil.Process]:
        """The launcher, its ranks and their workers, also those whose parent has died."""
        members = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    members.append(process)
        return members

    def ranks(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return sorted(psutil.Process(self.pid).children(), key=lambda process: process.pid)
        return []

    def signal_group(self, number: signal.Signals) -> None:
        os.killpg(self.pid, number)

    def wait_until(self, condition: Callable[[], object], seconds: float = 90, every: float = 0.01) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if (not self.running and not condition()) or time.monotonic() > deadline:
                raise TimeoutError(f"The awaited moment never came. Output:\n{self.output}")
            time.sleep(every)

    def wait(self, seconds: float = 200) -> Outcome:
        """Raises unless the command ends in time and leaves no process behind."""
        self._process.join(seconds)
        if self.running:
            raise TimeoutError(f"Still running after {seconds} s. Output:\n{self.output}")
        outcome = Outcome(self._process.exitcode, self.output, time.monotonic() - self._started)
        if orphans := psutil.wait_procs(self.group(), timeout=5)[1] and self.group():
            raise ChildProcessError(f"Processes outlived the job: {orphans}. Output:\n{self.output}")
        return outcome


def bare_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}


def run(*arguments: object, expect: int = 0, seconds: float = 200, **options: Any) -> Outcome:
    with Command(*arguments, **options) as command:
        outcome = command.wait(seconds)
    if outcome.code != expect:
        raise ChildProcessError(f"Exit code {outcome.code}, not {expect}. Output:\n{outcome.output}")
    return outcome


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def srun(
    *tasks: Sequence[object],
    count: int | None = None,
    cwds: Sequence[Path] = (),
    one_node: bool = False,
    **options: Any,
) -> list[Outcome]:
    """Runs each task's arguments on a "node" of its own, or all on one, with the variables that srun would set."""
    size = str(count or len(tasks))
    job = {"SLURM_NTASKS": size, "SLURM_NNODES": size, "SLURM_LOCALID": "0", "SLURM_NODELIST": "127.0.0.1"}
    job |= {
        "SLURM_NTASKS_PER_NODE": "1",
        "SLURM_STEP_NUM_TASKS": size,
        "SLURM_JOB_ID": "1",
        "MASTER_PORT": str(free_port()),
    }
    job |= {"GLOO_SOCKET_IFNAME": "lo"} | options.pop("env", {})
    job |= {"SLURM_NNODES": "1", "SLURM_NTASKS_PER_NODE": size} if one_node else {}
    position = "SLURM_LOCALID" if one_node else "SLURM_NODEID"
    places = [job | {"SLURM_PROCID": str(number), position: str(number)} for number in range(len(tasks))]
    return _side_by_side(tasks, places, cwds, **options)


def pods(*tasks: Sequence[object], **options: Any) -> list[Outcome]:
    """Runs each task's arguments with the environment that Kubeflow would give a pod."""
    job = {"WORLD_SIZE": str(len(tasks)), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job |= {"GLOO_SOCKET_IFNAME": "lo"} | options.pop("env", {})
    return _side_by_side(tasks, [job | {"RANK": str(number)} for number in range(len(tasks))], (), **options)


def _side_by_side(
    tasks: Sequence[Sequence[object]], environments: Sequence[Mapping[str, str]], cwds: Sequence[Path], **options: Any
) -> list[Outcome]:
    with ExitStack() as running:
        commands = []
        for number, (task, env) in enumerate(zip(tasks, environments, strict=True)):
            commands.append(
                running.enter_context(Command(*task, cwd=cwds[number] if cwds else None, env=env, **options))
            )
        return [command.wait(90) for command in commands]


def torchrun(*options: str, script: object, arguments: Sequence[object]) -> Command:
    """A real agent on loopback. It forks its ranks, which spares each the imports."""
    agent = ["--master-addr=127.0.0.1", "--start-method=fork", "--run-path", *options, script, *arguments]
    return Command(*agent, main="harness:_agent", env={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"})


def fault(name: str, **arguments: object) -> tuple[str, ...]:
    """The arguments that add a callback from faults.py."""
    fields = "".join(f",{key}:{value!r}" for key, value in arguments.items())
    return (*WITH_FAULTS, f"+callbacks.{name}={{_target_:faults.{name}{fields}}}")


def _agent(arguments: list[str]) -> None:
    from torch.distributed.run import main

    # A rank that was started afresh would not have the agent's handler.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    main(arguments)


def _main(
    arguments: list[str], environment: dict[str, str], log: str, cwd: Path | None, threads: int, main: str, spawn: bool
) -> None:
    import torch

    from detfit.distributed import launch

    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # or a suite started under nohup would hand that on
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd or ".")
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    torch.set_num_threads(threads)
    multiprocessing.set_start_method(None, force=True)  # as in a fresh process; else each loader starts a server
    if spawn:
        launch.allow_fork = lambda: None
    pkgutil.resolve_name(main)(arguments)
