"""One suite for every model."""

import shutil

import pytest
import torch
from torchvision.ops import box_iou

import detfit
from detfit.config.compose import compose
from detfit.models.build import ModelSpec, build_detector, checkpoint_activations, describe_network, rebuild_detector
from detfit.models.synthetic import synthetic_batch
from detfit.structures.geometry import Resize
from harness import TINY, checkpoint, distance, rows, run
from tests import tiny_hub
from tests.helpers import CLASSES
from tests.user_code.plugins import Branching

RCNN = [*TINY, "model.score_threshold=0"]
MODELS = {
    "mask_rcnn": RCNN,
    "faster_rcnn": [*RCNN, "model=faster_rcnn"],
    "mask_rcnn_on_vit": [*RCNN, "backbone.name=test_vit"],
    **{option: [f"model={option}", "logger=none", "trainer.precision=32-true"] for option in tiny_hub.BUILDERS},
}
# The guarantee tests train the R-CNNs, and rf_detr is a part of rf_detr_seg, so the long tests leave these to --all.
TRAINED_ELSEWHERE = ("mask_rcnn", "faster_rcnn", "mask_rcnn_on_vit", "rf_detr")
each_family = pytest.mark.parametrize(
    "settings",
    [pytest.param(name, marks=[pytest.mark.variant] * (name in TRAINED_ELSEWHERE)) for name in MODELS],
    indirect=True,
)


@pytest.fixture(params=MODELS)
def settings(request, tmp_path):
    if request.param not in tiny_hub.BUILDERS:
        return MODELS[request.param]
    tiny_hub.save(request.param, tmp_path / "hub")
    return [*MODELS[request.param], f"model.name={tmp_path / 'hub'}"]


def build(settings):
    config = compose(settings).config
    spec = ModelSpec(CLASSES, [], 100, 2.0, describe_network(config))
    return build_detector(config, spec), config, spec


def batch_for(model, config, counts=(1, 2)):
    return synthetic_batch(counts, Resize("stretch", 64, model.pad_multiple), 3, config.model.masks)


def test_losses_gradients_predictions_and_no_collective(settings):
    model, config, _ = build(settings)
    detfit.check_detector(model, 3, config.model.masks, image_size=96)
    with torch.autocast("cpu", torch.bfloat16):
        assert all(term.isfinite().all() for term in model.train().losses(batch_for(model, config)).values())
        assert model.eval().predict(batch_for(model, config))[0].boxes.dtype == torch.float32


def test_a_rebuilt_model_has_the_same_parameters_in_the_same_order(settings, tmp_path):
    model, config, spec = build(settings)
    shutil.rmtree(tmp_path / "hub", ignore_errors=True)
    again = rebuild_detector(config, spec, model.state_dict())
    assert [(n, p.requires_grad) for n, p in again.named_parameters()] == [
        (n, p.requires_grad) for n, p in model.named_parameters()
    ]
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


@each_family
def test_one_and_two_ranks_give_the_same_update(settings, shapes, tmp_path):
    recipe = ("train", *settings, f"data.root={shapes}", "epochs=1", "batch_size=5", "optim=sgd", "optim.lr=0.01")
    for ranks in (1, 2):
        run(*recipe, "stop_at_step=1", f"trainer.devices={ranks}", f"run_dir={ranks}")
    alone, shared = (checkpoint(tmp_path / name) for name in "12")
    # After one step the EMA has come nine tenths of the way.
    travelled = 10 * distance(alone["ema"], {name.removeprefix("model."): t for name, t in alone["state_dict"].items()})
    assert distance(alone["state_dict"], shared["state_dict"]) < 1e-3 * travelled
    shutil.rmtree(tmp_path / "hub", ignore_errors=True)
    run("train", "resume=2")
    assert "val/bbox_ap" in rows(tmp_path / "2")[-1]


@pytest.mark.slow
@each_family
def test_it_overfits_a_few_images(settings):
    torch.manual_seed(0)
    model, config, _ = build(settings)
    batch, optimizer = batch_for(model, config), torch.optim.AdamW(model.parameters(), 2e-3, fused=True)

    for module in model.modules():
        if isinstance(getattr(module, "dropout", None), float):  # it is there to prevent just this
            module.dropout = 0.0

    def fits():
        with torch.no_grad():
            surest = [
                found[found.scores.argsort(descending=True)[: len(t)]]
                for found, t in zip(model.eval().predict(batch), batch.targets, strict=True)
            ]
        overlaps = [
            box_iou(t.boxes, f.boxes) * (t.labels[:, None] == f.labels)
            for f, t in zip(surest, batch.targets, strict=True)
        ]
        return all(overlap.amax(dim=1).min() > 0.6 for overlap in overlaps)

    assert not fits()
    for step in range(1, 1001):  # RF-DETR takes 200 to 300, depending on rounding
        sum(term.mean() for term in model.train().losses(batch).values()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), optimizer.zero_grad()
        if step % 10 == 0 and fits():
            break
    assert fits()


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_gradient_checkpointing_keeps_less_and_gives_the_same_gradient(backbone):
    def gradient_and_tensors_kept(checkpointed):
        model, config, _ = build([*RCNN, f"backbone.name={backbone}"])
        if checkpointed:
            checkpoint_activations(model)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(1) or tensor, lambda tensor: tensor):
            loss = sum(term.mean() for term in model.train().losses(batch_for(model, config)).values())
        loss.backward()
        return [p.grad for p in model.parameters()], len(kept)

    plain, checkpointed = gradient_and_tensors_kept(False), gradient_and_tensors_kept(True)
    torch.testing.assert_close(plain[0], checkpointed[0])
    assert checkpointed[1] < plain[1]


class Sound(Branching):
    def losses(self, batch):
        return {"fit": sum(parameter.sum() for parameter in self.parameters())}


@pytest.mark.parametrize(
    ("losses", "complaint"),
    [
        (Branching.losses, "rare.weight, rare.bias got no finite gradient"),
        (
            lambda self, batch: {"fit": Sound.losses(self, batch)["fit"] / len(batch.targets[0])},
            "no objects, the loss fit is not finite",
        ),
        (lambda self, batch: {str(len(batch.targets[0])): Sound.losses(self, batch)["fit"]}, "the same keys"),
        (
            lambda self, batch: torch.distributed.barrier() if torch.distributed.is_initialized() else {},
            "calls a collective",
        ),
        (lambda self, batch: torch.ones(()), "must return a dict"),
    ],
)
def test_the_checks_catch_a_users_mistakes(losses, complaint):
    detfit.check_detector(Sound(), 3)
    with pytest.raises(detfit.UserError, match=complaint):
        detfit.check_detector(type("Broken", (Sound,), {"losses": losses})(), 3)


def test_a_live_batch_norm_is_named_by_the_check_and_by_training(messages):
    model = Sound()
    model.norm = torch.nn.BatchNorm2d(8)
    with pytest.raises(detfit.UserError, match="trains the BatchNorm layers norm"):
        detfit.check_detector(model, 3)
    model.norm.running_var += 1
    detfit.check_detector(model, 3)
    assert messages == ["Training will freeze the pretrained BatchNorm layers norm."]
    build(RCNN)
    assert "GroupNorm replaces backbone.body.conv1.1" in messages[1]
