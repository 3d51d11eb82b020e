"""Open an Ultralytics checkpoint as a `Detector` with its card, and choose among its classes."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import nn

from slimcut.card import Card, card_of, example_for, with_card
from slimcut.errors import SlimcutError, first_line, raise_if_out_of_memory
from slimcut.models.weights import require_finite
from slimcut.models.yolo.detector import Detector
from slimcut.models.yolo.outline import KINDS, Outline, built, outline_of
from slimcut.models.yolo.pickles import read_pickle
from slimcut.yolo import Head, Training

PREFIX = "ultralytics:"
_USUAL_SIZE, _PADDING = 640, (114, 114, 114)


@contextlib.contextmanager
def _blaming(what: object) -> Iterator[None]:
    try:
        yield
    except SlimcutError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        raise SlimcutError(f"{what} holds no working Ultralytics detector ({first_line(error)}).") from error


def outline_in(options: Mapping[str, Any]) -> Outline:
    return msgspec.json.decode(options["outline"], type=Outline)


def configured(options: Mapping[str, Any]) -> nn.Module:
    """From the options that a saved file holds, with no weights."""
    with _blaming("The file"):
        return Detector(built(outline_in(options)))


def open_yolo(path: Path) -> nn.Module | None:
    """None if it is some other file of PyTorch's."""
    if (content := read_pickle(path)) is None:
        return None
    with _blaming(path):
        source = content.get("ema") or content["model"]
        source = source.state["_modules"].get("student_model", source)
        outline, tensors = outline_of(source)
        if sum(each.numel() for each in tensors.values()) > 4 * path.stat().st_size:
            raise ValueError("its tensors are larger than the file")
        yolo = built(outline)
        yolo.load_state_dict(tensors)
        if yolo.model[-1].cv2 is None:
            raise SlimcutError(
                f"{path} has been fused, which removed one of its heads. Give the file from before that."
            )
        model = with_card(Detector(yolo).eval(), _card(yolo, outline, source.state.get("names"), content))
        require_finite(model, path)
        with torch.no_grad():
            model(example_for(replace(card_of(model), image_size=2 * card_of(model).head.stride)))
    return model


def _card(yolo: Any, outline: Outline, names: Any, content: Mapping[str, Any]) -> Card:
    head, given = yolo.model[-1], content.get("train_args")
    given = given if isinstance(given, dict) else {}
    colours = next(layer.in_channels for layer in yolo.modules() if isinstance(layer, nn.Conv2d))
    if colours not in (1, 3):
        raise SlimcutError(f"The model takes {colours} channels, and slimcut reads only grey and colour images.")
    names = dict(enumerate(names)) if isinstance(names, list) else {int(key): each for key, each in names.items()}
    classes = [names[number] for number in range(head.nc)]
    if not all(isinstance(each, str | int | float) for each in classes):
        raise ValueError("its class names are not text")
    training = {key: given[key] for key in Training.__struct_fields__ if isinstance(given.get(key), int | float)}
    detector = {"kind": KINDS[outline.kind], "strides": [int(each) for each in head.stride], "training": training}
    size, stride = given.get("imgsz") or _USUAL_SIZE, msgspec.convert(detector, Head).stride
    return Card(
        PREFIX + outline.kind,
        {"outline": msgspec.json.encode(outline).decode()},
        classes=tuple(classes),
        image_size=-(-(size if isinstance(size, int) else max(size)) // stride) * stride,
        mean=(0,) * colours,
        std=(1,) * colours,
        resize="pad",
        fill=_PADDING,
        task="detect",
        detector=detector | {"kpt_shape": getattr(head, "kpt_shape", None)},
    )


def keep_classes(model: Any, rows: Sequence[int]) -> None:
    """In place, with their trained weights. The outline changes too, so that a saved file is rebuilt with these."""
    head, card = model.model[-1], card_of(model)
    outline = outline_in(card.options)
    branches = {name: each for name in ("cv3", "one2one_cv3") if (each := getattr(head, name, None))}
    drawn = _child(outline, "model", str(len(model.model) - 1))
    for name, levels in branches.items():
        for level, branch in enumerate(levels):
            last, its = branch[-1], _child(drawn, name, str(level), str(len(branch) - 1))
            for key, each in list(last.named_parameters()):
                setattr(last, key, nn.Parameter(each.detach()[list(rows)]))
                its.parameters[key] = (len(rows), *(its.parameters[key] or ())[1:])
            last.out_channels = its.settings["out_channels"] = len(rows)
    counts = {"nc": len(rows), "no": head.no - head.nc + len(rows)}
    vars(head).update(counts)
    drawn.settings.update(counts)
    outline.settings.pop("kpt_names", None)  # they go by class id
    classes = tuple((card.classes or ())[row] for row in rows)
    with_card(model, replace(card, classes=classes, options={"outline": msgspec.json.encode(outline).decode()}))


def _child(outline: Outline, *path: str) -> Outline:
    for name in path:
        child = outline.children[name]
        assert child
        outline = child
    return outline
