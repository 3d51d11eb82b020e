"""The report's plots. Each is a function that returns a figure, or None if the run has nothing for it."""

import io
from collections.abc import Callable
from functools import cache

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter
from PIL import Image

from slimcut.card import MAKER
from slimcut.progress import tracked
from slimcut.report.run import Run
from slimcut.result import EXAMPLE_SIDE, Figures
from slimcut.units import format_image_size

_WIDTH, _ROW, _MOST_NAMED = 9, 0.15, 200  # inches, inches for a named row, rows
_LONGEST_NAME, _NAMED_CLASSES = 40, 40
_GREY, _BLUE, _RED = "#c4c8ce", "#1f6fb5", "#c0392b"
_GAINS = {
    "params": "Compression (parameters before / after)",
    "macs": "Fewer MACs (before / after)",
    "latency_ms": "Speed-up",
}
_STYLE = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


def _figure(height: float) -> Figure:
    return Figure((_WIDTH, height), dpi=110, layout="constrained")


@cache
def _has_glyph(character: str) -> bool:
    return character.isprintable() and bool(get_font(findfont(FontProperties())).get_char_index(ord(character)))


def _label(name: str, number: int) -> str:
    """A name that the font cannot draw would be a row of boxes. The page's tables show it, by this number."""
    if not all(map(_has_glyph, name)):
        return f"#{number}"
    return name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}"


def _rows(labels: list[str], height: float = _ROW) -> tuple[Figure, Axes]:
    """Axes with one row for each label, from the top. Past a limit, only every so many are named."""
    step = -(-len(labels) // _MOST_NAMED)
    figure = _figure(1.2 + height * len(labels) / step)
    axes = figure.subplots()
    axes.set_yticks(range(0, len(labels), step), labels[::step], size=8)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    return figure, axes


def _legend(figure: Figure) -> None:
    figure.legend(loc="outside upper center", ncols=5, frameon=False)


def _score_axis(axis: Axis, run: Run, label: str) -> None:
    axis.set_label_text(label + f" ({run.metric.unit})" * (run.metric.unit not in ("", "%")))
    if run.metric.is_share:
        axis.set_major_formatter(PercentFormatter(1))


def _picture(png: bytes) -> Image.Image:
    picture = Image.open(io.BytesIO(png), formats=["PNG"])
    if max(picture.size) > EXAMPLE_SIDE:
        raise ValueError(f"an example is over {EXAMPLE_SIDE} px")
    return picture


def _examples(run: Run) -> Figure | None:
    if not run.examples or not (examples := run.examples.examples):
        return None
    grid = [[each and _picture(each) for each in row.pictures] for row in examples]
    shown = (
        sorted(run.classes, key=lambda row: row.number)
        if run.examples.colours and len(run.classes) <= _NAMED_CLASSES
        else []
    )
    aspect = min(2, first.height / first.width) if (first := grid[0][0]) else 1
    figure = _figure(0.5 + 0.2 * (len(shown) // 6) + len(grid) * (0.05 + aspect * (_WIDTH - 0.5) / 4))
    titles = ("Image", "Truth", "Before" + " (untrained)" * (not run.starts_trained), [*run.afters][-1].capitalize())
    for number, (row, pictures) in enumerate(zip(figure.subplots(len(grid), 4, squeeze=False), grid, strict=True)):
        for axes, picture, title in zip(row, pictures, titles, strict=True):
            axes.set(xticks=[], yticks=[], title=title * (not number))
            axes.spines[:].set(visible=True, color=_GREY)
            if picture:
                axes.imshow(picture.convert("RGB"), interpolation="nearest")
        row[0].set_ylabel(_label(examples[number].name, number)[-24:], size=7)
    if patches := [
        Patch(facecolor=run.examples.colours[row.number], edgecolor=_GREY, label=_label(row.name, row.number))
        for row in shown
    ]:
        figure.legend(handles=patches, loc="outside lower center", ncols=6, frameon=False)
    return figure


def _curves(run: Run) -> Figure | None:
    if not run.epochs:
        return None
    figure = _figure(5.2)
    losses, scores = figure.subplots(2, sharex=True)
    start, cuts = 0.0, []
    for name, stage in run.stages:
        cuts += [start] * bool(stage.widths)
        if not (epochs := stage.epochs):
            continue
        places = [start + each.epoch for each in epochs]
        marker = "." if len(run.epochs) < 80 else None
        losses.plot(places, [each.loss for each in epochs], color="dimgrey", marker=marker)
        for key, colour, split in (("train_score", "dimgrey", "training"), ("val_score", _BLUE, "validation")):
            if None not in (values := [getattr(each, key) for each in epochs]):
                scores.plot(places, values, color=colour, marker=marker, label=None if start else split)
        losses.annotate(name, (start, 1), (3, 3), losses.get_xaxis_transform(), "offset points", size=8)
        losses.axvline(start, color=_GREY)
        sizes = [each.params for each in epochs]
        cuts += [place - 0.5 for place, old, new in zip(places[1:], sizes, sizes[1:], strict=False) if new != old]
        start = places[-1]
    for number, place in enumerate(cuts):
        for axes in (losses, scores):
            axes.axvline(
                place, color=_RED, linestyle="--", linewidth=1, label=None if number or axes is losses else "cut"
            )
    losses.set_ylabel("Training loss")
    scores.set_xlabel("Epochs, over all stages")
    _score_axis(scores.yaxis, run, run.metric.title)
    _legend(figure)
    return figure


def _gammas(run: Run) -> Figure | None:
    if not any(run.before.gammas):
        return None
    edges, threshold = run.result.gamma_edges, run.setup.recipe["prune"].get("threshold")
    figure = _figure(3.6)
    last, *first = figure.subplots(1, 1 + bool(run.epochs), squeeze=False)[0][::-1]
    last.stairs(run.before.gammas, edges, fill=True, color=_GREY, label="before")
    last.stairs(run.after.gammas, edges, color=_BLUE, linewidth=1.5, label=[*run.afters][-1])
    last.set_ylabel("Channels")
    for axes in first:
        counts = np.ma.masked_equal([epoch.gammas for epoch in run.epochs], 0)
        mesh = axes.pcolormesh(edges, np.arange(len(counts) + 1) + 0.5, counts, cmap="viridis_r")
        figure.colorbar(mesh, label="Channels")
        axes.set_ylabel("Epoch, over all stages")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    name = f"threshold, {threshold:g}" if threshold else "near zero: under 0.01"
    for axes in (last, *first):
        place = max(threshold or 0.01, edges[0])
        axes.axvline(place, color=_RED, linestyle="--", linewidth=1, label=name if axes is last else None)
        axes.set(xscale="log", xlabel="|gamma|")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    _legend(figure)
    return figure


def _masks(run: Run) -> Figure | None:
    if not (masks := run.after.masks):
        return None
    figure, axes = _rows([_label(name, number) for number, name in enumerate(masks)])
    columns = np.arange(min(4096, 4 * max(map(len, masks.values()))))
    rows = [(np.array(list(mask)) == "1")[columns * len(mask) // len(columns)] for mask in masks.values()]
    colours, extent = ListedColormap(["#e9ebee", _BLUE]), (0, 1, len(rows) - 0.5, -0.5)
    axes.imshow(rows, colours, aspect="auto", interpolation="nearest", vmin=0, vmax=1, extent=extent)
    if len(rows) <= _MOST_NAMED:
        axes.hlines(np.arange(len(rows)) - 0.5, 0, 1, "white", linewidth=1.5)
    axes.set_xlabel("Output channels, first to last: blue stays, grey is cut")
    axes.set_xticks([])
    return figure


def _widths(run: Run) -> Figure | None:
    masks = {name: each.masks for name, each in run.afters.items() if each.masks}
    kept = {name: [mask.count("1") for mask in layers.values()] for name, layers in masks.items()}
    full = {name: len(mask) for name, mask in run.after.masks.items()}
    if cuts := [stage.widths for _, stage in run.stages if stage.widths and not masks]:
        full = {name: old for name, (old, _) in cuts[0].items()}
        kept = {"after": [new for _, new in cuts[-1].values()]}
    if not full:
        return None
    figure, axes = _rows([_label(name, number) for number, name in enumerate(full)])
    axes.barh(range(len(full)), list(full.values()), color=_GREY, label="before")
    for number, (name, widths) in enumerate(kept.items(), 1):
        axes.barh(
            range(len(full)), widths, color=matplotlib.colormaps["Blues"](0.3 + 0.5 * number / len(kept)), label=name
        )
    axes.set_xlabel("Output channels")
    axes.tick_params(labeltop=len(full) > 40)
    axes.grid(axis="x", alpha=0.25)
    _legend(figure)
    return figure


def _stages(run: Run) -> Figure | None:
    if len(steps := run.steps) < 2:
        return None
    figure, axes = _rows([step.name for step in steps], 0.36)
    split = run.result.split
    series = (
        ("validation images" + " (held out of train/)" * (split == "val"), [step.validation for step in steps]),
        (f"{split} images", [step.reported for step in steps]),
    )
    for shift, colour, (name, values) in zip((-0.2, 0.2), (_GREY, _BLUE), series, strict=True):
        known = {row + shift: value for row, value in enumerate(values) if value is not None}
        bars = axes.barh(list(known), list(known.values()), 0.38, color=colour, label=name)
        axes.bar_label(bars, fmt=run.metric.show, padding=3, size=8)
    axes.set_xlim(right=1.07 if run.metric.is_share else 1.08 * axes.get_xlim()[1])
    _score_axis(axes.xaxis, run, run.metric.title)
    _legend(figure)
    return figure


def _tradeoff(run: Run, points: list[tuple[float, float, str]]) -> tuple[Figure, Axes]:
    """Each point is a cost, a score and a note."""
    figure = _figure(4.2)
    axes = figure.subplots()
    whole = getattr(run.before, run.swept)
    points = [(whole, run.before.score, "")] * run.starts_trained + points
    compressions = [whole / cost for cost, _, _ in points]
    axes.plot(compressions, [score for _, score, _ in points], "o-", color=_BLUE)
    for compression, (_, score, note) in zip(compressions, points, strict=True):
        axes.annotate(
            run.metric.show(score) + note, (compression, score), (13, 2), textcoords="offset points", size=7.5
        )
    axes.margins(y=0.25)
    span = max(compressions) - 1
    axes.set_xlim(1 - 0.05 * span, 1 + 1.27 * span)  # with room for the last note
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.set_xlabel(_GAINS[run.swept])
    _score_axis(axes.yaxis, run, f"{run.metric.title} on {run.result.images:,} {run.result.split} images")
    axes.grid(alpha=0.25)
    return figure, axes


def _sweep(run: Run) -> Figure | None:
    if not run.levels:
        return None

    def note(row: Figures) -> str:
        size = f",\nat {format_image_size(row.image_size)} px" * (row.image_size != run.before.image_size)
        return f"\n{row.params_removed:.0%} of parameters and\n{row.channels_removed:.0%} of channels removed{size}"

    figure, axes = _tradeoff(run, [(getattr(row, run.swept), row.score, note(row)) for row in run.levels])
    gains = {getattr(run.before, run.swept) / getattr(row, run.swept): row.limit for row in run.levels}
    if judged := {gain: limit for gain, limit in gains.items() if limit is not None}:
        percent = (1 if run.metric.is_share else abs(run.before.score)) / (100 if run.metric.higher_is_better else -100)
        floors = [run.before.score - limit * percent for limit in judged.values()]
        axes.plot(list(judged), floors, "_", color=_RED, ms=22, label="acceptance limit")
        _legend(figure)
    return figure


def _rounds(run: Run) -> Figure | None:
    ends = {
        stage.params: stage for stage in run.result.stages if stage.kind != "trim" and stage.params < run.before.params
    }
    points: list[tuple[float, float, str]] = [
        (params, stage.score, f"\n{stage.name}") for params, stage in ends.items()
    ]
    return _tradeoff(run, points)[0] if len(points) > 1 else None


def _classes(run: Run) -> Figure | None:
    if not (classes := run.classes):
        return None
    named = len(classes) <= _NAMED_CLASSES
    if named:
        figure, axes = _rows([_label(row.name, row.number) for row in classes], 0.22)
    else:
        figure = _figure(3.6)
        axes = figure.subplots()
        axes.set_xlabel(f"The {len(classes):,} classes, from the worst to the best")
    for name, colour in (("before", _GREY), ([*run.afters][-1], _BLUE)):
        if name in classes[0].scores:
            places = [row.scores[name] for row in classes], range(len(classes))
            size = (9 if colour == _GREY else 5) if named else 2.5
            axes.plot(*(places if named else places[::-1]), "o", color=colour, ms=size, label=name)
    _score_axis(axes.xaxis if named else axes.yaxis, run, run.metric.of_a_class)
    axes.grid(alpha=0.25)
    _legend(figure)
    return figure


PLOTS: dict[str, Callable[[Run], Figure | None]] = {
    "examples": _examples,
    "sweep": _sweep,
    "rounds": _rounds,
    "stages": _stages,
    "curves": _curves,
    "gammas": _gammas,
    "widths": _widths,
    "masks": _masks,
    "classes": _classes,
}


def draw_all(run: Run) -> dict[str, bytes]:
    """As PNGs, whatever style the user's matplotlibrc sets."""
    drawn = {}
    with matplotlib.style.context(["default", _STYLE]):
        for name, draw in tracked(PLOTS.items(), "drawing the report"):
            if figure := draw(run):
                figure.savefig(png := io.BytesIO(), format="png", metadata={"Software": MAKER})
                drawn[name] = png.getvalue()
    return drawn
