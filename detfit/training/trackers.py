"""CSV, MLflow and W&B, each going on with the same run after a resume."""

import csv
import io
import re
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, MLFlowLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from detfit.config.checking import flatten
from detfit.config.schema import Config, MlflowLogger, WeightsAndBiasesLogger
from detfit.storage import atomic_write
from detfit.training.records import METRICS, read_rows


def write_csv(run_dir: Path) -> None:
    """metrics.jsonl as a table. Lightning's CSVLogger would delete the earlier rows on a resume."""
    rows = read_rows(run_dir / METRICS)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(f"'{name}" if name.lstrip().startswith(tuple("=+-@")) else name for name in columns)  # not formulas
    writer.writerows([row.get(name, "") for name in columns] for row in rows)
    with atomic_write(run_dir / "metrics.csv") as file:
        file.write(text.getvalue().encode("utf-8-sig", errors="replace"))


def mlflow_logger(settings: MlflowLogger, config: Config, run_dir: Path) -> Logger:
    uri = settings.tracking_uri or f"sqlite:///{run_dir.parent / 'mlflow.db'}"

    def start() -> str:
        logger = MLFlowLogger(settings.experiment, run_dir.name, uri)
        logger.log_hyperparams(flatten(config.plain()))
        return str(logger.run_id)

    return _Mlflow(settings.experiment, tracking_uri=uri, run_id=_remembered(run_dir / "mlflow.id", start))


def wandb_logger(settings: WeightsAndBiasesLogger, config: Config, run_dir: Path) -> Logger:
    run_id = _remembered(run_dir / "wandb.id", lambda: uuid.uuid4().hex[:12])
    options: dict[str, Any] = {"entity": settings.entity, "resume": "allow", "config": config.plain()}
    return _Wandb(run_dir.name, run_dir, id=run_id, project=settings.project, offline=settings.offline, **options)


def _remembered(file: Path, new_id: Callable[[], str]) -> str:
    if not file.exists():
        with atomic_write(file) as handle:
            handle.write(new_id().encode())
    return file.read_text()


class _Mlflow(MLFlowLogger):
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """MLflow refuses most punctuation, and keys that look like paths to somewhere else."""
        super().log_metrics(
            {re.sub(r"[^\w /-]|/(?=/|$)|^/", "_", name)[:250]: value for name, value in metrics.items()}, step
        )


class _Wandb(WandbLogger):
    @rank_zero_only
    def finalize(self, status: str) -> None:
        """A rank exits without running the handlers in which W&B would finish."""
        super().finalize(status)
        self.experiment.finish()
