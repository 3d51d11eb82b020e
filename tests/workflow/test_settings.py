"""Typed amounts and recipes."""

import random

import pytest

from slimcut import SlimcutError
from slimcut.pruning.budget import ARGUMENTS, Budget
from slimcut.pruning.costs import Cost
from slimcut.units import format_size, parse_count, parse_duration, parse_latency, parse_points, parse_share, parse_size
from slimcut.workflow.recipe import load_recipe


def test_amounts():
    sizes = ["3MB", "3 mb", "3MiB", "0.5kB", "50%", 3_000_000, "3,000,000", "2.01MB"]
    expected = [3_000_000, 3_000_000, 3 * 2**20, 500, 400, 3_000_000, 3_000_000, 2_010_000]
    assert [parse_size(each, "size", 800) for each in sizes] == expected
    assert [parse_count(each, "count", 1000) for each in ("750k", "1.5M", "47 %", 1e6)] == [
        750_000,
        1_500_000,
        470,
        10**6,
    ]
    assert [parse_duration(each, "time") for each in ("0", "90s", "60m", "1h 30m", "2min")] == [0, 90, 3600, 5400, 120]
    assert [parse_share(each, "ratio") for each in (0.7, "70%", ".7")] == [0.7] * 3


@pytest.mark.parametrize("text", ["3", "-3MB", "0MB", "3M", "1,5MB", "1,500MB", "big", "", "nan", "1e999"])
def test_an_unclear_size_shows_the_right_spelling(text):
    with pytest.raises(SlimcutError, match="3MB"):
        parse_size(text, "size", 100)


def test_latencies_and_spelt_out_or_full_width_units():
    assert [parse_latency(each, "latency", 8) for each in ("2ms", "500 µs", "0.1s", "25%")] == [2, 0.5, 100, 2]
    assert [parse_duration(each, "time") for each in ("2 hours", "1 hr 5 min", "45 Seconds")] == [7200, 3900, 45]
    assert parse_size("\uff13\uff2d\uff22", "size", 0) == parse_size("50\uff05", "size", 6_000_000) == 3_000_000


@pytest.mark.parametrize(
    ("parse", "spelling"),
    [(lambda: parse_share(30, "ratio"), "30%"), (lambda: parse_latency(2, "latency", 1), "2ms")],
)
def test_an_ambiguous_number_shows_the_right_spelling(parse, spelling):
    with pytest.raises(SlimcutError, match=spelling):
        parse()


def test_any_text_gives_a_budget_or_a_clear_error():
    rng, whole, read = random.Random(0), Cost(10**6, 10**8, 4 * 10**6, 5.0), 0
    pieces = [*"0135..,e-+_ %²", "00", "9" * 30, "MB", "mib", "k", "M", "B", "ms", "h", "nan", "inf", "\0", "\u0663"]
    for _ in range(20_000):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 5)))
        try:
            if rng.random() < 0.2:
                assert 0 <= rng.choice([parse_share, parse_points, parse_duration])(text, "it") < float("inf")
                continue
            budget = Budget.parse(**{rng.choice(ARGUMENTS): text}).of(whole)
        except SlimcutError as error:
            assert "such as" in str(error) or "Give points" in str(error)
            continue
        read += 1
        assert not text.startswith("-") and budget.describe()
        assert all(0 <= limit < float("inf") for limit in budget.limits.values())
    assert read > 300


def test_a_time_needs_its_unit():
    with pytest.raises(SlimcutError, match="60m"):
        parse_duration("60", "time")


def test_a_size_rounded_up_can_be_typed_back():
    for size in (999, 1001, 2_999_001, 123_456_789):
        assert size <= parse_size(format_size(size, round_up=True), "size", 0) <= 1.01 * size


def test_the_classic_recipe():
    recipe = load_recipe("vgg-cifar10", {}, ["trained"])
    train, tune = recipe.train, recipe.finetune
    assert (train.batch_size, train.lr, train.momentum, train.weight_decay) == (128, 0.1, 0.9, 5e-4)
    assert (train.epochs, train.milestones, train.l1, train.l1_after) == (120, (40, 60, 80), 1e-4, 5)
    assert (recipe.prune.selector, recipe.prune.scope, recipe.prune.protect_first) == ({"ratio": 0.7}, "global", 1)
    assert (tune.epochs, tune.lr, tune.freeze, tune.l1) == (35, 0.005, 2, 0)


def test_flags_override_a_recipe_and_fewer_epochs_keep_its_shape():
    recipe = load_recipe("vgg-cifar10", {"train": {"epochs": 12, "lr": None}, "prune": {"max_size": "3MB"}})
    assert (recipe.train.lr, recipe.train.milestones, recipe.train.l1_after) == (0.1, (4, 6, 8), 0.5)
    assert recipe.prune.selector == {"max_size": "3MB"}


@pytest.mark.parametrize(
    ("flags", "shrinks"),
    [
        ({}, True),
        ({"train": {"epochs": 3, "lr": 0.05}, "finetune": {"epochs": 0, "batch_size": 8}}, True),
        ({"shrink": False}, False),
        ({"time": "0"}, False),
        ({"train": {"l1": 1e-4}}, False),
        ({"finetune": {"freeze": 1}}, False),
        ({"prune": {"max_size": "3MB", "criterion": "gamma"}}, False),
        ({"prune": {"ratio": 0.5}}, False),
    ],
)
def test_a_setting_of_the_separate_stages_selects_them(flags, shrinks):
    assert load_recipe(None, {"prune": {"max_size": "3MB"}, **flags}).shrinks == shrinks


def test_adamw_gets_a_rate_of_its_own_unless_one_is_given():
    rates = [load_recipe(None, {"train": {"optimizer": "adamw", "lr": lr}}).train.lr for lr in (None, 1e-4)]
    assert rates == pytest.approx([3e-3, 1e-4])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_changes_only_its_keys(tmp_path, encoding):
    (tmp_path / "r.toml").write_bytes('[train]\r\nl1 = 1e-3\r\n[prune.ratio]\r\n"a.b" = 0.5\r\n'.encode(encoding))
    recipe = load_recipe(str(tmp_path / "r.toml"), {})
    assert (recipe.train.l1, recipe.prune.ratio) == (1e-3, {"a.b": 0.5})
    assert recipe.finetune == load_recipe(None, {}).finetune


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[train]\nepochz = 3", r"Did you mean train\.epochs"),
        ("[fine_tune]\nepochs = 3", "Did you mean finetune"),
        ("[finetune]\nl1 = 1e-4", r"Unknown key finetune\.l1"),
        ("[train]\nepochs = 'ten'", "cannot be 'ten'"),
        ("[train]\nepochs = true", "cannot be True"),
        ("[train]\ndecay = 'linear'", "cannot be 'linear'"),
        ("[train]\nlr = -1", "lr must be"),
        ("[prune]\nmin_accuracy = 0.9", "--rounds"),
        ("time = 60", "60m"),
        ("[train", "not valid TOML"),
    ],
)
def test_a_faulty_recipe_is_explained(text, message, tmp_path):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(SlimcutError, match=message):
        load_recipe(str(tmp_path / "r.toml"), {})
