"""The errors that a user can cause."""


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
