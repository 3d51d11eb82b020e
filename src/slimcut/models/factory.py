"""Call the user's own `file.py:factory` or `package.module:factory`. Only what the user typed gets here."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from slimcut.errors import SlimcutError, first_line
from slimcut.graph.masks import unmasked
from slimcut.graph.origins import built_with_origins


def from_factory(spec: str, num_classes: int | None) -> nn.Module:
    return with_random_weights(spec, num_classes)[0]


def with_random_weights(spec: str, num_classes: int | None) -> tuple[nn.Module, set[str]]:
    """The model, and the parameters that nothing has loaded. The factory gets `num_classes` only if it needs it."""
    with _building("model", spec):
        factory = _named(spec)
        wanted = inspect.signature(factory).parameters.get("num_classes")
        options = {"num_classes": num_classes or 10} if wanted and wanted.default is wanted.empty else {}
        model, random = built_with_origins(partial(factory, **options))
    if not isinstance(model, nn.Module):
        raise SlimcutError(f"{spec} returned {type(model).__name__}, not a torch.nn.Module.")
    return unmasked(model), {name.removesuffix("_orig") for name in random}


def call_factory(what: str, spec: str) -> object:
    with _building(what, spec):
        return _named(spec)()


@contextmanager
def _building(what: str, spec: str) -> Iterator[None]:
    try:
        yield
    except SlimcutError:
        raise
    except Exception as error:
        raise SlimcutError(f"Cannot build the {what} {spec} ({first_line(error)}).") from error


def _named(spec: str) -> Any:
    location, _, name = spec.rpartition(":")
    return getattr(_import(location), name)


def _import(location: str) -> ModuleType:
    path = Path(location).expanduser()
    folder = path.resolve().parent if path.suffix == ".py" else Path.cwd()
    sys.path.append(str(folder))  # so that it finds its neighbours, as when Python runs it
    if path.suffix != ".py":
        return importlib.import_module(location)
    spec = importlib.util.spec_from_file_location(f"_slimcut_factory_{path.stem}", path)
    if not path.is_file() or not spec or not spec.loader:
        raise SlimcutError(f"The file {path} does not exist.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
