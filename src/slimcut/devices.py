"""The one device that a command works on."""

import os
from contextlib import AbstractContextManager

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


def own_chance(device: torch.device) -> AbstractContextManager[None]:
    """Afterwards the CPU's and the device's random generators are as they were."""
    return (
        torch.random.fork_rng(()) if device.type == "cpu" else torch.random.fork_rng([device], device_type=device.type)
    )


def seed_chance(seed: int, device: torch.device) -> None:
    """Of the CPU and this device. `torch.manual_seed` visits every backend, which takes as long as a small step."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def cpu_has(feature: str) -> bool:
    """Such as "avx512_vnni", for oneDNN to use."""
    return bool(torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get(feature))
