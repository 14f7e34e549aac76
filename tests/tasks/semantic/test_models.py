import inspect
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

import detfit
from detfit.config.compose import compose
from detfit.models.build import ModelSpec, build_detector, rebuild_detector
from detfit.models.segmenter.loss import image_losses
from detfit.models.synthetic import synthetic_batch
from detfit.structures.geometry import Resize
from harness import rows, run
from tests.helpers import own_backbone
from tests.tasks.semantic.scenes import CLASSES, TINY

SPEC = ModelSpec(CLASSES, [0, 1, 2], 100)
SMP = ("model=smp", "model.encoder=tu-test_resnet", "model.encoder_weights=null")
NOT_FOR_SMP = ("backbone.", "model.channels")


def as_instances(labels, classes):
    masks = torch.stack([labels == label for label in classes]).to(torch.uint8)
    return detfit.Instances(torch.zeros(len(classes), 4), torch.tensor(classes), masks)


def test_the_loss_is_cross_entropy_and_the_dice_of_the_classes_that_are_shown():
    generator = torch.Generator().manual_seed(0)
    logits, labels = torch.randn(4, 9, 7, generator=generator), torch.randint(-1, 3, (9, 7), generator=generator)
    cross_entropy, dice = image_losses(logits, as_instances(labels, [2, 0, 1]))
    weights = labels[labels >= 0].bincount(minlength=4).clamp(min=1) ** -0.5
    assert cross_entropy == pytest.approx(F.cross_entropy(logits[None], labels[None], weights, ignore_index=-1).item())
    predicted, true = logits.softmax(0)[:3, labels >= 0], F.one_hot(labels[labels >= 0]).T
    by_class = (2 * (predicted * true).sum(1) + 1) / ((predicted + true).sum(1) + 1)
    assert dice == pytest.approx(1 - by_class.mean().item())


@pytest.mark.parametrize(
    "settings",
    [
        TINY,
        (*TINY, "backbone.name=test_vit"),
        (*(key for key in TINY if not key.startswith("backbone.")), *own_backbone()),
        *(
            (*(key for key in TINY if not key.startswith(NOT_FOR_SMP)), *SMP, f"model.name={name}")
            for name in ("Unet", "FPN")
        ),
    ],
    ids=["pyramid", "ViT", "own backbone", "Unet", "FPN"],
)
def test_a_segmenter_keeps_the_contract_and_is_built_again_from_its_weights(settings):
    is_own = "--config-dir" in settings
    folder = settings[settings.index("--config-dir") + 1] if is_own else None
    config = compose([key for key in settings if key not in ("--config-dir", folder)], folder).config
    model = build_detector(config, SPEC)
    detfit.check_detector(model, len(CLASSES), masks=True, image_size=64)
    batch, again = (
        synthetic_batch([2], Resize("longest", 64), 3, True),
        rebuild_detector(config, SPEC, model.state_dict()),
    )
    assert torch.equal(model.eval().predict(batch)[0].masks, again.eval().predict(batch)[0].masks)
    assert all(name in model.state_dict() for name in model.class_rows()) and len(model.class_rows()) == 2


def test_a_class_that_a_source_does_not_label_is_not_penalised():
    model, batch = build_detector(compose(TINY).config, SPEC), synthetic_batch([2], Resize("longest", 64), 2, True)
    sum(model.losses(replace(batch, unlabelled=[frozenset({2})])).values()).backward()
    by_class = model.classifier.bias.grad.view(3, -1).abs().sum(dim=1)
    assert by_class[2] == 0 and by_class[:2].all()


def test_an_smp_model_trains_on_painted_instances(shapes, tmp_path):
    settings = (key for key in TINY if not key.startswith(NOT_FOR_SMP))
    run(
        "train",
        *settings,
        *SMP,
        "model.name=FPN",
        f"data.root={shapes}",
        "epochs=1",
        "trainer.devices=2",
        "run_dir=run",
    )
    assert {"val/miou", "val/iou/background", "val/dice/disc"} <= rows(tmp_path / "run")[-1].keys()


def test_a_wrong_smp_setting_is_named():
    config = compose([*(key for key in TINY if not key.startswith(NOT_FOR_SMP)), *SMP, "model.name=Unit"]).config
    with pytest.raises(detfit.UserError, match=r"(?s)cannot build Unit.*model\.name"):
        build_detector(config, SPEC)


def test_a_class_that_a_source_does_not_label_is_penalised_outside_its_background():
    model = build_detector(compose(TINY).config, replace(SPEC, classes=["background", "disc", "bar"]))
    for objects, is_penalised in ((1, False), (2, True)):  # the first is the background
        batch = replace(synthetic_batch([objects], Resize("longest", 64), 2, True), unlabelled=[frozenset({2})])
        model.zero_grad()
        sum(model.losses(batch).values()).backward()
        assert model.classifier.bias.grad.view(3, -1)[2].any() == is_penalised


class OneLayer(detfit.Segmenter):
    def __init__(self, num_classes):
        super().__init__([0.5] * 3, [0.25] * 3)
        self.layer = torch.nn.Conv2d(3, num_classes, 4, 4)

    def logits(self, pixels):
        return self.layer(pixels)


def test_your_own_segmenter_trains(scenes, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/mine.py").write_text(f"import torch\nimport detfit\n{inspect.getsource(OneLayer)}")
    own = "--config-dir", "code", "+model._target_=mine.OneLayer"
    run("train", "+experiment=semantic", *own, f"data.root={scenes}", "image_size=64", "epochs=1", "run_dir=run")
    assert 0 < rows(tmp_path / "run")[-1]["val/miou"] <= 1
