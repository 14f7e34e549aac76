"""`detfit compare`: several runs, scored on the same images, none by a model that was trained on it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from detfit.config.schema import Config
from detfit.datasets.dataset import Dataset
from detfit.datasets.intake import announce
from detfit.datasets.scaling_choice import require_fitting_scaling
from detfit.distributed import collectives
from detfit.distributed.rank import RankContext
from detfit.distributed.topology import Topology
from detfit.errors import UserError
from detfit.inference.scored_images import Selection, images_to_compare, unseen_images
from detfit.inference.stored import open_model
from detfit.jobs.compared_runs import ComparedRun, by_seed, describe_run, find_runs, group_runs
from detfit.jobs.comparison_files import OUTPUTS, GroupScores, Scope, write_comparison
from detfit.jobs.evaluate import validate
from detfit.jobs.runner import Stages
from detfit.messages import listing, logger
from detfit.models.pretrained import matching_classes
from detfit.runs.outputs import output_folder
from detfit.structures.rows import Row
from detfit.tasks.comparison import measure
from detfit.tasks.task import task_of


@dataclass(frozen=True)
class CompareJob:
    """It holds no weights: the ranks open one model after another."""

    config: Config  # of the last run
    folder: Path
    dataset: Dataset
    scope: Scope
    groups: list[list[ComparedRun]]


@dataclass
class Comparison(Stages[CompareJob, dict[str, Any]]):
    """Its result is the content of comparison.json."""

    runs: Sequence[str]
    split: str

    def prepare(self, topology: Topology, held: ExitStack) -> CompareJob:
        locations = find_runs(self.runs)
        last_name = next(reversed(locations))
        last = open_model(self.request, "compare", locations[last_name])
        dataset, splits = images_to_compare(last, self.split)
        announce(dataset)
        tried = []
        for split in splits:
            runs = [self._describe(name, place, last.config, dataset, split) for name, place in locations.items()]
            scored = _scorable(group_runs(runs))
            tried.append((np.count_nonzero(dataset.splits[split].objects_per_image()[scored]), split, runs, scored))
            if scored.all():
                break
        labelled, split, runs, scored = max(tried, key=lambda choice: choice[0])
        if not labelled:
            raise UserError(
                f"Of the {len(scored)} images that {last_name} is scored on, the other runs were trained on every "
                "labelled one, so a comparison would mean nothing. Give other images with data.root=DIR or split=test."
            )
        shared = [name for name in dataset.classes if all(name in run.classes for run in runs)]
        dataset = Selection(dataset, split, scored).narrowed()
        if not shared or not dataset.keep_classes(shared).splits[split].objects_per_image().any():
            raise UserError(
                f"Of {listing(dataset.classes)}, no class that all the runs know is in the images. Classes are matched "
                "by name; give runs and a data.root that share some."
            )
        groups = group_runs([replace(run, unseen=run.unseen[scored]) for run in runs])
        scope = Scope(last_name if last.same_data else None, split, int((~scored).sum()), list(dataset.classes), shared)
        folder = held.enter_context(output_folder(last.config.run_dir, "compare", OUTPUTS))
        return CompareJob(last.config, folder, dataset, scope, groups)

    def run(self, job: CompareJob, context: RankContext) -> dict[str, Any]:
        scores, content = [self._score_group(group, job, context) for group in job.groups], None
        if context.rank == 0:
            with context.activity.during("saving", long_call=True):
                content = write_comparison(job.folder, job.scope, job.dataset.splits[job.scope.split], scores)
        return collectives.broadcast(content)

    def _describe(self, name: str, location: str, last: Config, dataset: Dataset, split: str) -> ComparedRun:
        model, images = open_model(self.request, "compare", location), dataset.splits[split]
        if model.config.task != last.task:
            raise UserError(
                f"{name} is of the task {model.config.task}, and the last run of {last.task}. Leave one out."
            )
        require_fitting_scaling(len(images), images.path, model.config.data)
        known = [dataset.classes[label] for label in matching_classes(dataset.classes, model.classes)]
        return describe_run(name, location, model, known, unseen_images(model, dataset, split))

    def _score_group(self, group: list[ComparedRun], job: CompareJob, context: RankContext) -> GroupScores:
        """Only rank 0's result holds anything."""
        scores, (split, shared) = GroupScores(group), (job.scope.split, job.scope.shared_classes)
        for runs in by_seed(group):
            needs_pooling, pool = not all(run.unseen.all() for run in runs), _Pool()
            for run in (run for run in runs if run.unseen.any()):
                logger.info(f"Scoring {run.name} on {run.unseen.sum()} images.")
                with context.activity.during("set-up", long_call=True):
                    model = open_model(self.request, "compare", run.location)
                evaluation = validate(model, Selection(job.dataset, split, run.unseen).narrowed(), split, context)
                if evaluation is None:
                    continue
                scores.by_run[run.name] = {name: evaluation.score(name, shared) for name in evaluation.headlines}
                if needs_pooling:
                    pool.add(evaluation.predictions, evaluation.images, np.flatnonzero(run.unseen).tolist())
                    continue
                with context.activity.during("scoring the validation", long_call=True):
                    scores.add(evaluation.images, measure(evaluation, shared, run.classes))
            if pool.images:
                with context.activity.during("scoring the validation", long_call=True):
                    task, images = task_of(model.config), sorted(pool.images)
                    pooled = task.evaluate(job.dataset, split, pool.rows, images, job.config.val.engine, None)
                    scores.add(images, measure(pooled, shared, runs[0].classes))
                scores.is_pooled = True
        return scores


class _Pool:
    """The predictions of several folds' models, as if they were one model's. Each image is taken once."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.images: set[int] = set()

    def add(self, rows: list[Row], images: list[int], positions: list[int]) -> None:
        """`positions` has the place among all the images for each of this fold's."""
        moved = (row | {"image_id": positions[row["image_id"]]} for row in rows)
        self.rows += [row for row in moved if row["image_id"] not in self.images]
        self.images.update(positions[image] for image in images)


def _scorable(groups: list[list[ComparedRun]]) -> np.ndarray:
    """The images that no run was trained on. Of one seed's folds, it is enough that one was not."""
    unseen = [np.any([run.unseen for run in runs], axis=0) for group in groups for runs in by_seed(group)]
    return np.all(unseen, axis=0)
