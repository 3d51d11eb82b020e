"""Call the user's own `file.py:factory` or `package.module:factory`. Only what the user typed gets here."""

import importlib
import importlib.util
import inspect
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

from torch import nn

from slimcut.errors import SlimcutError, first_line
from slimcut.graph.masks import unmasked
from slimcut.graph.origins import built_with_origins


def from_factory(spec: str, num_classes: int | None) -> nn.Module:
    return with_random_weights(spec, num_classes)[0]


def with_random_weights(spec: str, num_classes: int | None) -> tuple[nn.Module, set[str]]:
    """The model, and the parameters that nothing has loaded. The factory gets `num_classes` only if it needs it."""
    location, _, name = spec.rpartition(":")
    try:
        factory = getattr(_import(location), name)
        wanted = inspect.signature(factory).parameters.get("num_classes")
        options = {"num_classes": num_classes or 10} if wanted and wanted.default is wanted.empty else {}
        model, random = built_with_origins(partial(factory, **options))
    except SlimcutError:
        raise
    except Exception as error:
        raise SlimcutError(f"Cannot build the model {spec} ({first_line(error)}).") from error
    if not isinstance(model, nn.Module):
        raise SlimcutError(f"{spec} returned {type(model).__name__}, not a torch.nn.Module.")
    return unmasked(model), {name.removesuffix("_orig") for name in random}


def _import(location: str) -> ModuleType:
    path = Path(location).expanduser()
    folder = path.resolve().parent if path.suffix == ".py" else Path.cwd()
    sys.path.append(str(folder))  # so that it finds its neighbours, as when Python runs it
    if path.suffix != ".py":
        return importlib.import_module(location)
    spec = importlib.util.spec_from_file_location(f"_slimcut_factory_{path.stem}", path)
    if not path.is_file() or not spec or not spec.loader:
        raise SlimcutError(f"The model file {path} does not exist.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
