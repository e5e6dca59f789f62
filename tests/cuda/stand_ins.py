"""Devices that hold the back end to a GPU's rules on a CPU, and the GPU where there is one."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from tests.gpu_or_interpreter import ON_A_GPU
from tokenlift_kernels.cuda.device import Device, Gpu
from tokenlift_kernels.ops import Shape

# The interpreter gets bfloat16 wrong.
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * ON_A_GPU]
PLAIN_SHAPE = Shape(16, 16, 32, 1, 1, 16)  # for a pass that is not a whole model
without_a_gpu = pytest.mark.skipif(ON_A_GPU, reason="it tests a stand-in for the GPU")


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        addresses = {t.untyped_storage().data_ptr() for t in _tensors((args, kwargs))}
        is_new = [t.untyped_storage().data_ptr() not in addresses for t in _tensors(out)]

        def again():
            results = _tensors(op(*args, **kwargs or {}))
            for kept, result, new in zip(_tensors(out), results, is_new, strict=True):
                if new and "empty" in op.__name__:  # other graphs use this memory too
                    kept.fill_(torch.nan if kept.is_floating_point() else -1)
                elif new:
                    kept.copy_(result)

        if op._schema.is_mutable or any(is_new):
            self.entries.append(again)
        return out


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _TapeDevice(Device):
    """Its graphs repeat recorded ops and launches, on the same memory and with the same scalars."""

    def capture(self, work):
        tape, run = _Tape(), InterpretedFunction.run

        def record(*args, **kwargs):
            tape.entries.append(lambda: run(*args, **kwargs))
            with _disable_current_modes():
                tape.entries[-1]()

        with tape, mock.patch.object(InterpretedFunction, "run", record):
            work()

        def replay():
            for entry in tape.entries:
                entry()

        return replay


class CountingDevice(Gpu if ON_A_GPU else _TapeDevice):
    num_replays = num_waits = 0

    def capture(self, work):
        replay = super().capture(work)

        def counted():
            self.num_replays += 1
            replay()

        return counted

    def wait_s(self, start, end):
        self.num_waits += 1
        return super().wait_s(start, end)


class HostSync(AssertionError):
    pass


class MetaDevice(Device):
    """Its tensors have no values, so whatever asks for one fails."""

    torch_device = torch.device("meta")

    def staging(self, *size, dtype):
        staged = super().staging(*size, dtype=dtype)
        staged.is_staging = True
        return staged

    @contextlib.contextmanager
    def refusing_syncs(self):
        """Also those that pass on meta tensors: copies from or to memory that isn't pinned."""
        with _NoHiddenCopies(), mock.patch.object(InterpretedFunction, "run", _launch_nothing):
            yield


def _launch_nothing(kernel, *args, **kwargs):
    if not all(tensor.is_meta for tensor in _tensors((args, kwargs))):
        raise HostSync(f"{kernel} is given host memory")


class _NoHiddenCopies(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name in ("tensor", "as_tensor", "new_tensor"):
            raise HostSync(name)
        if name in ("__getitem__", "__setitem__") and args[0].is_meta:
            for index in args[1] if isinstance(args[1], tuple) else args[1:2]:
                if isinstance(index, list | np.ndarray) or getattr(index, "dtype", 0) == torch.bool:
                    raise HostSync(f"indexing by {type(index).__name__}")
        tensors = _tensors((args, kwargs))
        on_host = [tensor for tensor in tensors if not tensor.is_meta]
        is_staged = kwargs.get("non_blocking") and all(hasattr(t, "is_staging") for t in on_host)
        if name == "copy_" and on_host and is_staged:
            return args[0]
        out = function(*args, **kwargs)
        if on_host and any(t.is_meta for t in [*tensors, *_tensors(out)]) and not is_staged:
            raise HostSync(f"{name} mixes host and device")
        return out
