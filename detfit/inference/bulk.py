"""`predict` on any number of ranks: each takes every N-th chunk of the source, and writes its records to the journal.

A chunk is the same images in the same batches on any rank count, and nothing is kept of it once it is written.
"""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice, pairwise
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from detfit.config.checking import flatten
from detfit.config.fields import Kind
from detfit.config.schema import Config
from detfit.distributed import collectives
from detfit.distributed.rank import RankContext
from detfit.distributed.retry import RetryPolicy
from detfit.errors import DetfitError, StoppedError
from detfit.images.decoding import UnreadableImageError
from detfit.inference.runner import runner_for
from detfit.inference.sources import Item, Source
from detfit.inference.stored import StoredModel
from detfit.messages import progress_bar
from detfit.models.precision import configure_kernels
from detfit.runs.journal import Journal, Record
from detfit.runtime.runner import Runner
from detfit.storage import with_ending
from detfit.tasks.task import task_of

PICTURES = "pictures"

_CHUNK_IMAGES = 16
_FILE_THREADS = 4
_LEAST_DOUBTFUL = 0.5  # of the threshold: a detection under it leaves no doubt

_Chunk = tuple[int, list[Item]]


@dataclass(frozen=True)
class PredictJob:
    model: StoredModel
    source: Source
    folder: Path
    journal: Journal
    pictures: bool
    prelabels: str | None  # their format

    @property
    def config(self) -> Config:
        return self.model.config


def chunk_size(config: Config) -> int:
    """Images that need tiles are large, and fill batches by themselves."""
    return 1 if config.tiles.size else max(_CHUNK_IMAGES, config.pass_size)


def describe(model: StoredModel, source: Source, pictures: bool) -> dict[str, Any]:
    """What a job has to share with the one that it finishes. Its files may have moved."""
    config, weights, files = model.config, hashlib.sha256(), hashlib.sha256()
    for tensor in model.weights.values():
        weights.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    if model.graph:
        weights.update(model.graph.read_bytes())
    for file in source.files:
        path = source.root / file
        files.update(ascii((file, path.exists() and path.stat().st_size)).encode())
    recipe = {key: value for key, value in flatten(config.plain()).items() if config.kind_of(key) is Kind.RECIPE}
    own = {"threshold": model.thresholds.common, "class thresholds": model.card.class_thresholds, "pictures": pictures}
    return {"checkpoint": weights.hexdigest(), "source": files.hexdigest()} | own | recipe


def predict_share(job: PredictJob, context: RankContext) -> None:
    """Returns once the journal is complete. The ranks meet only then."""
    activity, runner = context.activity, _runner(job.model, context)
    chunks, retries = _own_chunks(job, context), RetryPolicy(job.model.config.guards.outage_seconds, activity)
    with ThreadPoolExecutor(_FILE_THREADS) as pool:
        # Each chunk is decoded while the model works on the one before.
        decoding = ((number, items, pool.map(partial(_read, retries), items)) for number, items in chunks)
        for (number, items, images), _ in pairwise(chain[Any](decoding, [None])):
            if activity.stop_signal:
                break
            activity.enter("prediction", long_call=context.device.type == "cpu")
            try:
                job.journal.write(number, _predict_chunk(job, runner, items, list(images), pool.map))
            except OSError as error:
                raise DetfitError(
                    f"Cannot write to {job.folder}: {error}. Mend that, and run the command again."
                ) from error
    if stop_signal := max(collectives.all_gather(activity.stop_signal)):
        raise StoppedError(
            f"Stopped by a signal. To go on, run the command again with run_dir={job.folder}", stop_signal
        )


def _runner(model: StoredModel, context: RankContext) -> Runner:
    """On a CPU, threads that share a pass change its rounding. So each thread gets a pass of its own."""
    threads, on_cpu = torch.get_num_threads(), context.device.type == "cpu"
    torch.set_num_threads(1)  # on a GPU too, where the CPU still resizes
    configure_kernels(model.config.exact)
    with context.activity.during("set-up", long_call=True):
        if on_cpu:
            return runner_for(model, context.device, batch_size=1, threads=min(threads, _CHUNK_IMAGES))
        return runner_for(model, context.device, model.config.pass_size, threads=1)


def _own_chunks(job: PredictJob, context: RankContext) -> Iterator[_Chunk]:
    """The ranks advance side by side, so the first one's place in the source stands for the job's progress."""
    items = iter(job.source)
    with progress_bar("predict", job.source.count(), "image", shown=context.rank == 0) as bar:
        for number in count():
            context.activity.enter("loading")
            if context.activity.stop_signal or not (chunk := list(islice(items, job.journal.chunk_size))):
                return
            if number % context.topology.ranks == context.rank and not job.journal.has(number):
                yield number, chunk
            bar.update(len(chunk))


def _read(retries: RetryPolicy, item: Item) -> Image.Image | str:
    """Or why it cannot be read."""
    try:
        return retries.call(item.read)
    except UnreadableImageError as error:
        return str(error)


def _predict_chunk(
    job: PredictJob, runner: Runner, items: list[Item], images: list[Image.Image | str], each: Callable[..., Iterator]
) -> list[Record]:
    """A record has the `image`'s entry. Then it has why it is `unreadable` and how many images that has `lost`, or its
    `rows`, its `uncertainty` and whether it is `capped`.
    """
    task, card, thresholds = task_of(job.config), runner.card, runner.card.thresholds_for(None)
    readable = [image for image in images if not isinstance(image, str)]
    found = iter(runner.find(readable, thresholds.least, _LEAST_DOUBTFUL * thresholds.least))
    records: list[Record] = []
    for item, image in zip(items, images, strict=True):
        if isinstance(image, str):
            records.append({"image": item.entry, "unreadable": image, "lost": item.images})
            continue
        rows, capped = next(found)
        records.append(
            {
                "image": item.entry | {"width": image.width, "height": image.height},
                "rows": thresholds.kept(rows)[: card.max_detections],
                "uncertainty": round(task.uncertainty(rows, thresholds), 4),
                "capped": capped,
            }
        )
    if job.pictures:
        list(each(_save_picture, [job] * len(records), records, images))
    return records


def _save_picture(job: PredictJob, record: Record, image: Image.Image | str) -> None:
    if isinstance(image, str) or "frame" in record["image"]:  # a video is drawn at the end
        return
    path = job.folder / PICTURES / record["image"]["file_name"]
    path.parent.mkdir(parents=True, exist_ok=True)
    # a.png becomes a.png.jpg, which cannot collide with a.jpg.
    name = path if path.suffix.lower() in (".jpg", ".jpeg") else with_ending(path, ".jpg")
    task_of(job.config).draw_rows(image, record["rows"], job.model.classes).save(name, "JPEG", quality=90)
