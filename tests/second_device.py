"""A stand-in for an accelerator. Its tensors really are on the CPU, but it holds them to an accelerator's rules:

they do not mix with the CPU's, give no NumPy array, and are never float64, as on MPS.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)
_CROSSING = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "set_"}
_INDEXING = {"__getitem__", "__setitem__"}


def is_there(tensor):
    return getattr(tensor.untyped_storage(), "there", False)


def _tensors(nest):
    return [each for each in tree_leaves(nest) if isinstance(each, torch.Tensor)]


class SecondDevice(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = set()  # the names of the functions that ran there
        self.pixels = 0  # bytes of 8-bit images that were moved there

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = _tensors(args[:1] if name == "__deepcopy__" else (args, kwargs))  # whose memo holds any tensors
        there = any(map(is_there, tensors))
        if name == "__get__" and there and (key := getattr(func.__self__, "__name__", "")) in ("device", "is_cpu"):
            return DEVICE if key == "device" else False
        target = next((each for each in (*args, kwargs.get("device")) if isinstance(each, torch.device)), None)
        if name in ("to", "cpu", "type_as"):
            leaves = name == "cpu" or "cpu" in (each for each in args if isinstance(each, str))
            there = not leaves and (target == DEVICE if target else is_there(tensors[-1]))
            result = func(*args, **kwargs)
            if there != is_there(args[0]) and result.untyped_storage() is args[0].untyped_storage():
                result = result.clone()
            self.pixels += result.nbytes * (there and not is_there(args[0]) and result.dtype == torch.uint8)
        else:
            self._check(name, args, tensors, there)
            result, there = func(*args, **kwargs), there or target == DEVICE
            if name in _CROSSING or (name.endswith("_") and not name.endswith("__")):
                return result
        for each in _tensors(result) if there else ():
            each.untyped_storage().there = True
            if each.dtype == torch.float64:
                raise TypeError(f"{name} makes float64 on the device")
        return result

    def _check(self, name, args, tensors, there):
        if not there or name in _CROSSING:
            return
        self.calls.add(name)
        if name in ("numpy", "__array__"):
            raise TypeError("a tensor on the device gives no NumPy array")
        if name in _INDEXING and is_there(args[0]):  # its indices may be on the CPU
            tensors = _tensors(args[2:])
        if any(each.ndim and each.numel() and not is_there(each) for each in tensors):
            raise RuntimeError(f"{name} got tensors on two devices")
