"""What `eval` writes and prints."""

from pathlib import Path
from typing import Any, NamedTuple

from detfit.config.schema import Config
from detfit.datasets.dataset import Dataset
from detfit.errors import UserError
from detfit.messages import listing, logger
from detfit.report.page import write_page
from detfit.storage import write_json, writing_to
from detfit.tables import table
from detfit.tasks.evaluation import Difference, Evaluation
from detfit.tasks.task import sections_of, task_of

_METRICS, PREDICTIONS, _REPORT = "metrics.json", "predictions.json", "report.html"


class Baseline(NamedTuple):
    evaluation: Evaluation
    classes: list[str]


def outputs_of(config: Config) -> tuple[str, ...]:
    return _METRICS, _REPORT, *task_of(config).evaluation_files


def write_evaluation(
    dataset: Dataset,
    split: str,
    folder: Path,
    subject: str,
    evaluation: Evaluation,
    baseline: Baseline | None,
    left_out: int = 0,
) -> dict[str, Any]:
    content, verdicts = evaluation.as_json(), []
    content["images_left_out"] = left_out
    if left_out:
        verdicts.append(f"{left_out} images are left out, since they or their like were trained on.")
    if baseline is not None:
        if baseline.evaluation.images != evaluation.images:
            raise UserError("Some images could be read for one model only. Check the dataset's disk, and run again.")
        differences = evaluation.against(*baseline)
        content["baseline"] = {name: found._asdict() for name, found in differences.items()}
        content["baseline_classes"] = baseline.classes
        if len(baseline.classes) < len(dataset.classes):
            verdicts.append(f"The comparison is on the classes that both sides know: {listing(baseline.classes)}.")
        verdicts += [_verdict(name, found) for name, found in differences.items()]
        if not differences:
            verdicts.append("There are too few images to compare with the baseline.")
    status = " ".join([f"Evaluation of {subject}.", *verdicts])
    sections = sections_of(evaluation.findings(dataset, split))
    print("\n".join([table(evaluation.table_rows()), *verdicts]), flush=True)
    with writing_to(folder):
        write_json(folder / _METRICS, content)
        listings = evaluation.write_files(folder, dataset, split)
        write_page(folder, status, sections, dataset.problems.rows(), listings=listings)
    logger.info(f"Scored {len(evaluation.images)} images. Report: {folder / _REPORT}")
    return content


def _verdict(name: str, found: Difference) -> str:
    low, high = found.interval
    return (
        f"{name} differs from the baseline's {found.baseline:.3f} by {found.difference:+.3f} (95% interval "
        f"{low:+.3f} to {high:+.3f}): {'more than' if found.beyond_luck else 'within'} the luck of these images."
    )
