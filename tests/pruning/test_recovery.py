"""Choosing channels with data, and mending the cut, on every awkward network and on hostile data."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import slimcut
from slimcut.graph.example import call, tensors_in
from slimcut.graph.layers import layer_call
from slimcut.graph.record import record
from slimcut.pruning.budget import Budget
from slimcut.pruning.calibration import Calibration
from slimcut.pruning.linear.moments import Moments
from slimcut.pruning.linear.unfolding import Unfolding, rows_at
from slimcut.pruning.pruner import Pruner
from slimcut.pruning.request import Request
from slimcut.pruning.score.surgeon import Reader, removal_errors
from tests.oracles import enliven, outputs
from tests.patterns import PATTERNS, Net, block, chain

EXAMPLE = torch.randn(2, 3, 8, 8)


def pictures(count, shape=(3, 8, 8)):
    """Noise with a colour of its own in each image, so that pooled outputs differ."""
    return torch.randn(count, *shape) + torch.randn(count, shape[0], *[1] * (len(shape) - 1))


def error(model, original, inputs):
    """Against how much the original's outputs vary between samples."""
    pairs = list(zip(outputs(model, inputs), outputs(original, inputs), strict=True))
    return sum(float((a - b).square().sum() / (b - b.mean(0)).square().sum()) for a, b in pairs) / len(pairs)


def duplicate_channels(conv, norm, step=2):
    """Every odd channel becomes a copy of the one before it."""
    with torch.no_grad():
        for tensor in (conv.weight, norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor[1::step] = tensor[::step]


@pytest.mark.parametrize("pattern", PATTERNS.values(), ids=PATTERNS)
def test_the_refit_beats_the_plain_cut_on_unseen_inputs(pattern):
    def batch(count):
        inputs = tuple(pictures(count, shape[1:]) for shape in pattern.shapes)
        return inputs if len(inputs) > 1 else inputs[0]

    model, unseen = enliven(pattern.build(), batch(32)), batch(64)
    result = slimcut.prune(model, pattern.example(), ratio=0.5, scope="layer", data=[batch(48) for _ in range(3)])
    assert (result.criterion, result.recovery) == ("reconstruction", "refit")
    assert error(result.model, model, unseen) < 0.8 * error(result.unrecovered, model, unseen)
    for new, plain in zip(result.model.parameters(), result.unrecovered.parameters(), strict=True):
        assert (new.shape, new.stride(), new.requires_grad) == (plain.shape, plain.stride(), plain.requires_grad)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(6, 4, (3, 2), stride=(2, 1), padding=(2, 0), dilation=(2, 1), groups=2), (6, 9, 5)),
        (nn.Conv2d(6, 12, 3, padding=1, groups=6), (6, 5, 5)),
        (nn.ConvTranspose2d(6, 4, 3, stride=2, padding=1, output_padding=1, groups=2), (6, 4, 3)),
        (nn.ConvTranspose1d(6, 4, 3, stride=3, dilation=2), (6, 5)),
        (nn.Conv3d(4, 3, 2, padding=1), (4, 3, 4, 5)),
        (nn.Linear(30, 4), (30,)),
    ],
)
@pytest.mark.parametrize("most_columns", [4608, 12])
def test_unfolding_computes_what_the_layer_does(layer, shape, most_columns, monkeypatch):
    monkeypatch.setattr("slimcut.pruning.linear.unfolding.MOST_COLUMNS", most_columns)
    inputs = torch.randn(2, *shape)
    [op] = [op for op in record(layer, inputs).ops if layer_call(op)]
    unfolding, output = Unfolding.of(op, layer_call(op)), layer(inputs)
    places = torch.arange(output[:, 0].numel())
    matrix = unfolding.matrix(layer.weight)
    products = unfolding.patches(op, inputs, output.shape, places) @ matrix.mT
    rows = torch.stack([unfolding.summed(row) for row in products.unbind(1)])
    torch.testing.assert_close(rows + layer.bias, rows_at(output, places))
    assert torch.equal(unfolding.write(matrix, torch.zeros_like(layer.weight)), layer.weight)


def test_moments_in_weighted_pieces_give_the_least_squares_fit():
    inputs, targets = 100 + torch.randn(1, 3000, 5), torch.randn(1, 3000, 2)
    inputs[:, 1000:] += 1
    targets += inputs[..., :2]
    moments = Moments()
    moments.add(inputs[:, :1000].clone(), targets[:, :1000], 1)
    moments.add(inputs[:, 1000:].clone(), targets[:, 1000:], 2)
    inputs, targets = (torch.cat([each[0], each[0, 1000:]]).double() for each in (inputs, targets))
    exact = torch.linalg.lstsq(inputs - inputs.mean(0), targets - targets.mean(0)).solution
    matrix, intercept = (each[0].double() for each in moments.solve(torch.zeros(1, 2, 5)))
    torch.testing.assert_close(matrix.T, exact, atol=1e-3, rtol=0)
    torch.testing.assert_close(inputs.mean(0) @ matrix.T + intercept, targets.mean(0), atol=1e-3, rtol=0)


def test_a_second_solution_is_the_change_that_more_rows_make():
    inputs, targets, prior = torch.randn(1, 400, 5), torch.randn(1, 400, 2), torch.randn(1, 2, 5)
    whole, stepwise = Moments(), Moments()
    whole.add(inputs.clone(), targets)
    stepwise.add(inputs[:, :100].clone(), targets[:, :100])
    matrix, intercept = stepwise.solve(prior)
    stepwise.add(inputs[:, 100:].clone(), targets[:, 100:] - inputs[:, 100:] @ matrix.mT - intercept)
    change, shift = stepwise.solve(prior - matrix)
    torch.testing.assert_close((matrix + change, intercept + shift), whole.solve(prior))


def test_sums_in_8_bits_give_the_fit_of_float32(monkeypatch):
    inputs = (torch.randn(1, 4000, 60) @ torch.randn(60, 800) / 8 + torch.randn(1, 4000, 800)).relu() * torch.rand(800)
    targets, fits = inputs @ torch.randn(800, 3) + torch.randn(1, 4000, 3), []
    for has_them in (True, False):
        monkeypatch.setattr("slimcut.pruning.linear.moments.cpu_has", lambda _, answer=has_them: answer)
        (moments := Moments()).add(inputs.clone(), targets)
        fits.append(inputs @ moments.solve(torch.zeros(1, 3, 800))[0].mT)
    assert 0 < (fits[0] - fits[1]).std() < 0.01 * fits[1].std()


@pytest.mark.parametrize("offset", [0, 300], ids=["bears it", "does not"])
def test_bfloat16_is_used_only_by_a_model_that_bears_it_and_refits_as_well(monkeypatch, offset):
    data = pictures(400)
    model = enliven(chain(block(16, 16), nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), width=16), data)
    model.layers[1].bias.data += offset
    model.layers[2].running_mean += offset
    usual = slimcut.prune(model, EXAMPLE, ratio=0.5, data=data).model
    monkeypatch.setattr("slimcut.pruning.calibration.cpu_has", lambda _: True)
    monkeypatch.setattr("slimcut.pruning.calibration._LONG", 0)
    quick, unseen = slimcut.prune(model, EXAMPLE, ratio=0.5, data=data).model, pictures(64)
    assert torch.equal(quick(unseen), usual(unseen)) == bool(offset)
    assert error(quick, model, unseen) < 1.2 * error(usual, model, unseen)


def test_the_surgeons_errors_add_up_to_those_of_a_real_refit():
    inputs = torch.randn(500, 60, dtype=torch.float64) @ torch.randn(60, 60, dtype=torch.float64)
    weights = torch.randn(60, 4, dtype=torch.float64) * (1.5 ** torch.randperm(30)).repeat_interleave(2)[:, None]
    errors = removal_errors([Reader(torch.linalg.inv(inputs.T @ inputs), weights, 2)])
    kept = inputs[:, (errors > errors.median()).repeat_interleave(2)]
    residual = inputs @ weights - kept @ torch.linalg.lstsq(kept, inputs @ weights).solution
    torch.testing.assert_close(errors[errors <= errors.median()].sum(), residual.square().sum(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: chain(block(16, 8), width=8),
        lambda: chain(block(16, 8, groups=2), width=8),
        lambda: chain(nn.ConvTranspose2d(16, 8, 2, 2), nn.ReLU(), width=8),
        lambda: Net(lambda m, x: torch.cat([m.a(x), x], 1), 24, a=block(16, 8)),
        PATTERNS["flatten nchw"].build,
    ],
    ids=["conv", "grouped", "transposed", "concat", "linear"],
)
def test_one_of_each_duplicate_pair_goes_and_nothing_is_lost(build):
    model = enliven(build(), pictures(32))
    duplicate_channels(*model.stem[:2])
    result = slimcut.prune(model, EXAMPLE, ratio={"stem": 0.5}, data=pictures(600))
    assert [position // 2 for position in result.plan.axis("stem.0.weight", 0).keep] == list(range(8))
    unseen = pictures(64)
    assert error(result.model, model, unseen) < 0.003 < 0.03 < error(result.unrecovered, model, unseen)


def test_duplicates_in_a_residual_trunk_and_through_a_depthwise_layer_go_too():
    model = Net(lambda m, x: m.b(x + m.a(x)), 16, a=block(16, 16), b=block(16, 16, groups=16))
    enliven(model, pictures(32))
    for layers in (model.stem, model.a, model.b):
        duplicate_channels(*layers[:2])
    small = slimcut.prune(model, EXAMPLE, ratio={"stem": 0.5}, data=pictures(600)).model
    assert small.b[0].groups == 8
    assert error(small, model, pictures(64)) < 0.003


def test_a_block_repairs_the_error_that_its_shortcut_carries():
    class Repairable(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.poor, self.rich = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 4, 1), nn.Conv2d(3, 4, 3, padding=1)

        def forward(self, x):
            return self.poor(self.stem(x)) + self.rich(x)

    model = Repairable()
    small = slimcut.prune(model, EXAMPLE, ratio={"stem": 0.875}, data=pictures(200)).model
    assert small.stem.out_channels == 1
    assert error(small, model, pictures(16)) < 1e-4


def test_a_sum_written_over_a_layers_input_is_refitted():
    model = enliven(Net(lambda m, x: x.add_(m.a(x)), 16, a=block(16, 16)[:2]), pictures(32))
    result, unseen = slimcut.prune(model, EXAMPLE, ratio={"stem": 0.25}, data=pictures(300)), pictures(64)
    assert error(result.model, model, unseen) < 0.5 * error(result.unrecovered, model, unseen)


def test_a_budget_takes_from_the_branch_that_the_output_feels_least():
    model = Net(lambda m, x: m.a(x) + 0.01 * m.b(x), 8)
    model.a, model.b = (nn.Sequential(block(16, 32), block(32, 8)) for _ in range(2))
    model.tail = block(8, 12)
    enliven(model, pictures(32))
    for criterion in ("reconstruction", "taylor"):
        widths = slimcut.prune(model, EXAMPLE, max_macs="70%", data=pictures(200), criterion=criterion).widths
        assert widths["b.0.0"][1] <= 16 < 28 <= widths["a.0.0"][1]


def test_the_norm_criterion_removes_the_smallest_filters():
    model = chain(width=16)
    model.stem[0].weight.data[4:12] *= 0.1
    plan = slimcut.prune(model, EXAMPLE, ratio={"stem": 0.5}, criterion="norm").plan
    assert plan.axis("stem.0.weight", 0).keep == (0, 1, 2, 3, 12, 13, 14, 15)


def test_train_mode_agrees_with_eval_mode_after_a_refit():
    data = pictures(512)
    model = enliven(PATTERNS["residual add"].build(), data)
    small = slimcut.prune(model, EXAMPLE, ratio=0.6, scope="layer", data=data).model
    expected = small(data)
    assert (copy.deepcopy(small).train()(data) - expected).norm() < 0.1 * (expected - expected.mean(0)).norm()


@pytest.mark.parametrize("criterion", ["reconstruction", "taylor"])
@pytest.mark.parametrize(
    "data",
    [pictures(1), pictures(3), torch.zeros(40, 3, 8, 8), pictures(1).expand(40, -1, -1, -1), 1e6 * pictures(40)],
    ids=["one image", "three images", "blank", "all alike", "huge values"],
)
def test_hostile_calibration_data_gives_finite_weights(data, criterion):
    model = enliven(PATTERNS["residual add"].build(), pictures(32))
    model.stem[1].weight.data[:12] = model.stem[1].bias.data[:12] = model.a[1].weight.data[:] = 0
    small = slimcut.prune(model, EXAMPLE, max_params="50%", data=data, criterion=criterion).model
    assert all(each.isfinite().all() for each in (*small.state_dict().values(), small(pictures(4))))


def test_a_refit_that_is_worse_on_held_out_samples_is_dropped(monkeypatch):
    def spoil(_original, student, *_):
        student.head.weight.data.neg_()

    monkeypatch.setattr("slimcut.pruning.recover.mend.refit", spoil)
    model = enliven(chain(width=16), pictures(32))
    result = slimcut.prune(model, EXAMPLE, ratio=0.1, data=pictures(90))
    assert result.recovery == "none"
    assert result.model is result.unrecovered
    assert any("not kept" in warning for warning in result.warnings)


def test_a_layer_too_wide_for_one_covariance_is_still_mended(monkeypatch):
    monkeypatch.setattr("slimcut.pruning.linear.unfolding.MOST_COLUMNS", 36)
    model, unseen = enliven(chain(block(16, 16), width=16), pictures(32)), pictures(64)
    result = slimcut.prune(model, EXAMPLE, ratio=0.5, scope="layer", data=pictures(300))
    assert error(result.model, model, unseen) < 0.5 * error(result.unrecovered, model, unseen)


def test_layers_that_no_gradient_reaches_are_not_taken_for_useless():
    model = enliven(Net(lambda m, x: m.a(x).detach(), 16, a=block(16, 16)), pictures(32))
    widths = slimcut.prune(model, EXAMPLE, ratio=0.3, data=pictures(100)).widths
    assert widths["stem.0"][1] > 8


def test_a_model_that_runs_only_without_gradients_is_scored_and_refitted():
    model = Net(lambda m, x: torch.from_numpy(m.a(x).numpy()), 16, a=block(16, 16)).eval()
    result = slimcut.prune(model, EXAMPLE, ratio={"stem": 0.5}, data=pictures(100))
    assert (result.widths["stem.0"], result.recovery) == ((16, 8), "refit")


@pytest.mark.parametrize("name", ["torchvision:shufflenet_v2_x0_5", "timm:mobilenetv3_small_050", "timm:regnety_002"])
def test_library_networks_are_refitted(name):
    data = pictures(200, (3, 32, 32))
    model = enliven(slimcut.create_model(name), data)
    result, unseen = slimcut.prune(model, data[:2], max_macs="90%", data=data), pictures(32, (3, 32, 32))
    assert 0.87 <= result.after.macs / result.before.macs <= 0.9
    assert error(result.model, model, unseen) < error(result.unrecovered, model, unseen)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_precisions_are_refitted_in_their_own(dtype):
    model = enliven(chain(width=16), pictures(32)).to(dtype)
    result = slimcut.prune(model, EXAMPLE.to(dtype), ratio=0.5, data=pictures(100).to(dtype))
    assert result.recovery == "refit"
    assert {each.dtype for each in result.model.parameters()} == {dtype}


def test_a_detector_is_refitted_from_lists_of_images():
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.rpn import AnchorGenerator

    backbone = nn.Sequential(block(3, 16), nn.MaxPool2d(4), block(16, 8))
    backbone.out_channels = 8
    sizes = {"min_size": 32, "max_size": 32, "rpn_post_nms_top_n_test": 8}
    model = FasterRCNN(backbone, 3, rpn_anchor_generator=AnchorGenerator(((16,),), ((1.0,),)), **sizes).eval()
    data = [(list(torch.rand(2, 3, 32, 32)), [{}, {}]) for _ in range(6)]
    small = slimcut.prune(model, data[0][0], ratio={"backbone.0": 0.5}, data=data).model
    assert small.backbone[0][0].out_channels == 8
    assert torch.equal(small.roi_heads.box_head.fc6.weight, model.roi_heads.box_head.fc6.weight)
    assert all(each.isfinite().all() for each in tensors_in(call(small, data[0][0])))


def test_a_size_budget_holds_for_the_recovered_model(tmp_path):
    model, example = slimcut.create_model("vgg:32,32,32,32"), torch.randn(1, 3, 8, 8)
    result = slimcut.prune(model, example, max_size="40kB", data=pictures(64), scope="layer")
    slimcut.save(result.model, tmp_path / "m.safetensors")
    slimcut.export_onnx(result.model, example, tmp_path / "m.onnx")
    assert max(each.stat().st_size for each in tmp_path.iterdir()) == result.after.bytes <= 40_000


def test_several_cuts_share_one_scoring_pass_and_equal_separate_ones(monkeypatch):
    model, data = enliven(chain(block(16, 16), width=16), pictures(32)), pictures(200)
    alone = slimcut.prune(model, EXAMPLE, max_params="40%", data=data, calibration=150).model
    pruner = Pruner(model, EXAMPLE, lambda: Calibration(data, EXAMPLE, 150))
    pruner.prune(Request(Budget.parse(max_params="70%")))
    monkeypatch.setattr("slimcut.pruning.score.reconstruction._observe", None)
    assert torch.equal(pruner.prune(Request(Budget.parse(max_params="40%"))).model(EXAMPLE), alone(EXAMPLE))


@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, lambda x: list(x.split(10)), lambda x: DataLoader(TensorDataset(x, x), 10)],
    ids=["tensor", "list", "loader"],
)
def test_data_sorted_by_class_is_sampled_throughout(wrap):
    numbers = torch.arange(1000.0)[:, None]
    calibration = Calibration(wrap(numbers), numbers[:1], 200)
    used, held_out = torch.cat(list(calibration.stream(64))), torch.cat(calibration.held_out)
    assert len((used // 250).unique()) == 4
    assert len(torch.cat([used, held_out]).unique()) == len(used) + len(held_out)


def test_endless_data_is_streamed_and_never_held_whole():
    drawn = 0

    def endless():
        nonlocal drawn
        while True:
            drawn += 100
            yield torch.randn(100, 1)

    calibration = Calibration(endless(), torch.zeros(1, 1), 20_000)
    assert drawn < 2200
    served = len(torch.cat(calibration.held_out))
    for batch in calibration.stream(256):
        served += len(batch)
        assert drawn - served < 2200
    assert 20_000 <= served < 20_500


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": "reconstruction"}, "needs `data`"),
        ({"recovery": "refit"}, "needs `data`"),
        ({"data": []}, "no batch"),
        ({"data": ["cat.jpg"]}, "batches of tensors"),
        ({"data": torch.full((4, 3, 8, 8), torch.nan)}, "NaN"),
        ({"data": pictures(4, (5, 8, 8))}, "does not run on a batch"),
        ({"data": pictures(4), "calibration": 0}, "from 1 up"),
    ],
)
def test_bad_options_and_data_are_named(options, message):
    with pytest.raises(slimcut.SlimcutError, match=message):
        slimcut.prune(chain(width=16), EXAMPLE, ratio=0.5, **options)


def test_dead_channels_do_not_make_the_live_ones_beside_them_look_free():
    model = nn.Sequential(block(3, 32), block(32, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    model = enliven(model, pictures(64))
    with torch.no_grad():
        model[1][1].weight[:40] *= 1e-5  # as sparse training leaves them
    pruner = Pruner(model, EXAMPLE, lambda: Calibration(pictures(512), EXAMPLE))
    scores = pruner.scores(Request(ratio=0.5))
    first, last = (sorted(scores[pruner.graph.producers[name]])[-5] for name in ("0.0", "1.0"))
    assert first / 100 < last < 100 * first


@pytest.mark.parametrize("name", ["deformable conv", "lstm", "cbam", "group norm", "weight norm", "spectral norm"])
def test_a_refit_mends_layers_of_other_kinds(name):
    images = torch.randn(576, 3, 8, 8)
    model = enliven(PATTERNS[name].build(), images[:64])
    result = slimcut.prune(model, images[:2], ratio={"stem": 0.5}, data=images[:512].split(64))
    with torch.no_grad():
        plain, mended = (
            (each(images[512:]) - model(images[512:])).norm() for each in (result.unrecovered, result.model)
        )
    assert mended < 0.8 * plain
    assert result.model.state_dict().keys() >= model.state_dict().keys()
