"""Lets the code for a GPU run on a machine without one.

The numbers stay in the CPU's memory. A tensor that was sent to the GPU only says that it is there, and is then held to
CUDA's rules: it mixes with no CPU tensor, and NumPy cannot read it. Streams, kernels, compiling and NCCL are not
imitated.
"""

import threading
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cuda", 0)
WAIT_WARNING = "called a synchronizing CUDA operation"  # the words of PyTorch's own warning
PROPERTIES_ON_THE_GPU = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
READ_BY_THE_HOST = {"numpy", "__array__", "__reduce_ex__"}
# The host must wait for these, since it needs their value or the size of their result.
NEED_A_WAIT = {"item", "tolist", "equal", "nonzero", "unique", "bincount", "masked_select"}
NEED_A_WAIT |= {"__bool__", "__int__", "__float__", "__index__"}
TAKE_TWO_DEVICES = {"data", "_has_compatible_shallow_copy_type"}


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _is_on_gpu(tensor):
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "is_on_pretend_gpu")


def _put_on_gpu(result):
    for tensor in _tensors(result):
        tensor.untyped_storage().is_on_pretend_gpu = True
    return result


class _CudaRules(TorchFunctionMode):
    """Intercepts every call to PyTorch, to track the device of its result and to refuse what CUDA would refuse."""

    warns_of_waits = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        name = function.__name__
        if name in ("__get__", "__set__"):
            name = function.__self__.__name__
        if name in ("to", "cuda", "cpu"):
            return self._move(name, *args, **kwargs)
        if name == "pin_memory":
            return args[0]

        inputs = _tensors(args, kwargs)
        is_on_gpu = any(map(_is_on_gpu, inputs))
        if is_on_gpu and name in PROPERTIES_ON_THE_GPU:
            return PROPERTIES_ON_THE_GPU[name]
        if is_on_gpu and name in ("__getitem__", "__setitem__", "copy_"):
            self._check_indexing_or_copy(name, args, kwargs)
            is_on_gpu = _is_on_gpu(args[0])
        elif is_on_gpu:
            self._check_call(name, inputs, kwargs)
        if kwargs.get("device") is not None and name not in ("device", "_parse_to"):
            is_on_gpu = torch.device(kwargs["device"]).type == "cuda"
            if is_on_gpu:
                kwargs["device"] = "cpu"
            if is_on_gpu and name in ("tensor", "as_tensor") and not any(map(_is_on_gpu, inputs)):
                self._wait()
            if name == "as_tensor" and any(_is_on_gpu(tensor) != is_on_gpu for tensor in inputs):
                args = (args[0].clone(),)
        if is_on_gpu and kwargs.get("generator") is not None:
            raise RuntimeError(f"{name}: a generator on the CPU cannot fill a tensor on the GPU")
        result = function(*args, **kwargs)
        return _put_on_gpu(result) if is_on_gpu else result

    def _check_call(self, name, inputs, kwargs):
        if name in READ_BY_THE_HOST and not kwargs.get("force"):
            raise TypeError(f"{name}: copy the tensor from the GPU first")
        if name not in TAKE_TWO_DEVICES and any(tensor.ndim and not _is_on_gpu(tensor) for tensor in inputs):
            raise RuntimeError(f"{name}: its tensors are on two devices, cuda:0 and cpu")
        if name in NEED_A_WAIT:
            self._wait()

    def _check_indexing_or_copy(self, name, args, kwargs):
        target, second, *values = args
        if name == "copy_":
            if _is_on_gpu(target) != _is_on_gpu(second) and not (kwargs.get("non_blocking") or any(values)):
                self._wait()
            return
        indices = _tensors(second)
        if not _is_on_gpu(target) and any(map(_is_on_gpu, indices)):
            raise RuntimeError("indices on the GPU cannot index a tensor on the CPU")
        if indices:
            self._check_call(name, _tensors(target, values), {})
        if any(index.dtype == torch.bool or not _is_on_gpu(index) for index in indices):
            self._wait()

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype, is_asynchronous, layout = torch._C._nn._parse_to(*(args if name == "to" else [name]), **kwargs)
        was_on_gpu = _is_on_gpu(tensor)
        if models := _tensors(args):
            goes_to_gpu = _is_on_gpu(models[0])
        else:
            goes_to_gpu = device.type == "cuda" if device else was_on_gpu
        crosses = goes_to_gpu != was_on_gpu
        if crosses and not is_asynchronous:
            self._wait()
        moved = tensor.to(dtype or tensor.dtype, copy=copy or crosses, memory_format=layout or torch.preserve_format)
        return _put_on_gpu(moved) if goes_to_gpu else moved

    def _wait(self):
        if self.warns_of_waits:
            warnings.warn(WAIT_WARNING, stacklevel=1)


@contextmanager
def pretend_gpu():
    """During the block, PyTorch has one GPU, on this thread and on those that it starts."""
    rules = _CudaRules()
    run_thread = threading.Thread.run
    start_autocast = torch.autocast.__init__

    def run_thread_under_the_rules(thread):
        with _CudaRules():
            run_thread(thread)

    def start_autocast_on_the_cpu(autocast, device_type, *args, **kwargs):
        start_autocast(autocast, "cpu", *args, **kwargs)

    idle = "Stream Event current_stream cudart set_device manual_seed get_rng_state set_rng_state synchronize _sleep"
    cuda = {name: MagicMock() for name in idle.split()}
    cuda |= {
        "stream": lambda stream: nullcontext(),
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "is_bf16_supported": lambda **_: True,
        "mem_get_info": lambda *_: (2**36, 2**36),
        "get_device_properties": lambda *_: SimpleNamespace(name="pretend", total_memory=2**36, major=9, minor=0),
        "set_sync_debug_mode": lambda mode: setattr(rules, "warns_of_waits", mode == "warn"),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **cuda))
        stack.enter_context(patch.object(torch.autocast, "__init__", start_autocast_on_the_cpu))
        stack.enter_context(patch.object(threading.Thread, "run", run_thread_under_the_rules))
        stack.enter_context(patch.object(torch.Tensor, "record_stream", lambda tensor, _: None))
        stack.enter_context(rules)
        yield
