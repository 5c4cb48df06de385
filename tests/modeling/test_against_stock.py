"""Each part that replaces one of Detectron2's gives its outputs and its gradients."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import build_model
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes, ImageList, Instances, pairwise_iou
from detectron2.utils.events import EventStorage
from hypothesis import given, settings
from hypothesis import strategies as st

from ismt.config_files import flatten, load_config, set_key
from ismt.modeling.convolutions import speed_up_convolutions
from ismt.modeling.matching import BACKGROUND, IGNORED, Targets, match, regression_targets, sample
from ismt.modeling.meta_arch import InteractiveRCNN, Lesson
from ismt.modeling.pooler import PyramidPooler
from ismt.modeling.precision import autocast
from ismt.modeling.pyramid import Pyramid
from ismt.modeling.unfolded import UnfoldedConvolution
from ismt.modeling.winograd import WinogradConvolution

quick = settings(max_examples=30, derandomize=True, deadline=None)
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")),
]
SIDE = 320


def boxes(low=-60, least_side=0, most=6):
    """Boxes that may be empty, or lie partly or wholly outside the image."""
    box = st.tuples(*[st.integers(low * 4, (SIDE + 40) * 4)] * 2, *[st.integers(least_side * 4, 2000)] * 2)
    rows = st.lists(box.map(lambda b: [b[0], b[1], b[0] + b[2], b[1] + b[3]]), max_size=most)
    # Off the cells' exact edges, where ROIAlign jumps and rounding decides the side.
    return rows.map(lambda rows: torch.tensor(rows).reshape(-1, 4) / 4 + 0.013)


def assert_same(ours, theirs, inputs, tolerance=1e-4):
    weights = torch.randn_like(theirs)
    pairs = [
        (ours, theirs),
        *zip(*(torch.autograd.grad(y, inputs, weights, materialize_grads=True) for y in (ours, theirs)), strict=True),
    ]
    for got, wanted in pairs:
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * max(1, wanted.abs().max().item()))


def make_pooler(ratio):
    cfg = load_config("small/ismt.yaml", ["MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO", str(ratio)])
    return PyramidPooler(cfg, {f"p{level}": ShapeSpec(channels=3, stride=2**level) for level in (3, 4, 5)})


@quick
@given(first=boxes(), second=boxes().filter(len), ratio=st.sampled_from([0, 1, 2]))
def test_pooler(first, second, ratio):
    torch.manual_seed(0)
    pooler = make_pooler(ratio)
    maps = {f"p{k}": torch.randn(2, 3, 256 >> k, SIDE >> k, requires_grad=True) for k in (3, 4, 5)}
    ours = pooler.pool(Pyramid(maps, [(256, SIDE)] * 2), [first, second])
    assert_same(ours, pooler(list(maps.values()), [Boxes(first), Boxes(second)]), list(maps.values()))


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_features_do_not_move_a_box(device):
    maps = {f"p{k}": torch.zeros(1, 3, 64 >> k, 1280 >> k, device=device, dtype=torch.bfloat16) for k in (3, 4, 5)}
    maps["p3"] += torch.arange(160, device=device) - 128
    with autocast(torch.device(device), torch.bfloat16):
        pooled = make_pooler(2).pool(
            Pyramid(maps, [(64, 1280)]), [torch.tensor([[1027.9, 8, 1043.9, 24]], device=device)]
        )
    assert (pooled.float().mean().item() + 128.5) * 8 == pytest.approx(1035.9, abs=0.01)


@quick
@given(shape=st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 13), st.integers(1, 13)))
def test_winograd(shape):
    torch.manual_seed(0)
    inputs = [torch.randn(size, requires_grad=True) for size in (shape, (4, shape[1], 3, 3), (4,))]
    assert_same(WinogradConvolution.apply(*inputs), torch.conv2d(*inputs, padding=1), inputs, 2e-5)


@quick
@given(shape=st.tuples(*[st.integers(1, 3)] * 2, *[st.integers(1, 9)] * 2), stride=st.integers(1, 2))
def test_unfolded_convolution(shape, stride):
    torch.manual_seed(0)
    inputs = [torch.randn(size, requires_grad=True) for size in (shape, (4, shape[1], 3, 3), (4,))]
    assert_same(UnfoldedConvolution.apply(*inputs, stride), torch.conv2d(*inputs, stride, padding=1), inputs, 2e-5)


@pytest.mark.parametrize(
    "channels, side, stride", [(8, 20, 1), (8, 4, 2), (64, 27, 1), (96, 33, 1), (96, 33, 2), (128, 7, 1), (128, 9, 2)]
)
def test_convolution_with_frozen_norm(channels, side, stride):
    torch.manual_seed(0)
    stock = Conv2d(channels, channels, 3, stride, 1, bias=False, norm=FrozenBatchNorm2d(channels))
    for buffer in stock.norm.buffers():
        buffer.uniform_(0.5, 2)
    ours = copy.copy(stock)
    speed_up_convolutions(ours)
    x = torch.randn(1, channels, side, side, requires_grad=True)
    assert_same(ours(x), stock(x), [x, stock.weight])
    with torch.no_grad():
        torch.testing.assert_close(ours(x), stock(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("side, stride", [(5, 1), (9, 2), (12, 1)])
@pytest.mark.parametrize("frozen_norm", [False, True])
def test_convolution_in_bf16(side, stride, frozen_norm):
    torch.manual_seed(0)
    stock = Conv2d(32, 64, 3, stride, 1, bias=not frozen_norm, norm=FrozenBatchNorm2d(64) if frozen_norm else None)
    ours = copy.copy(stock)
    speed_up_convolutions(ours)
    x = torch.randn(2, 32, side, side, requires_grad=True)
    with autocast(x.device, torch.bfloat16):
        y = ours(x)
    assert y.dtype == torch.bfloat16
    assert_same(y.float(), stock(x), [x, *stock.parameters()], 0.02)


@quick
@given(truth=boxes(0, 1), others=boxes(0, 1, 30), for_rpn=st.booleans())
def test_matching(truth, others, for_rpn):
    rule = Matcher([0.3, 0.7], [0, -1, 1], True) if for_rpn else Matcher([0.5], [0, 1])
    candidates = torch.cat([others, truth + 0.5, torch.tensor([[0.0, 0, 9, 9]])])
    labels, matched = match(candidates.T, Targets(truth, torch.zeros(len(truth)).long(), truth[:0]), rule)
    stock_matched, stock_labels = rule(pairwise_iou(Boxes(truth), Boxes(candidates)))
    assert labels.tolist() == [{1: 0, 0: BACKGROUND, -1: IGNORED}[label] for label in stock_labels.tolist()]
    assert torch.equal(matched, stock_matched)
    if len(truth):
        transform = Box2BoxTransform((10.0, 10.0, 5.0, 5.0))
        goals = truth[matched]
        torch.testing.assert_close(
            regression_targets(candidates, goals, transform),
            transform.get_deltas(candidates, goals),
            rtol=1e-4,
            atol=1e-3,
        )


def test_boxes_inside_a_crowd_are_not_background():
    targets = Targets.upload(np.array([[0, 0, 100, 100, -1], [10, 10, 30, 30, 2]], np.float32), torch.device("cpu"))
    candidates = torch.tensor([[50.0, 50, 70, 70], [10, 10, 30, 31], [95, 95, 130, 130]])
    assert match(candidates.T, targets, Matcher([0.5], [0, 1]))[0].tolist() == [IGNORED, 2, BACKGROUND]


@quick
@given(row=st.lists(st.sampled_from([0, 3, BACKGROUND, IGNORED]), min_size=1, max_size=40), count=st.integers(1, 30))
def test_sampling_draws_the_stock_numbers_without_repeats(row, count):
    positions, labels = sample(torch.tensor([row]), count, 0.25)
    positives = min(sum(label >= 0 for label in row), count // 4)
    assert (labels >= 0).sum() == positives
    assert (labels == BACKGROUND).sum() == min(row.count(BACKGROUND), count - positives)
    assert len(set(positions[0].tolist())) == positions.shape[1]
    assert all(label in (row[i], IGNORED) for i, label in zip(positions[0], labels[0], strict=True))


def test_sampling_is_uniform():
    torch.manual_seed(0)
    positions, _ = sample(torch.tensor([[0] * 4 + [BACKGROUND] * 12]).repeat(8000, 1), 8, 0.25)
    assert (positions.flatten().bincount() / 8000).tolist() == pytest.approx([0.5] * 16, abs=0.03)


@cache
def shared_twins():
    return twins("cpu")


def twins(device):
    """Our detector and a stock one with its weights. Both sample every box, so that chance plays no part."""
    cfg = load_config(
        "small/ismt.yaml", ["ISMT.HEADS", "FCROIHeads", "ISMT.DROPBLOCK_RATE", "0", "MODEL.PRECISION", "fp32"]
    )
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = 3
    cfg.MODEL.RPN.BATCH_SIZE_PER_IMAGE = cfg.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE = 4000
    cfg.MODEL.RESNETS.DEPTH, cfg.MODEL.RESNETS.RES2_OUT_CHANNELS, cfg.MODEL.RESNETS.WIDTH_PER_GROUP = 50, 16, 4
    stock_cfg = get_cfg()
    for key, value in flatten(cfg):
        if key in dict(flatten(stock_cfg)) and key not in ("MODEL.META_ARCHITECTURE", "MODEL.PROPOSAL_GENERATOR.NAME"):
            set_key(stock_cfg, key, value)
    stock_cfg.MODEL.DEVICE, stock_cfg.MODEL.ROI_HEADS.NAME = device, "StandardROIHeads"
    torch.manual_seed(0)
    ours, stock = InteractiveRCNN(cfg).to(device), build_model(stock_cfg)
    for name, buffer in ours.named_buffers():
        if name.endswith("conv3.norm.weight"):
            buffer.fill_(0.2)
    weights = {
        k.replace("roi_heads.0", "roi_heads"): v for k, v in ours.state_dict().items() if not k.startswith("teacher")
    }
    stock.load_state_dict(weights)
    return ours, stock


def random_pyramid(sizes, seed):
    torch.manual_seed(seed)
    height, width = (-(-max(sides) // 64) * 64 for sides in zip(*sizes, strict=True))
    maps = {f"p{k}": torch.randn(len(sizes), 96, height >> k, width >> k) * 5 for k in (3, 4, 5, 6)}
    return Pyramid({name: level.requires_grad_() for name, level in maps.items()}, sizes)


pyramids = st.builds(
    random_pyramid, st.lists(st.tuples(*[st.integers(1, 128)] * 2), min_size=1, max_size=3), st.integers(0, 99)
)


def assert_same_rows(got, wanted):
    """In any order, because equal scores may be sorted either way."""
    assert len(got) == len(wanted)
    assert not len(got) or (got[:, None] - wanted).abs().amax(2).amin(0).max() < 0.01


@quick
@given(pyramid=pyramids, training=st.booleans())
def test_proposals(pyramid, training):
    ours, stock = shared_twins()
    rpn, maps = stock.proposal_generator.train(training), [*pyramid.maps.values()]
    sizes = pyramid._corners[:, [1, 0]].int().tolist()
    rpn.label_and_sample_anchors, rpn.losses = lambda *_: (None, None), lambda *_: {}
    wanted, _ = rpn(ImageList(maps[0], sizes), pyramid.maps, gt_instances=[])
    for got, theirs in zip(ours.proposal_generator.propose(pyramid, training), wanted, strict=True):
        assert_same_rows(got[got[:, 2] > got[:, 0]], theirs.proposal_boxes.tensor)


@quick
@given(pyramid=pyramids)
def test_the_rpn_head_at_chosen_anchors(pyramid):
    rpn, maps = shared_twins()[0].proposal_generator, [*pyramid.maps.values()]
    logits, deltas = (torch.cat([x.permute(0, 2, 3, 1).flatten(1) for x in part], 1) for part in rpn.rpn_head(maps))
    dense = torch.cat([logits[..., None], deltas.unflatten(1, (-1, 4))], 2)
    positions = torch.randint(dense.shape[1], (len(dense), 40))
    positions[:, :2] = torch.tensor([0, dense.shape[1] - 1])
    logits, deltas = rpn.predict_at(pyramid, positions)
    got, wanted = torch.cat([logits[..., None], deltas], 2), dense.take_along_dim(positions[..., None], 1)
    assert_same(got, wanted, [*maps, *rpn.parameters()])


@pytest.mark.parametrize("device", DEVICES)
def test_the_rpn_s_scores_and_deltas_are_not_rounded_to_bf16(device):
    rpn, pyramid = twins(device)[0].proposal_generator, random_pyramid([(128, 128)], 0)
    pyramid = Pyramid({name: level.to(device, torch.bfloat16) for name, level in pyramid.maps.items()}, [(128, 128)])
    with autocast(pyramid.device, torch.bfloat16):
        _, scores, _ = rpn._best_of_each_level(pyramid, 300)
        sampled = rpn.predict_at(pyramid, torch.arange(100, device=device)[None])
    assert all((values != values.bfloat16()).float().mean() > 0.9 for values in (scores, *sampled))


@quick
@given(
    proposals=boxes(least_side=1, most=12).filter(len), padding=st.integers(0, 2), least=st.sampled_from([0, 0.3, 1])
)
def test_detections_from_proposals(proposals, padding, least):
    torch.manual_seed(0)
    (head,), stock = shared_twins()[0].teacher["roi_heads"], shared_twins()[1].roi_heads
    pooled, stock.box_predictor.test_score_thresh = torch.randn(len(proposals) + padding, 96, 7, 7) * 30, least
    padded, pyramid = torch.cat([proposals, torch.zeros(padding, 4)]), random_pyramid([(200, SIDE)], 0)
    with torch.no_grad():
        (got,) = head.detect(pooled, padded[None], pyramid, least)
        outputs = stock.box_predictor(stock.box_head(pooled[: len(proposals)]))
        (found,), _ = stock.box_predictor.inference(outputs, [Instances((200, SIDE), proposal_boxes=Boxes(proposals))])
    wanted = torch.column_stack([found.pred_boxes.tensor, found.scores, found.pred_classes])
    assert_same_rows(torch.from_numpy(got), wanted)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [[], [[8, 10, 50, 44, 1], [30, 2, 90, 60, 2]]])
def test_whole_model_losses_and_gradients(device, rows, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    ours, stock = twins(device)
    image, targets = torch.randint(256, (3, 70, 100), dtype=torch.uint8), np.array(rows, np.float32).reshape(-1, 5)
    truth = Instances(
        (70, 100), gt_boxes=Boxes(torch.tensor(targets[:, :4])), gt_classes=torch.tensor(targets[:, 4]).long()
    )
    with EventStorage():
        wanted = stock([{"image": image, "instances": truth}])
    # The stock RPN divides by the number of anchors that it wanted, not by the number that there were.
    anchors = stock.proposal_generator.anchor_generator(
        [*stock.backbone(stock.preprocess_image([{"image": image}]).tensor).values()]
    )
    used = (stock.proposal_generator.label_and_sample_anchors(anchors, [truth.to(device)])[0][0] >= 0).sum() / 4000
    wanted = torch.stack(
        [wanted["loss_rpn_cls"] / used, wanted["loss_rpn_loc"] / used, wanted["loss_cls"], wanted["loss_box_reg"]]
    )
    (got,) = ours([Lesson(image, targets)])
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-6)
    got.sum().backward()
    wanted.sum().backward()
    for name, parameter in ours.named_parameters():
        if parameter.requires_grad:
            theirs = stock.get_parameter(name.replace("roi_heads.0", "roi_heads")).grad
            assert (parameter.grad - theirs).norm() <= 2e-3 * theirs.norm() + 1e-7, name


@pytest.mark.parametrize("device", DEVICES)
def test_batched_detections_equal_the_stock_ones_of_single_images(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    ours, stock = twins(device)
    sizes = [(70, 100), (120, 64), (65, 110), (10, 10)]
    inputs = [
        {"image": torch.randint(256, (3, *size), dtype=torch.uint8), "height": 200, "width": 300} for size in sizes
    ]
    for one, result in zip(inputs, ours.eval()(inputs), strict=True):
        with torch.no_grad():
            got, wanted = result["instances"], stock.eval()([one])[0]["instances"].to("cpu")
        assert len(got) == len(wanted) > 0
        torch.testing.assert_close(got.scores, wanted.scores)
        distances = (got.pred_boxes.tensor[:, None] - wanted.pred_boxes.tensor).abs().amax(2)
        assert (distances + (got.pred_classes[:, None] != wanted.pred_classes)).amin(1).max() < 0.01
