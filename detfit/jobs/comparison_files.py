"""What `compare` writes and prints."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from detfit.datasets.index import Split
from detfit.errors import UserError
from detfit.jobs.compared_runs import ComparedRun
from detfit.messages import counted, listing, logger, printable
from detfit.redaction import redact
from detfit.report.comparison import Curves, verdict, write_comparison_page
from detfit.report.sections import figure
from detfit.runs.folder import REPORT
from detfit.runs.records import sampled_metrics
from detfit.storage import write_json, writing_to
from detfit.tables import table
from detfit.tasks.comparison import Measured, average, difference
from detfit.tasks.evaluation import Values, interval

_COMPARISON = "comparison.json"
OUTPUTS = (_COMPARISON, REPORT)

_FEW_IMAGES = 30
_CHARTED_STEPS = 3000
_MOST_PRINTED_SETTINGS = 6


class Scope(NamedTuple):
    data_of: str | None  # the run whose dataset it is, unless the command gives one
    split: str
    left_out: int
    classes: list[str]
    shared_classes: list[str]  # those that every run knows


@dataclass
class GroupScores:
    """Of runs that differ only by seed or fold. A repeat is one run, or the pooled folds of one seed."""

    runs: list[ComparedRun]
    by_run: dict[str, Values] = field(default_factory=dict)
    repeats: list[dict[str, Measured]] = field(default_factory=list)
    images: set[tuple[int, ...]] = field(default_factory=set)  # that each repeat was scored on
    is_pooled: bool = False

    @property
    def name(self) -> str:
        return self.runs[0].name if len(self.runs) == 1 else f"{self.runs[0].name} and {len(self.runs) - 1} more"

    def add(self, images: Sequence[int], measured: dict[str, Measured]) -> None:
        self.images.add(tuple(images))
        self.repeats.append(measured)


def write_comparison(folder: Path, scope: Scope, split: Split, groups: Sequence[GroupScores]) -> dict[str, Any]:
    images, *others = set().union(*(group.images for group in groups))
    if others:
        raise UserError("Some images could be read for one model only. Check the dataset's disk, and run again.")
    averages = [
        {name: average([repeat[name] for repeat in group.repeats], number) for name in group.repeats[0]}
        for number, group in enumerate(groups)
    ]
    settings, data = (
        _differing([[getattr(run, part) for run in g.runs] for g in groups]) for part in ("settings", "data")
    )
    content: dict[str, Any] = {
        "split": scope.split,
        "images": len(images),
        "images_left_out": scope.left_out,
        "classes": scope.shared_classes,
        "notes": _notes(scope, len(images), groups),
        "groups": [],
    }
    for number, (group, own) in enumerate(zip(groups, averages, strict=True)):
        baseline = averages[0] if number else {}
        runs = [
            {"name": r.name, "seed": r.seed, "fold": r.fold, "scores": group.by_run.get(r.name)} for r in group.runs
        ]
        content["groups"].append(
            {
                "name": group.name,
                "runs": runs,
                "pooled": group.is_pooled,
                "scores": {name: _standing(name, own[name], baseline.get(name), group) for name in own},
                "settings": settings[number],
                "data": data[number],
            }
        )
    content["image_names"] = [redact(split.name(position)) for position in images]
    print(_summary(content), flush=True)
    curves = [Curves(r.name, g.name, sampled_metrics(r.folder, _CHARTED_STEPS)) for g in groups for r in g.runs]
    with writing_to(folder):
        write_json(folder / _COMPARISON, content)
        write_comparison_page(folder / REPORT, content, curves)
    logger.info(f"Report: {folder / REPORT}")
    return content


def _standing(headline: str, own: Measured, baseline: Measured | None, group: GroupScores) -> dict[str, Any]:
    by_run = [score for scores in group.by_run.values() if (score := scores[headline]) is not None]
    paired = difference(own, baseline) if baseline else None
    return {
        "score": own.score,
        "interval": interval(own.resampled),
        "mean": fmean(by_run),
        "spread": stdev(by_run) if len(by_run) > 1 else None,
        "baseline": paired._asdict() if paired else None,
        "by_class": own.by_class,
    }


def _differing(groups: list[list[dict[str, Any]]]) -> list[dict[str, list[Any]]]:
    """For each group, its runs' distinct values of each key on which the groups do not agree. Some may have none."""
    keys = dict.fromkeys(key for group in groups for values in group for key in values)
    distinct = [{key: _distinct([values.get(key) for values in group if values]) for key in keys} for group in groups]
    differing = [key for key in keys if len(_distinct([own[key] for own in distinct if own[key]])) > 1]
    return [{key: own[key] for key in differing} for own in distinct]


def _distinct(values: list[Any]) -> list[Any]:
    return list({json.dumps(value): value for value in values}.values())


def _notes(scope: Scope, images: int, groups: Sequence[GroupScores]) -> list[str]:
    whose = f"the dataset of {scope.data_of}" if scope.data_of else "the given dataset"
    notes = [
        f"All are scored on the same {counted(images, 'image')} of {whose}, each by models that never trained on it."
    ]
    if scope.left_out:
        notes.append(f"It has {scope.left_out} more, left out since they or their like were trained on.")
    if any(group.is_pooled for group in groups):
        notes.append("A pooled score takes each image's predictions from the fold that did not train on it.")
    if unshared := [name for name in scope.classes if name not in scope.shared_classes]:
        notes.append(
            f"Not every run knows {listing(unshared)}, so the scores cover only {listing(scope.shared_classes)}."
        )
    if images < _FEW_IMAGES:
        notes.append(
            f"That is too few images to rely on: below {_FEW_IMAGES}, even the intervals are too narrow. Label more, "
            "or cross-validate with data.folds."
        )
    return notes


def _summary(content: dict[str, Any]) -> str:
    groups, blocks = content["groups"], []
    for headline in dict.fromkeys(name for group in groups for name in group["scores"]):
        rows = [[headline, "score", "95% interval", "mean and spread of the runs", "difference", "95% interval", ""]]
        rows += [_row(group, group["scores"][headline]) for group in groups if headline in group["scores"]]
        used = [column for column in range(len(rows[0])) if any(row[column] for row in rows[1:])]
        blocks.append(table([[row[column] for column in used] for row in rows], "left"))
    differences = [(group["name"], _differences(group, groups[0])) for group in groups]
    if any(text for _, text in differences):
        blocks.append(table([("what differs", ""), *differences], "left"))
    return "\n\n".join([*blocks, printable("\n".join(content["notes"]))])


def _row(group: dict[str, Any], own: dict[str, Any]) -> list[str]:
    score = f"{figure(own['score'])} pooled" if group["pooled"] else figure(own["score"])
    spread = "" if own["spread"] is None else f"{figure(own['mean'])} +- {figure(own['spread'])}"
    row = [group["name"], score, " to ".join(map(figure, own["interval"] or ())), spread]
    if not (paired := own["baseline"]):
        return [*row, "", "", ""]
    return [*row, f"{paired['difference']:+.3f}", "{:+.3f} to {:+.3f}".format(*paired["interval"]), verdict(paired)]


def _differences(group: dict[str, Any], first: dict[str, Any]) -> str:
    """From the first group, which itself shows whatever any other has changed."""

    def changed(part: str) -> list[tuple[str, str]]:
        own = ((key, values) for key, values in group[part].items() if group is first or values != first[part][key])
        return [(key, "|".join(map(str, values))) for key, values in own if values]

    counts = [f"{values} {key}" for key, values in changed("data") if key.startswith("training")]
    if not counts and changed("data") and group is not first:
        counts = ["other labels"]
    return listing([*counts, *(f"{key}={values}" for key, values in changed("settings"))], _MOST_PRINTED_SETTINGS)
