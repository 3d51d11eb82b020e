import pytest
import torch
from torch import nn

import slimcut
from tests.oracles import assert_cut_is_right, assert_same_outputs, enliven, silence_every_fourth
from tests.patterns import PATTERNS, Net, block, chain

each_pattern = pytest.mark.parametrize("pattern", PATTERNS.values(), ids=PATTERNS)


@each_pattern
def test_pins_only_what_it_must(pattern):
    graph = slimcut.analyze(pattern.build(), pattern.example())
    if pattern.stem is None:
        assert graph.groups[0].prunable == graph.groups[0].channels == 16
        return
    stem = graph.producers["stem.0"]
    assert len(set(stem[~graph.pinned[stem]])) == pattern.stem
    if pattern.pinned_by:
        pins = {graph.pins[index] for index in graph.pin_of[stem] if index >= 0}
        assert pins
        assert all(pattern.pinned_by in pin.operation and "patterns.py:" in pin.source for pin in pins)


@each_pattern
@pytest.mark.parametrize("scope", ["layer", "global"])
def test_cut_is_right(pattern, scope, tmp_path):
    example = pattern.example()
    model = enliven(pattern.build(), example)
    result = slimcut.prune(model, example, ratio=0.5, scope=scope)
    torch.manual_seed(0)  # an unregistered constant is in no file, so it must be drawn again
    pattern.example()
    assert_cut_is_right(model, example, result, pattern.build(), tmp_path)
    if scope == "layer" and pattern.stem:
        assert result.model.stem[0].out_channels < 16


@each_pattern
def test_removing_silent_channels_changes_nothing(pattern):
    example = pattern.example()
    model = enliven(pattern.build(), example)
    result = slimcut.prune(silence_every_fourth(model), example, threshold=1e-6, round_to=1)
    assert result.after.params < result.before.params
    assert_same_outputs(result.model, model, example)


@each_pattern
def test_size_attributes_follow_the_cut(pattern):
    small = slimcut.prune(pattern.build(), pattern.example(), ratio=0.5, scope="layer").model
    seen = []
    for layer in small.modules():
        if width := getattr(layer, "in_channels", None) or getattr(layer, "num_features", None):
            layer.register_forward_pre_hook(lambda _, args, width=width: seen.append((args[0].shape[1], width)))
    example = pattern.example()
    small(*example) if isinstance(example, tuple) else small(example)
    assert seen
    assert all(actual == stated for actual, stated in seen)


def test_sharing_freezing_dtype_and_format_survive():
    model = PATTERNS["shared weights"].build().double().to(memory_format=torch.channels_last)
    model.stem.requires_grad_(False)
    model.tail[1].eval()
    small = slimcut.prune(model, torch.randn(2, 3, 8, 8).double(), ratio=0.5, scope="layer").model
    assert small.a[0].weight is small.b[0].weight
    assert small.a[0].weight.dtype == torch.float64
    assert small.a[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert [each.requires_grad for each in small.parameters()] == [each.requires_grad for each in model.parameters()]
    assert [each.training for each in small.modules()] == [each.training for each in model.modules()]


def test_the_callers_model_and_generator_are_untouched():
    def counting(m, x):
        m.calls += 1
        return x

    model, example = Net(counting, 16, calls=0), torch.randn(1, 3, 8, 8)
    state, generator = {name: each.clone() for name, each in model.state_dict().items()}, torch.get_rng_state()
    small = slimcut.prune(model, example, ratio={"stem": 0.5}, data=[example]).model
    assert torch.equal(torch.get_rng_state(), generator)
    assert model.calls == 0
    assert all(torch.equal(each, state[name]) for name, each in model.state_dict().items())
    assert {each.data_ptr() for each in small.parameters()}.isdisjoint(each.data_ptr() for each in model.parameters())


@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_matter(context):
    model, example = PATTERNS["squeeze-excite"].build(), torch.randn(2, 3, 8, 8)
    with context():
        result = slimcut.prune(model, example, ratio=0.5, data=[example])
    assert result.plan == slimcut.prune(model, example, ratio=0.5, data=[example]).plan
    result.model.train()(example).sum().backward()
    assert result.model.stem[0].weight.grad.any()


def test_a_layer_that_never_ran_is_refused_unless_declared_unused():
    model, example = Net(lambda m, x: x, 16, spare=block(16, 16)), torch.randn(2, 3, 8, 8)
    with pytest.raises(slimcut.SlimcutError, match=r"spare\.0 never ran"):
        slimcut.prune(model, example, max_params="90%")
    assert slimcut.prune(model, example, ratio=0.5, unused=["spare"]).model.spare[0].in_channels == 16


def test_a_layer_that_never_ran_pins_only_the_module_that_could_call_it():
    class Optional(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.enabled = nn.Conv2d(16, 16, 1), False

        def forward(self, x):
            return self.conv(x) if self.enabled else x

    example = torch.randn(2, 3, 8, 8)
    small = slimcut.prune(chain(Optional(), width=16), example, ratio=0.5).model
    small.layers[0].enabled = True
    assert small(example).shape == (2, 5)
    assert small.tail[0].out_channels == 6


@torch.library.custom_op("tests::blur", mutates_args=())
def blur(x: torch.Tensor) -> torch.Tensor:
    return (x + x.roll(1, 2)) / 2


@torch.library.custom_op("tests::mix", mutates_args=())
def mix(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(1)


def test_a_registered_rule_frees_a_custom_operation():
    model, example = Net(lambda m, x: blur(x), 16), torch.randn(2, 3, 8, 8)
    assert "tests::blur, which has no rule" in str(slimcut.analyze(model, example))
    slimcut.register_rule(torch.ops.tests.blur, "per_channel")
    assert slimcut.prune(model, example, ratio=0.5, scope="layer").model.stem[0].out_channels == 8


def test_a_wrong_rule_is_caught_and_the_channels_stay():
    slimcut.register_rule("tests::mix", "elementwise")
    result = slimcut.prune(Net(lambda m, x: mix(x), 16), torch.randn(2, 3, 8, 8), ratio=0.5, scope="layer")
    assert result.widths["stem.0"] == (16, 16)
    assert result.widths["tail.0"] == (12, 6)
    assert "gives other values after the cut" in str(result.graph)


def test_global_pooling_pins_nothing_in_channels_last(tmp_path):
    def build():
        model = nn.Sequential(block(3, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5))
        return model.to(memory_format=torch.channels_last)

    model = enliven(build(), example := torch.randn(4, 3, 8, 8))
    result = slimcut.prune(model, example, ratio=0.5)
    assert result.widths["0.0"] == (16, 8)
    assert_cut_is_right(model, example, result, build(), tmp_path)
