"""Models of the transformers library: by name with their preprocessing and labels, or from a stored configuration.

Only the library's own classes are ever built. Code that a repository or a configuration names is never loaded.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from slimcut.card import Card, card_of, with_card
from slimcut.errors import SlimcutError, first_line, raise_if_out_of_memory
from slimcut.pruning.cut import cut
from slimcut.pruning.plan import NOTE, Plan

PREFIX = "hf:"
_NAMES_CODE = re.compile(r"^_|implementation|auto_map|quantization|remote|backbone|custom|^architectures?$|model_args")
_UNSTORED = {"id2label", "label2id", "transformers_version", "dtype", "torch_dtype", NOTE}
_HEADS = {"ForImageClassification": "classify", "WithTeacher": "classify", "ForSemanticSegmentation": "segment"}


@contextmanager
def _library(doing: str) -> Iterator[Any]:
    try:
        import transformers
    except ImportError as error:
        raise SlimcutError(f'To {doing}, install the extra: pip install "slimcut[hf]".') from error
    logging = transformers.utils.logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield transformers
    except SlimcutError:
        raise
    except Exception as error:  # the hub's client and each model have exceptions of their own
        raise_if_out_of_memory(error)
        raise SlimcutError(f"Cannot {doing} ({first_line(error)}).") from error
    finally:
        logging.set_verbosity(level)


def _own_class(library: Any, name: str) -> Any:
    kind = getattr(library, name, None) if name.isidentifier() and "Timm" not in name else None
    if not isinstance(kind, type) or not issubclass(kind, library.PreTrainedModel):
        raise SlimcutError(f"transformers has no model class {name!r} of its own. For a timm model, give timm:NAME.")
    return kind


def _harmless(settings: Any) -> Any:
    if isinstance(settings, Mapping):
        return {
            key: _harmless(each)
            for key, each in settings.items()
            if key not in _UNSTORED and not _NAMES_CODE.search(str(key))
        }
    return settings


def settings_of(model: Any) -> dict[str, Any]:
    """What `configured` builds this model from, as it was before any cut."""
    return {**_harmless(json.loads(model.config.to_json_string(use_diff=False))), "num_labels": model.config.num_labels}


def configured(name: str, settings: Mapping[str, Any]) -> nn.Module:
    """The class of that name, with weights that are yet to be loaded."""
    with _library(f"build {name}") as library:
        from transformers.initialization import no_init_weights

        kind = _own_class(library, name)
        if any("backbone" in key for key in kind.config_class.sub_configs):
            raise SlimcutError(f"{name} names another model as its backbone. Give it as file.py:factory.")
        known = {key: each for key, each in _harmless(settings).items() if key != "model_type"}
        if not 0 <= known.get("num_labels", 0) <= 10**6:
            raise ValueError("it has too many labels")
        with no_init_weights():
            model: nn.Module = kind(kind.config_class(**known))
    return with_card(model, Card(f"{PREFIX}{name}", {"config": dict(settings)}))


def fetch(name: str) -> tuple[nn.Module, bool]:
    """From the hub or a folder, carrying its card. Also says whether it came without a head, and has a blank one."""
    place = str(Path(name).expanduser()) if name.startswith("~") else name
    with _library(f"fetch {PREFIX}{name}") as library:
        stated = library.PreTrainedConfig.get_config_dict(place)[0]
        if "model_type" not in stated:
            raise SlimcutError(
                f"{PREFIX}{name} has no config.json of a transformers model. For timm's, give timm:NAME."
            )
        kind = next(iter(stated.get("architectures") or ()), "Model")
        task = next((task for end, task in _HEADS.items() if kind.endswith(end)), None)
        if not task and "For" in kind and not kind.endswith(("PreTraining", "Modeling")):
            raise SlimcutError(f"{PREFIX}{name} is a {kind}, for which there is no task. Cut it with slimcut.prune.")
        if not task:
            names = library.models.auto.modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
            if not (found := names.get(stated["model_type"])):
                raise SlimcutError(f"{PREFIX}{name} is a {stated['model_type']} model, which does not classify images.")
            kind = found if isinstance(found, str) else found[0]
        model = _pretrained(library, kind, place, blank_head=not task).float()
        card = _preprocessing(library.AutoImageProcessor.from_pretrained(place, trust_remote_code=False))
        labels = [str(model.config.id2label[row]) for row in range(model.config.num_labels)]
        configured(kind, options := settings_of(model))  # so that a saved file will open
    named = task and not all(re.fullmatch(r"LABEL_\d+", each) for each in labels)
    card = replace(
        card, architecture=f"{PREFIX}{kind}", options={"config": options}, classes=_distinct(labels) if named else None
    )
    return with_card(model, card), not task


def _distinct(labels: Sequence[str]) -> tuple[str, ...]:
    """ImageNet has two cranes."""
    counts = Counter(labels)
    return tuple(f"{label} ({row})" if counts[label] > 1 else label for row, label in enumerate(labels))


def _preprocessing(processor: Any) -> Card:
    def stated(key: str, switch: str) -> Any:
        value = getattr(processor, key, None) if getattr(processor, switch, False) else None
        return {name: each for name, each in dict(value).items() if each} if value and key.endswith("size") else value

    size, window = stated("size", "do_resize") or {}, stated("crop_size", "do_center_crop")
    sides = (size["height"], size["width"]) if "height" in size else (size["shortest_edge"],) * 2
    shape, resize = (window["height"], window["width"]) if window else sides, "stretch" if "height" in size else "crop"
    crop = min(1, shape[0] / sides[0])
    if share := getattr(processor, "crop_pct", None):  # as ConvNeXt's has it: from 384 px up, nothing is cropped
        crop, resize = (share, "crop") if shape[0] < 384 else (1, "stretch")
    unit = 255 * (stated("rescale_factor", "do_rescale") or 1)
    if any(getattr(processor, key, False) for key in ("do_flip_channel_order", "rescale_offset", "include_top")):
        raise SlimcutError(f"{type(processor).__name__} has steps that slimcut lacks. Put them in a file.py:factory.")
    mean, std = (
        tuple(
            round(each / unit, 8)
            for each in torch.tensor(stated(key, "do_normalize") or plain, dtype=torch.float64).flatten().tolist()
        )
        for key, plain in (("image_mean", 0), ("image_std", 1))
    )
    method = Image.Resampling(int(processor.resample)).name.lower()
    return Card(image_size=shape, mean=mean, std=std, crop=crop, resize=resize, interpolation=method)


def _pretrained(library: Any, name: str, place: str, blank_head: bool = False) -> Any:
    """If the configuration holds a plan, the class cuts itself before the library fills it."""
    kind = _own_class(library, name)

    def cut_at_birth(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        notes = vars(config).pop(NOTE, {})
        kind.__init__(self, config, *args, **kwargs)
        if name in notes:
            vars(self).update(vars(cut(self, Plan.from_text(notes[name], place))))

    born_cut: Any = type(name, (kind,), {"__init__": cut_at_birth, "__module__": kind.__module__})
    own_code = {"attn_implementation": None, "trust_remote_code": False, "use_kernels": False}  # or it fetches some
    model, report = born_cut.from_pretrained(place, output_loading_info=True, **own_code)
    body = f"{kind.base_model_prefix}."
    for key in (key for key in sorted(report["missing_keys"]) if not blank_head or key.startswith(body)):
        raise SlimcutError(f"The weights in {place} do not fit the model: {key} is not among them.")
    model.__class__ = kind
    return model


def from_folder(folder: Path) -> nn.Module:
    """What `save_pretrained` wrote, cut or not."""
    with _library(f"open {folder}") as library:
        [name] = json.loads((folder / "config.json").read_bytes())["architectures"]
        model: nn.Module = _pretrained(library, name, str(folder))
    return model


def with_labels(model: Any) -> None:
    """In place: the configuration of a transformers model says what its card does."""
    if str((card := card_of(model)).architecture).startswith(PREFIX) and card.classes:
        model.config.id2label = dict(enumerate(card.classes))
        model.config.label2id = {label: row for row, label in enumerate(card.classes)}
        model.num_labels = len(card.classes)
