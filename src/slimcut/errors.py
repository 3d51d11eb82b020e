"""The errors that a user can cause."""

import re

_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|failed to allocate|bad_alloc", re.I)


class SlimcutError(Exception):
    """Base of every error a user can cause. The message says what, where and what to do."""


class UnreachableBudgetError(SlimcutError):
    """Even the deepest possible cut leaves the model over its budget."""


class NothingCutError(SlimcutError):
    """The request is valid but removes no channel."""


class NotMetError(SlimcutError):
    """The input was good, but the work did not lead to a smaller model."""


class ExportError(SlimcutError):
    """The model cannot be written as an ONNX file that gives the same outputs."""


def first_line(error: BaseException) -> str:
    """Name another library's exception in one line, for quoting inside a message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain RuntimeError for it."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))


def raise_if_out_of_memory(error: BaseException) -> None:
    """For a handler that would take an error as a fact about the model or a file. This one is about the machine."""
    if is_out_of_memory(error):
        raise error
