"""What `eval` writes and prints."""

from pathlib import Path
from typing import Any, NamedTuple

from detfit.datasets.dataset import Dataset
from detfit.errors import UserError
from detfit.evaluation.label_issues import find_label_issues
from detfit.evaluation.overlaps import box_of
from detfit.evaluation.result import Difference, Evaluation
from detfit.evaluation.scoring import METRIC_NAMES
from detfit.messages import listing, logger
from detfit.report.findings import findings
from detfit.report.page import write_page
from detfit.report.spreadsheet import write_csv
from detfit.storage import write_json, writing_to
from detfit.tables import table

_LABEL_ISSUES = "label_issues.csv"
_ISSUE_COLUMNS = ("image", "image_id", "issue", "labelled", "predicted", "score", "x", "y", "width", "height")
_METRICS, PREDICTIONS, _REPORT = "metrics.json", "predictions.json", "report.html"
OUTPUTS = (_METRICS, _LABEL_ISSUES, _REPORT)


class Baseline(NamedTuple):
    evaluation: Evaluation
    classes: list[str]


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
        content["baseline"] = {f"{kind}_ap": found._asdict() for kind, found in differences.items()}
        content["baseline_classes"] = baseline.classes
        if len(baseline.classes) < len(dataset.classes):
            verdicts.append(f"The comparison is on the classes that both sides know: {listing(baseline.classes)}.")
        verdicts += [_verdict(kind, found) for kind, found in differences.items()]
        if not differences:
            verdicts.append("There are too few images to compare with the baseline.")
    issues = _label_issues(evaluation, dataset, split)
    status, found = " ".join([f"Evaluation of {subject}.", *verdicts]), findings(evaluation, dataset, split)
    with writing_to(folder):
        write_json(folder / _METRICS, content)
        write_csv(folder / _LABEL_ISSUES, _ISSUE_COLUMNS, (list(issue.values()) for issue in issues))
        write_page(folder, status, found, dataset.problems.rows(), label_issues=issues)
    print("\n".join([_table(evaluation), *verdicts]), flush=True)
    if issues:
        missing = sum(issue["issue"] == "no label" for issue in issues)
        logger.info(
            f"Likely labelling mistakes: {missing} sure detections have no label, and {len(issues) - missing} have "
            f"one of another class. See {folder / _LABEL_ISSUES}"
        )
    logger.info(f"Scored {len(evaluation.images)} images. Report: {folder / _REPORT}")
    return content


def _label_issues(evaluation: Evaluation, dataset: Dataset, split: str) -> list[dict[str, Any]]:
    images, rows = dataset.splits[split], []
    threshold = evaluation.errors.threshold if evaluation.errors.recall else None
    for found, truth in find_label_issues(evaluation.truth.rows, evaluation.predictions, threshold):
        image = images.name(found["image_id"]), images.image_id(found["image_id"])
        issue = ("other class", dataset.classes[truth["category_id"]]) if truth else ("no label", "")
        detection = dataset.classes[found["category_id"]], round(found["score"], 4), *box_of(found)
        rows.append(dict(zip(_ISSUE_COLUMNS, (*image, *issue, *detection), strict=True)))
    return rows


def _table(evaluation: Evaluation) -> str:
    rows = [("", *evaluation.scores)]
    rows += [(name, *(_cell(scores.metrics[name]) for scores in evaluation.scores.values())) for name in METRIC_NAMES]
    for source, by_kind in evaluation.by_source.items():
        rows.append((f"ap of {source}", *(_cell(scores.metrics["ap"]) for scores in by_kind.values())))
    bounds = (" to ".join(map(_cell, both)) if both else "-" for both in evaluation.intervals().values())
    return table([*rows, ("ap, 95% interval", *bounds)])


def _verdict(kind: str, found: Difference) -> str:
    low, high = found.interval
    return (
        f"{kind}_ap differs from the baseline's {found.baseline:.3f} by {found.difference:+.3f} (95% interval "
        f"{low:+.3f} to {high:+.3f}): {'more than' if found.beyond_luck else 'within'} the luck of these images."
    )


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
