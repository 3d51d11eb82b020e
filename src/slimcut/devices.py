"""The one device that a command works on."""

import os

import torch

from slimcut.errors import SlimcutError

CPU = torch.device("cpu")


def choose_device(name: str | None) -> torch.device:
    """By default the accelerator that PyTorch finds. Under torchrun, each process takes the one with its number."""
    found = torch.accelerator.current_accelerator(check_available=True)
    kind, _, number = (name or (found or CPU).type).strip().lower().partition(":")
    if kind == "cpu":
        return CPU
    count = torch.accelerator.device_count() if found else 0
    number = number or os.environ.get("LOCAL_RANK", "0")
    if not found or kind != found.type or not number.isdecimal() or int(number) >= count:
        known = ", ".join(["cpu", *(f"{found.type}:{index}" for index in range(count) if found)])
        raise SlimcutError(f"There is no device {kind}:{number} here. PyTorch finds {known}.")
    if count > 1:
        torch.accelerator.set_device_index(int(number))
    return torch.device(kind, int(number))
