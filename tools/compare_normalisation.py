"""Compares detfit's per-image losses with torchvision's normalisation over the batch, on three seeds.

The data is uneven on purpose: from none to twelve objects an image. Further arguments are passed to `train`.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from lightning.pytorch import Callback, Trainer

from detfit.datasets.demo import write_shapes
from harness import WITH_FAULTS, rows, run


class PooledOverBatch(Callback):
    def on_train_start(self, trainer: Trainer, module) -> None:
        module.model.normalise = lambda term: term.sums.sum() / term.counts.sum().clamp(min=1)


def main() -> None:
    pooled = ("+callbacks.pooled._target_=compare_normalisation.PooledOverBatch",)
    # With few mask regions an image, nearly every image fills its quota and the two hardly differ.
    recipe = [
        *WITH_FAULTS,  # also where the experiment is
        "+experiment=narrow",
        "image_size=128",
        "epochs=8",
        "val.every_epochs=8",
        "model.mask_rois_per_image=32",
    ]
    with tempfile.TemporaryDirectory() as name:
        write_shapes(Path(name, "data"), train=56, val=64, most_objects=12)
        for label, extra in {"per image": (), "over the batch": pooled}.items():
            finals = []
            for seed in range(3):
                run_dir = Path(name, f"{label} {seed}")
                run(
                    "train",
                    *recipe,
                    f"data.root={name}/data",
                    f"seed={seed}",
                    f"run_dir={run_dir}",
                    *extra,
                    *sys.argv[1:],
                    seconds=3600,
                )
                finals.append(rows(run_dir)[-1])
            for key in ("val/bbox_ap", "val/segm_ap"):
                values = [final[key] for final in finals]
                print(
                    f"{label:15} {key} {statistics.mean(values):.3f}  (seeds: {', '.join(f'{v:.3f}' for v in values)})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
