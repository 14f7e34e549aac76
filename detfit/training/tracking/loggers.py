"""The logger that the config names. Each goes on with the same run after a resume."""

import csv
import io
import os
import re
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from zlib import crc32

from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.tensorboard import SummaryWriter

from detfit.config.checking import flatten
from detfit.config.fields import Target
from detfit.config.schema import Config, MlflowLogger, WeightsAndBiasesLogger
from detfit.config.targets import instantiate_as
from detfit.runs.records import METRICS, read_rows
from detfit.storage import atomic_write

_LONGEST_MLFLOW_NAME = 250


def build_logger(config: Config, run_dir: Path, first_step: int, rank: int) -> Logger:
    """Every rank gets one, if only a dummy, because callbacks such as `LearningRateMonitor` insist on it."""
    settings = config.logger
    if rank or getattr(settings, "kind", None) == "none":
        return DummyLogger()
    if isinstance(settings, Target):
        return instantiate_as(Logger, settings)
    if isinstance(settings, MlflowLogger):
        return _Mlflow(settings, config, run_dir)
    if isinstance(settings, WeightsAndBiasesLogger):
        return _wandb_logger(settings, config, run_dir)
    if settings.kind == "csv":
        return _Csv(run_dir)
    return _TensorBoard(run_dir, first_step)


def save_logger(logger: Logger) -> None:
    if isinstance(logger, _TensorBoard | _Csv):
        logger.write()
    elif isinstance(logger, TensorBoardLogger):
        logger.experiment.flush()


class _TensorBoard(TensorBoardLogger):
    """A writer that has met a full disk or a deleted folder stays broken. A new one starts over from the rows."""

    def __init__(self, run_dir: Path, first_step: int) -> None:
        super().__init__(run_dir, name="tensorboard", version="", default_hp_metric=False)
        self._run_dir, self._step, self._is_broken = run_dir, first_step, False
        # purge_step hides what a killed run had logged past its last checkpoint.
        self._writer = SummaryWriter(self.log_dir, purge_step=first_step)

    @property
    def experiment(self) -> SummaryWriter:
        return self._writer

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with self._mending():
            super().log_metrics(metrics, step)
        self._step = max(self._step, step or 0)

    def write(self) -> None:
        with self._mending():
            self._writer.flush()

    def finalize(self, status: str) -> None:
        with self._mending():
            self._writer.close()

    @contextmanager
    def _mending(self) -> Iterator[None]:
        if self._is_broken:
            self._writer = SummaryWriter(self.log_dir, purge_step=0)
            for row in read_rows(self._run_dir / METRICS):
                if (step := row.pop("step")) <= self._step:
                    super().log_metrics(row, step)
        self._is_broken = True
        yield
        self._is_broken = False


class _Csv(DummyLogger):
    """metrics.jsonl as a table. Lightning's CSVLogger would delete the earlier rows on a resume."""

    def __init__(self, run_dir: Path) -> None:
        super().__init__()
        self._run_dir = run_dir

    def write(self) -> None:
        rows, writer = read_rows(self._run_dir / METRICS), csv.writer(text := io.StringIO())
        columns = list(dict.fromkeys(key for row in rows for key in row))
        writer.writerow(f"'{key}" if key.lstrip().startswith(tuple("=+-@")) else key for key in columns)  # not formulas
        writer.writerows([row.get(key, "") for key in columns] for row in rows)
        with atomic_write(self._run_dir / "metrics.csv") as file:
            file.write(text.getvalue().encode("utf-8-sig", errors="replace"))


def _wandb_logger(settings: WeightsAndBiasesLogger, config: Config, run_dir: Path) -> Logger:
    run_id = _remembered(run_dir / "wandb.id", lambda: uuid.uuid4().hex[:12])
    options: dict[str, Any] = {"entity": settings.entity, "resume": "allow", "config": config.plain()}
    return _Wandb(run_dir.name, run_dir, id=run_id, project=settings.project, offline=settings.offline, **options)


def _remembered(file: Path, new_id: Callable[[], str]) -> str:
    if not file.exists():
        with atomic_write(file) as handle:
            handle.write(new_id().encode())
    return file.read_text()


class _Mlflow(MLFlowLogger):
    """It first asks the server when it has something to send, so that no start or resume depends on the server."""

    def __init__(self, settings: MlflowLogger, config: Config, run_dir: Path) -> None:
        from mlflow import MlflowClient

        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # its own take minutes, and `LoggerFeed` retries
        uri = settings.tracking_uri or f"sqlite:///{run_dir.parent / 'mlflow.db'}"
        super().__init__(settings.experiment, tracking_uri=uri)
        self._client, self._id_file = MlflowClient(uri), run_dir / "mlflow.id"
        self._parameters = flatten(config.plain())
        self._new_logger = partial(MLFlowLogger, settings.experiment, run_dir.name, uri)
        self._opening, self._own_id = threading.Lock(), ""

    @property
    def experiment(self) -> Any:
        return self._client

    @property
    def run_id(self) -> str:
        with self._opening:  # a callback may ask while the feed's thread does
            if not self._own_id:
                run_id = _remembered(self._id_file, self._create_run)
                self._client.update_run(run_id, "RUNNING")  # an earlier start has ended it
                self._own_id = run_id
        return self._own_id

    def _create_run(self) -> str:
        logger = self._new_logger()
        logger.log_hyperparams(self._parameters)
        return str(logger.run_id)

    def finalize(self, status: str = "success") -> None:
        if self._own_id:
            self._client.set_terminated(self._own_id, "FAILED" if status == "failed" else "FINISHED")

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Lightning's own drops every letter that is not ASCII, although MLflow takes them."""
        from mlflow.entities import Metric

        names, now = mlflow_names(metrics), int(1000 * time.time())
        batch = [Metric(names[name], float(value), now, step or 0) for name, value in metrics.items()]
        self._client.log_batch(self.run_id, batch)


def mlflow_names(names: Iterable[str]) -> dict[str, str]:
    """MLflow refuses most punctuation, long names and those that look like paths. Names that would merge get a hash."""
    allowed = {name: re.sub(r"[^\w /-]|/(?=/|$)|^/", "_", name)[:_LONGEST_MLFLOW_NAME] for name in names}
    uses = Counter(allowed.values())
    return {
        name: own if uses[own] == 1 or own == name else f"{own[: _LONGEST_MLFLOW_NAME - 9]} {crc32(name.encode()):08x}"
        for name, own in allowed.items()
    }


class _Wandb(WandbLogger):
    @rank_zero_only
    def finalize(self, status: str) -> None:
        """A rank exits without running the handlers in which W&B would finish."""
        super().finalize(status)
        self.experiment.finish()
