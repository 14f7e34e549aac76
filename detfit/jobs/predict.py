"""`detfit predict`: COCO results, pictures and pre-labels for images or videos."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from detfit.datasets.scaling_choice import require_fitting_scaling
from detfit.distributed.rank import RankContext
from detfit.distributed.topology import Topology
from detfit.errors import UserError
from detfit.images.scaling import Scaling
from detfit.inference.bulk import PICTURES, PredictJob, chunk_size, describe, predict_share
from detfit.inference.results import IMAGES, PREDICTIONS, PRELABELS, UNCERTAIN, write_results
from detfit.inference.sources import find_source
from detfit.inference.stored import open_model
from detfit.jobs.agreement import require_shared
from detfit.jobs.runner import Stages
from detfit.messages import listing, logger
from detfit.runs.journal import JOURNAL, Journal
from detfit.runs.outputs import output_folder, staged
from detfit.tasks.task import task_of

_OUTPUTS = (PREDICTIONS, IMAGES, UNCERTAIN, PICTURES, PRELABELS, JOURNAL)


@dataclass
class Prediction(Stages[PredictJob, None]):
    checkpoint: str | None
    source: str | None
    threshold: float | None
    pictures: bool
    to: str | None

    def prepare(self, topology: Topology, held: ExitStack) -> PredictJob:
        model = open_model(self.request, "predict", self.checkpoint, self.threshold)
        config = model.config
        run_dir = Path(config.run_dir) if config.run_dir else None
        scaling = Scaling.of(config.data)
        source = find_source(self.source, config.data.exif == "apply", scaling, run_dir and run_dir / PICTURES)
        require_fitting_scaling(len(source.images), lambda position: source.root / source.images[position], config.data)
        outputs = (*_OUTPUTS, *task_of(config).prediction_files)
        goes_on = run_dir is not None and Journal.is_in(run_dir)
        folder = held.enter_context(output_folder(config.run_dir, "predict", () if goes_on else outputs))
        journal = Journal.open(folder, describe(model, source, self.pictures), chunk_size(config))
        if goes_on:
            logger.info(f"Going on with the unfinished job in {folder}.")
        return PredictJob(model, source, folder, journal, self.pictures, self.to)

    def join(self, job: PredictJob, context: RankContext) -> PredictJob:
        require_shared(job.folder, context.activity)
        return job

    def run(self, job: PredictJob, context: RankContext) -> None:
        predict_share(job, context)

    def finish(self, job: PredictJob) -> None:
        with staged(job.folder) as staging:
            totals = write_results(job, staging)
            if not totals.readable:
                job.journal.remove()
                raise UserError(
                    f"None of the {totals.images} images in {self.source} can be read. The reasons are above."
                )
        job.journal.remove()
        card = job.model.card
        threshold = f", at threshold={card.thresholds.common:.3f}" if card.thresholds else ""
        own = listing(f"{value:.3f} for {name}" for name, value in card.class_thresholds.items())
        logger.info(f"{totals.found} in {totals.readable} of {totals.images} images{threshold}{own and f' ({own})'}.")
        outputs = {
            "Results": (PREDICTIONS, *task_of(job.config).prediction_files),
            "Least sure first": (UNCERTAIN,),
            "Pictures": (PICTURES,),
            "Pre-labels": (PRELABELS,),
        }
        for title, names in outputs.items():
            if paths := [job.folder / name for name in names if (job.folder / name).exists()]:
                logger.info(f"{title}: {listing(paths)}")
