"""`detfit predict`: COCO results and pictures for an image, a folder or a glob."""

import glob
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from PIL import Image

from detfit.config.compose import Request
from detfit.data.formats.draft import ids_from_files
from detfit.data.formats.tree import Tree
from detfit.data.images import SUFFIXES, UnreadableImageError, decode
from detfit.distributed.topology import find_topology
from detfit.errors import UserError
from detfit.inference.predictor import Prediction, Predictor
from detfit.inference.stored import open_model
from detfit.messages import logger, progress_bar
from detfit.runs.folder import output_folder
from detfit.storage import write_json

_BATCHES_AT_A_TIME = 4  # more to choose from gives more images of one shape


def run(request: Request) -> None:
    root, files = _find_images(request.config.source)
    stored = open_model(request, "predict")
    config, gpus = stored.config, find_topology(stored.config.trainer).gpus
    predictor = Predictor(stored, torch.device("cuda", gpus[0]) if gpus else torch.device("cpu"))
    ids = ids_from_files(files)
    ids = ids if all(isinstance(image_id, int) for image_id in ids) else list(range(1, len(files) + 1))
    results, images = [], []
    at_a_time = 1 if config.tiles.size else _BATCHES_AT_A_TIME * config.micro_batch_size

    def read(file: str) -> Image.Image | None:
        try:
            return decode(root / file, apply_exif=config.data.exif == "apply")
        except UnreadableImageError as error:
            logger.warning(f"Skipping {root / file}, which cannot be read: {error}")
            return None

    with (
        output_folder(config.run_dir, "predict", ("predictions.json", "images.json", "pictures")) as folder,
        progress_bar("predict", len(files), "image") as bar,
        ThreadPoolExecutor(4) as pool,
    ):
        for start in range(0, len(files), at_a_time):
            chunk = files[start : start + at_a_time]
            readable = {n: image for n, image in enumerate(pool.map(read, chunk), start) if image is not None}
            predictions = predictor.predict(list(readable.values()))
            list(pool.map(_save_picture, predictions, (folder / "pictures" / files[n] for n in readable)))
            for n, prediction in zip(readable, predictions, strict=True):
                results += prediction.to_coco(ids[n])
                width, height = prediction.image.size
                images.append({"id": ids[n], "file_name": files[n], "width": width, "height": height})
            bar.update(len(chunk))
        if not images:
            raise UserError(f"None of the {len(files)} images in {config.source} can be read. The reasons are above.")
        classes = zip(stored.spec.category_ids, predictor.classes, strict=True)
        categories = [{"id": category_id, "name": name} for category_id, name in classes]
        write_json(folder / "predictions.json", results, indent=None)
        write_json(folder / "images.json", {"images": images, "categories": categories})
    logger.info(
        f"{len(results)} detections in {len(images)} of {len(files)} images, at threshold={predictor.threshold:.3f}.\n"
        f"Results: {folder / 'predictions.json'}\nPictures: {folder / 'pictures'}"
    )


def _find_images(source: str | None) -> tuple[Path, list[str]]:
    """A folder, and the images relative to it."""
    if source is None:
        raise UserError("predict needs images. Add source=FILE, source=DIR or 'source=DIR/*.jpg'.")
    path = Path(source)
    if path.is_file():
        return path.parent, [path.name]
    if path.is_dir():
        root, files = path, Tree(path).images
    else:
        matches = sorted(file for file in glob.glob(source, recursive=True) if Path(file).suffix.lower() in SUFFIXES)  # noqa: PTH207
        root = Path(os.path.commonpath([Path(file).parent for file in matches] or [Path("/")]))
        files = [os.path.relpath(file, root) for file in matches]
    if not files:
        raise UserError(
            f"source={source} has no images. Give an image, a folder of images, or a pattern that matches some."
        )
    return root, files


def _save_picture(prediction: Prediction, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # a.png becomes a.png.jpg, which cannot collide with a.jpg.
    prediction.draw().save(path if path.suffix.lower() in (".jpg", ".jpeg") else f"{path}.jpg", "JPEG", quality=90)
