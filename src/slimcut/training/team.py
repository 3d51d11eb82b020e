"""The processes that train together. Rank 0 leads: its plan and its clock are everyone's."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from slimcut.training.packing import pack, unpack

_PATIENCE = timedelta(days=7)  # the others wait while rank 0 cuts and exports; a dead peer ends the wait at once


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    device: str = "cpu"  # where messages have to be for the backend

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, message: Any = None) -> Any:
        """The leader's message: anything that `pack` takes."""
        if self.size == 1:
            return message
        content = torch.frombuffer(bytearray(pack(message)), dtype=torch.uint8) if self.leads else torch.empty(0)
        length = int(self.agree(len(content))[0])
        content = (content if self.leads else torch.empty(length, dtype=torch.uint8)).to(self.device)
        dist.broadcast(content, 0)
        return message if self.leads else unpack(content.cpu().numpy().tobytes())

    def agree(self, *numbers: float) -> list[float]:
        """The leader's numbers."""
        return self.total(*(numbers if self.leads else [0] * len(numbers)))

    def total(self, *numbers: float) -> list[float]:
        """Each number, summed over the team."""
        if self.size == 1:
            return list(numbers)
        return self.summed(torch.tensor(numbers, dtype=torch.float64)).tolist()

    def summed(self, tensor: torch.Tensor) -> torch.Tensor:
        """On the CPU."""
        if self.size > 1:
            dist.all_reduce(tensor := tensor.to(self.device))
        return tensor.cpu()


ALONE = Team()


@contextmanager
def joined(device: torch.device) -> Iterator[Team]:
    """The team that torchrun started."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ALONE
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        yield Team(dist.get_rank(), dist.get_world_size())
    finally:
        gc.collect()  # a DDP wrapper left in a cycle would keep its threads running into the exit, which aborts
        dist.destroy_process_group()
