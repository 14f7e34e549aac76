from dataclasses import replace

import pytest
import torch
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.ops import box_iou, nms, roi_align

from detfit.models import precision
from detfit.models.norms import group_norm
from detfit.models.rcnn import geometry, heads, pooling, traced
from detfit.models.rcnn.nms import survivors
from detfit.models.rcnn.proposals import Proposals
from detfit.models.rcnn.voting import voted
from detfit.models.synthetic import synthetic_batch
from detfit.structures.batches import Batch, BatchTruth, ImageTruth, Instances
from detfit.structures.geometry import Resize
from tests.helpers import tiny_model

SMALL = Resize("longest", 64)


def random_boxes(count, seed):
    corners = 100 * torch.rand(count, 4, generator=torch.Generator().manual_seed(seed))
    return torch.cat([corners[:, :2], corners[:, :2] + 1 + corners[:, 2:]], dim=1)


def test_box_coding_is_torchvisions():
    boxes, references = random_boxes(300, 0), random_boxes(300, 1)
    deltas = heads.BOX_CODER.encode(boxes, references)
    torch.testing.assert_close(deltas, BoxCoder((10, 10, 5, 5)).encode_single(boxes, references), atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(
        heads.BOX_CODER.decode(deltas, references),
        BoxCoder((10, 10, 5, 5)).decode_single(deltas, references),
        atol=1e-3,
        rtol=1e-4,
    )


@pytest.mark.parametrize("pairs_at_once", [2**23, 600])
def test_matching_a_padded_batch_is_torchvisions_for_each_image(pairs_at_once, monkeypatch):
    monkeypatch.setattr(geometry, "_PAIRS_AT_ONCE", pairs_at_once)
    truth, candidates = random_boxes(15, 0).view(3, 5, 4), random_boxes(300, 1)
    truth[1, 2:] = truth[2] = 0
    matches = geometry.match(truth, candidates[None], 0.3, 0.7, rescue=True)
    found = torch.where(matches.positive, matches.truth, torch.where(matches.negative, -1, -2))
    for image, count in enumerate([5, 2]):
        expected = Matcher(0.7, 0.3, allow_low_quality_matches=True)(box_iou(truth[image, :count], candidates))
        assert torch.equal(found[image], expected)
    assert (found[2] == -1).all()


@pytest.mark.parametrize("chain", [2, 24, 100, 300])
def test_nms_of_a_batch_is_torchvisions_however_long_the_chains(chain):
    """In a chain, each box overlaps only its neighbours by more than the threshold."""
    in_a_row = torch.tensor([0.0, 0, 10, 10]) + 1.5 * torch.arange(chain)[:, None] * torch.tensor([1, 0, 1, 0])
    groups = [torch.stack([in_a_row, random_boxes(chain, 0)]), random_boxes(2 * 23, 1).view(2, 23, 4) / 4 + 50]
    found = survivors(groups, 0.7).split([chain, 23], dim=1)
    for alive, boxes in zip([*found[0], *found[1]], [*groups[0], *groups[1]], strict=True):
        assert alive.nonzero()[:, 0].tolist() == nms(boxes, -torch.arange(len(boxes)).float(), 0.7).tolist()
    assert found[0][0].sum() == chain // 2


def test_a_crowded_image_keeps_the_same_boxes_without_comparing_all_pairs_at_once(monkeypatch):
    groups = [random_boxes(2 * 300, 0).view(2, 300, 4), random_boxes(2 * 23, 1).view(2, 23, 4)]
    expected = survivors(groups, 0.7)
    monkeypatch.setattr("detfit.models.rcnn.nms._MOST_BOXES", 299)
    monkeypatch.setattr("detfit.models.rcnn.nms.pairwise_iou", None)
    assert torch.equal(survivors(groups, 0.7), expected) and not expected.all()


def test_mask_targets_are_aligned_roi_align():
    masks = [(torch.rand(shape) > 0.5).to(torch.uint8) for shape in ((3, 210, 220), (2, 230, 205))]
    images = [Instances(torch.zeros(len(own), 4), torch.zeros(len(own)), own) for own in masks]
    truth = BatchTruth.of([ImageTruth.of(image, image.masks.shape[1:]) for image in images])
    for image, own in enumerate(masks):
        boxes = torch.cat([random_boxes(8, 0), torch.tensor([[0, 0, 5, 5], [200, 205, own.shape[2], own.shape[1]]])])
        objects = torch.arange(10) % len(own)
        regions = torch.cat([objects[:, None], boxes], 1)
        expected = roi_align(own[:, None].float(), regions, 28, sampling_ratio=1, aligned=True)
        found = pooling.mask_targets(truth, torch.full((10,), image), objects, boxes, 28)
        torch.testing.assert_close(found, expected[:, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("samples", "aligned"), [(1, True), (2, True), (2, False)])
@pytest.mark.parametrize("gpu_path", [False, True])
def test_pooling_has_torchvisions_values_and_gradients(samples, aligned, device, gpu_path, monkeypatch):
    monkeypatch.setattr(precision, "GPU_TYPES", (device,) if gpu_path else ())
    maps = [torch.randn(2, 5, 256 // n, 320 // n, requires_grad=True, device=device) for n in (4, 8, 16)]
    extremes = torch.tensor([[0, 0, 320, 256], [319, 255, 320, 256], [0, 0, 0.5, 0.5]])
    boxes, images = torch.cat([random_boxes(20, 0), extremes]).to(device), torch.arange(23, device=device) // 15
    upstream = torch.randn(23, 5, 7, 7, device=device)

    def pooled_with_gradients():
        pooled = pooling.FeatureMaps(maps, (4, 8, 16)).pool(images, boxes, 7, samples, aligned)
        return pooled, *torch.autograd.grad(pooled, maps, upstream)

    ours = pooled_with_gradients()
    assert ("TorchvisionBackward" in ours[0].grad_fn.name()) == gpu_path
    assert gpu_path or all(map(torch.equal, ours, pooled_with_gradients())), "deterministic without being asked"
    levels = pooling.FeatureMaps(maps, (4, 8, 16)).levels_for(boxes)
    regions = torch.cat([images[:, None], boxes], dim=1)
    by_level = [roi_align(own, regions, 7, 1 / n, samples, aligned) for own, n in zip(maps, (4, 8, 16), strict=True)]
    expected = torch.stack(by_level)[levels, torch.arange(23, device=device)]
    torch.testing.assert_close(ours, (expected, *torch.autograd.grad(expected, maps, upstream)), atol=1e-4, rtol=1e-4)
    if device == "cpu":  # the export's, but for the box that is widened past its map
        stacked = traced.StackedMaps(maps, (4, 8, 16)).pool(images, boxes, 7, samples, aligned)
        torch.testing.assert_close(stacked[[*range(21), 22]], expected[[*range(21), 22]], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_group_norm_keeps_half_precision_and_its_layout_on_a_gpu(device, dtype, monkeypatch):
    monkeypatch.setattr(precision, "GPU_TYPES", (device,))
    norm, upstream = group_norm(16).to(device), torch.randn(2, 16, 9, 7, device=device)
    torch.nn.init.normal_(norm.weight)
    maps = (1 + 3 * torch.randn_like(upstream)).to(dtype, memory_format=torch.channels_last).requires_grad_()
    with torch.autocast(device, dtype):
        found = norm(maps)
    assert found.dtype == dtype and found.is_contiguous(memory_format=torch.channels_last)

    def with_gradients(values):
        return [own.float() for own in (values, *torch.autograd.grad(values, [maps, *norm.parameters()], upstream))]

    for ours, expected in zip(with_gradients(found), with_gradients(norm(maps.float())), strict=True):
        assert (ours - expected).norm() < 0.02 * expected.norm()


@pytest.mark.slow
def test_the_gpu_path_of_the_pyramid_compiles_to_one_graph(monkeypatch):
    monkeypatch.setattr(precision, "GPU_TYPES", ("cpu",))
    model = tiny_model()
    maps = model.backbone(torch.randn(1, 3, 64, 64))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(torch.compile(model.fpn, backend="eager", fullgraph=True)(maps), model.fpn(maps))


def test_the_gpu_path_gives_the_same_step_and_exact_does_not_take_it(monkeypatch):
    model, batch = tiny_model().train(), synthetic_batch([2, 0, 3], SMALL, 3, masks=True)

    def gradient():
        parts = torch.autograd.grad(sum(model.losses(batch).values()).sum(), list(model.parameters()))
        return torch.cat([part.flatten() for part in parts])

    expected = gradient()
    monkeypatch.setattr(precision, "GPU_TYPES", ("cpu",))
    assert 0 < (gradient() - expected).norm() < 1e-4 * expected.norm()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert torch.equal(gradient(), expected)


def test_sampling_is_uniform_and_indifferent_to_order():
    identities, seeds = torch.arange(100).expand(2000, -1), torch.arange(2000) * 7919
    matches = geometry.Matches(identities, identities < 20, identities >= 30)
    draws = geometry.sample(matches, identities, seeds, 24, 0.25).rows
    assert (draws[:, :6] < 20).all() and (draws[:, 6:] >= 30).all()
    shares = torch.bincount(draws.flatten()) / 2000
    torch.testing.assert_close(shares, torch.tensor([6 / 20] * 20 + [0] * 10 + [18 / 70] * 70), atol=0.05, rtol=0)
    order = torch.randperm(100)
    shuffled = geometry.Matches(*(values[:, order] for values in matches))
    assert torch.equal(order[geometry.sample(shuffled, identities[:, order], seeds, 24, 0.25).rows], draws)


def test_negatives_fill_up_for_missing_positives_and_padding_for_the_rest():
    identities = torch.arange(10).expand(3, -1)
    positive, negative = identities < torch.tensor([[4], [1], [4]]), identities >= torch.tensor([[4], [2], [9]])
    chosen = geometry.sample(geometry.Matches(identities, positive, negative), identities, torch.arange(3), 8, 0.25)
    assert (chosen.positive.sum(dim=1).tolist(), chosen.real.sum(dim=1).tolist()) == ([2, 1, 2], [8, 8, 3])
    assert (negative.gather(1, chosen.rows) | chosen.positive)[chosen.real].all()


def test_a_small_box_far_right_survives_assignment_and_decoding_under_bf16(monkeypatch):
    """The box head is made to answer with the targets that training gave it, in bf16 as it would."""
    box = torch.tensor([[1301.0, 11.0, 1311.0, 21.0]])
    target = Instances(box, torch.tensor([0]))
    batch = Batch(torch.zeros(1, 3, 32, 1344, dtype=torch.uint8), [(32, 1344)], [target], [0], [0])
    model = tiny_model("model.masks=false", "model.proposals=5000", "model.anchor_scale=2.5")
    assigned = []
    monkeypatch.setattr(model.roi_heads, "box_losses", lambda _, regions, unlabelled: assigned.append(regions) or {})
    with torch.autocast("cpu", torch.bfloat16):
        model.losses(batch)
        anchors = model.features(model.pixel_norm(batch.images))[1].anchors
        positives = [values[assigned[0].classes > 0] for values in assigned[0]]
        proposals, deltas = positives[0], positives[3].bfloat16()[:, None].expand(-1, 4, -1)
        monkeypatch.setattr(model.roi_heads.config, "__dict__", vars(model.roi_heads.config) | {"nms_threshold": 1.0})
        logits = torch.tensor([0.0, 9, 0, 0]).expand(len(proposals), -1)
        found = model.roi_heads.detections(proposals, logits, deltas, torch.tensor([32.0, 1344]), 0.05, 100)
    assert len(found) > 1, "the true box itself, and at least one proposal"
    assert (found.boxes - box).abs().max() < 0.05
    assert anchors.dtype == torch.float32 and box_iou(box, anchors).max() > 0.5


def test_an_images_loss_does_not_depend_on_its_neighbours():
    model = tiny_model().train()
    beside_few, beside_many = (model.losses(synthetic_batch([2, count], SMALL, 3, masks=True)) for count in (0, 5))
    for name, term in beside_few.items():
        assert term[0].item() == pytest.approx(beside_many[name][0].item(), rel=1e-4)


@pytest.mark.parametrize("counts", [[0, 0], [0, 3], [2, 1]])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_any_batch_gives_the_same_keys_and_a_finite_gradient_everywhere(counts, dtype):
    model = tiny_model().train()
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        terms = model.losses(synthetic_batch(counts, SMALL, 3, masks=True))
    assert {name: (term.shape, term.dtype) for name, term in terms.items()} == dict.fromkeys(
        ["rpn_objectness", "rpn_box", "class", "box", "mask"], ((2,), torch.float32)
    )
    sum(terms.values()).sum().backward()
    assert [name for name, p in model.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []


def test_an_object_without_a_mask_trains_the_boxes_only():
    batch = synthetic_batch([2], SMALL, 3, masks=True)
    bare = [replace(target, masks=0 * target.masks) for target in batch.targets]
    terms = tiny_model().train().losses(replace(batch, targets=bare))
    assert terms["mask"] == 0 < terms["rpn_box"]


@pytest.mark.parametrize("convolutions", [1, 2])
def test_anchors_scored_from_patches_have_the_values_and_gradients_of_whole_maps(convolutions):
    rpn = tiny_model(f"model.rpn_convs={convolutions}").rpn.double()
    for parameter in rpn.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    sides = [(6, 10), (3, 5), (2, 3), (1, 2), (1, 1)]
    features = [torch.randn(2, 16, *side, dtype=torch.float64, requires_grad=True) for side in sides]
    whole = concat_box_prediction_layers(*rpn.head(features))
    chosen = torch.randperm(len(whole[0]))
    maps = pooling.FeatureMaps(features, [])
    patchwise = rpn.score_chosen(maps, chosen // (len(chosen) // 2), chosen % (len(chosen) // 2))

    def with_gradients(logits, deltas):
        loss = (logits.sin() * chosen).mean() + deltas.cos().sum()
        return logits, deltas, *torch.autograd.grad(loss, [*features, *rpn.parameters()])

    expected = with_gradients(whole[0][chosen, 0].float(), whole[1][chosen].float())
    torch.testing.assert_close(with_gradients(*patchwise), expected)


@pytest.mark.parametrize(("refine", "left"), [(False, 12), (True, 14)])
def test_refining_moves_a_box_twice(refine, left, monkeypatch):
    model, box = tiny_model(f"model.refine_boxes={refine}").eval(), torch.tensor([[10.0, 10, 30, 30]])
    monkeypatch.setattr(
        model.rpn, "propose", lambda *_: Proposals(box[None], torch.tensor([[0]]), torch.tensor([[True]]))
    )
    predictor = model.roi_heads.box_predictor.requires_grad_(False)
    for parameter in predictor.parameters():
        parameter.zero_()
    predictor.cls_score.bias[2] = 9
    predictor.bbox_pred.bias[2 * 4] = 1  # that class's boxes go right by a tenth of their width
    (found,) = model.predict(synthetic_batch([0], SMALL, 3, masks=True))
    assert (found.labels.tolist(), found.boxes.tolist()) == ([1], [[left, 10, left + 20, 30]])
    predictor.bbox_pred.bias[:] = torch.nan
    assert not len(model.predict(synthetic_batch([0], SMALL, 3, masks=True))[0])


def test_a_box_moves_to_the_mean_of_near_boxes_by_their_overlap_and_their_score_for_its_class():
    boxes = torch.tensor([[1000.0, 0, 1100, 100], [0, 0, 10, 10], [0, 0, 0, 0]])
    # The first box itself, then IoUs of 0.8, 0.8 and 0.6 with it, and padding.
    voters = torch.tensor([[1000.0, 0, 1100, bottom] for bottom in (100, 80, 125, 60)] + [[0.0] * 4])
    scores = torch.tensor([[0, 0.5], [0, 0.5], [1, 0], [0, 1], [torch.nan, torch.nan]])
    with torch.autocast("cpu", torch.bfloat16):
        (moved,) = voted(boxes[None], torch.tensor([[1, 1, 0]]), voters[None], scores[None])
    expected = [[1000.0, 0, 1100, (0.3 * 100 + 0.1 * 80) / 0.4], [0, 0, 10, 10], [0, 0, 0, 0]]
    torch.testing.assert_close(moved, torch.tensor(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize("least_score", [0.02, 1.0])
def test_voting_moves_only_the_boxes_and_the_same_in_parts(least_score, monkeypatch):
    proposals = random_boxes(300, 0)
    logits = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
    given = proposals, logits, torch.zeros(300, 4, 4), torch.tensor([200.0, 200]), least_score, 100
    plain, voting = (tiny_model(f"model.box_voting={on}").roi_heads for on in (False, True))
    before, after = plain.detections(*given), voting.detections(*given)
    assert torch.equal(before.scores, after.scores) and torch.equal(before.labels, after.labels)
    assert (box_iou(before.boxes, after.boxes).diagonal() > 0.7).all()
    assert ((before.boxes - after.boxes).abs() > 1).any() == (least_score < 1)
    monkeypatch.setattr(heads, "_VOTED_AT_ONCE", 7)
    torch.testing.assert_close(voting.detections(*given).boxes, after.boxes)


@pytest.mark.parametrize(("norm", "same"), [("layer", True), ("group", False)])
def test_with_layer_norm_a_pyramid_gives_a_window_the_features_that_it_has_in_its_image(norm, same):
    model = tiny_model(f"model.norm={norm}")
    shapes = list(zip(model.backbone.channels, model.backbone.strides, strict=True))
    maps = [
        torch.randn(1, channels, 64 // stride, 256 // stride) + torch.arange(256 // stride)
        for channels, stride in shapes
    ]
    whole, window = model.fpn(maps)[0], model.fpn([item[..., : item.shape[3] // 2] for item in maps])[0]
    assert torch.allclose(whole[..., :8], window[..., :8], atol=1e-4) == same
