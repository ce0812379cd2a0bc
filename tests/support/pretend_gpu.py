"""Pretend GPUs: CPU tensors whose storage is labelled ``cuda:N``.

What CUDA would refuse raises ``DeviceFault``, and what would cost time there is counted. The arithmetic is the
CPU's, and so are autocast's rules and the random streams. Only the thread that enters it sees the GPUs.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

HOST = torch.device("cpu")
WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "isin", "_unique2", "unique_dim"),
    *("unique_consecutive", "repeat_interleave", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd"),
}
"""Their CUDA kernels hand a number to the host."""
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_"}
READS_DATA = {torch.tensor, torch.as_tensor, Tensor.new_tensor}


class DeviceFault(BaseException):
    """No ``Exception``, or a site would turn it into a dropped reply and the run would go on."""


def storage_of(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def gpu_of(tensor):
    """Its GPU's number, or ``None`` on the host."""
    return getattr(storage_of(tensor), "gpu", None)


def device_of(gpu):
    return HOST if gpu is None else torch.device("cuda", gpu)


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def marked(tensor, **marks):
    vars(storage_of(tensor)).update(marks)
    return tensor


class Gpus:
    """``waits`` names each cause for which the host has waited. ``shapes`` has the batch sizes of convolutions."""

    def __init__(self, count):
        self.count, self.current = count, 0
        self.waits, self.launches, self.copies, self.shapes = [], 0, Counter(), set()
        self.call, self.counting, self.recording, self.replays = (), True, None, 0

    def number(self, device):
        device = torch.device(device)
        if device.type != "cuda":
            return None
        if (device.index or 0) >= self.count:
            raise DeviceFault(f"There is no {device}.")
        return self.current if device.index is None else device.index

    def wait(self, cause):
        if self.counting and self.recording:
            raise DeviceFault(f"A graph cannot record a wait: {cause}.")
        if self.counting:
            self.waits.append(cause)

    def copied(self, source, target, non_blocking):
        """Only a copy between a GPU and pinned memory can leave the host free."""
        way = "across" if None not in (gpu_of(source), gpu_of(target)) else "up" if gpu_of(source) is None else "down"
        if not source.numel():
            return
        if self.recording:
            raise DeviceFault("A graph would copy from memory that is gone when it is replayed.")
        self.copies[way] += 1
        if way == "across":
            return
        if not (non_blocking and getattr(storage_of(source if way == "up" else target), "pinned", False)):
            self.wait(f"copy {way}")
        elif way == "down":
            marked(target, arrives_after=len(self.waits))

    def require_arrived(self, tensor):
        if getattr(storage_of(tensor), "arrives_after", -1) >= len(self.waits):
            raise DeviceFault("A copy from the GPU is read before anything has waited for it.")

    @contextmanager
    def uncounted(self):
        before, self.counting = self.counting, False
        try:
            yield
        finally:
            self.counting = before


class Calls(TorchFunctionMode):
    """Python's side: where a tensor says that it is, and where it is asked to go."""

    def __init__(self, gpus):
        super().__init__()
        self.gpus = gpus
        self.special = {
            Tensor.device.__get__: lambda tensor: tensor.device if tensor.is_meta else device_of(gpu_of(tensor)),
            Tensor.is_cuda.__get__: lambda tensor: gpu_of(tensor) is not None,
            Tensor.is_cpu.__get__: lambda tensor: tensor.is_cpu and gpu_of(tensor) is None,
            Tensor.to: self.to,
            Tensor.cpu: lambda tensor: self.to(tensor, HOST),
            Tensor.cuda: lambda tensor, device="cuda": self.to(tensor, device),
            Tensor.type_as: self.to,
            Tensor.pin_memory: self.pin,
            Tensor.numpy: self.numpy,
            Tensor.__array__: lambda tensor, dtype=None: self.numpy(tensor).astype(dtype or tensor.numpy().dtype),
            Tensor.tolist: self.tolist,
            Tensor.__deepcopy__: self.deepcopy,
            torch.nn.functional.one_hot: self.one_hot,
            torch._C._nn._parse_to: torch._C._nn._parse_to,
        }

    def __torch_function__(self, function, types, arguments=(), named=None):
        gpus, named = self.gpus, named or {}
        outer, gpus.call = gpus.call, arguments
        try:
            if special := self.special.get(function):
                return special(*arguments, **named)
            if not named and function not in READS_DATA:
                return function(*arguments)
            result = self.with_keywords(function, arguments, dict(named))
            if (generator := named.get("generator")) and generator.device.type != device_of(gpu_of(result)).type:
                raise DeviceFault(f"A generator on {generator.device} draws for {device_of(gpu_of(result))}.")
            if generator and gpus.recording and generator not in gpus.recording.generators:
                raise DeviceFault("A graph draws from a generator that it does not know.")
            return result
        finally:
            gpus.call = outer

    def with_keywords(self, function, arguments, named):
        device, pinned = named.get("device"), named.pop("pin_memory", False)
        if device is not None and torch.device(device).type == "cuda":
            named["device"] = HOST
        if function in READS_DATA:
            like = next(tensors_in(arguments[:1]), None)
            for each in tensors_in(arguments[-1:] if isinstance(arguments[-1], list | tuple) else ()):
                if gpu_of(each) is not None:
                    self.gpus.wait("a list of tensors")
            with self.gpus.uncounted():
                self.gpus.call = ()
                made = function(*arguments, **named)
            return self.to(made, device or device_of(None if like is None else gpu_of(like)))
        result = function(*arguments, **named)
        if device is not None and isinstance(result, Tensor):
            if (gpu := self.gpus.number(device)) is not None and gpu_of(result) is None:
                self.gpus.launches += function is not torch.empty
            marked(result, gpu=gpu)
        return marked(result, pinned=True) if pinned else result

    def to(self, tensor, *arguments, copy=False, **named):
        if arguments and isinstance(other := arguments[0], Tensor):
            arguments = (device_of(gpu_of(other)), other.dtype, *arguments[1:])
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **named)
        if tensor.is_meta or (device and device.type == "meta"):
            return tensor.to(*arguments, copy=copy, **named)
        target = gpu_of(tensor) if device is None else self.gpus.number(device)
        moves = target != gpu_of(tensor)
        layout = layout or torch.preserve_format
        result = tensor.to(dtype or tensor.dtype, copy=copy or moves, memory_format=layout)
        if moves:
            self.gpus.copied(tensor, marked(result, gpu=target, pinned=non_blocking and target is None), non_blocking)
        return result

    def pin(self, tensor):
        if gpu_of(tensor) is not None:
            raise DeviceFault("Only the host's memory can be pinned.")
        return marked(tensor.clone(), pinned=True)

    def numpy(self, tensor, force=False):
        if gpu_of(tensor) is not None and not force:
            raise DeviceFault("A tensor on a GPU has no NumPy array.")
        self.gpus.require_arrived(tensor)
        return self.to(tensor, HOST).numpy(force=force)

    def tolist(self, tensor):
        self.gpus.require_arrived(tensor)
        return self.to(tensor, HOST).tolist()

    def deepcopy(self, tensor, memo):
        self.gpus.call = ()
        return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))

    def one_hot(self, labels, num_classes=-1):
        """Only the CPU's checks the labels' range on the host."""
        with self.gpus.uncounted() if num_classes > 0 else nullcontext():
            return torch.nn.functional.one_hot(labels, num_classes)


class Kernels(TorchDispatchMode):
    """The dispatcher's side, which also sees the backward pass: who may meet whom, and where results are."""

    def __init__(self, gpus):
        super().__init__()
        self.gpus = gpus

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        named, graph = named or {}, self.gpus.recording
        if operator.is_view:
            return operator(*arguments, **named)
        result = self.launch(operator, arguments, named)
        if graph and operator._opname not in NO_KERNEL and torch.Tag.inplace_view not in operator.tags:
            graph.kernels.append((operator, *tree_map_only(Tensor, Tensor.detach, (arguments, named, result))))
        return result

    def launch(self, operator, arguments, named):
        gpus = self.gpus
        name, inputs = operator._opname, [*tensors_in(arguments), *tensors_in(named.values())]
        # What torch allocates inside a call goes where that call's tensors are.
        places = {gpu_of(each) for each in inputs or tensors_in(gpus.call)}
        gpu = max(places - {None}, default=None)
        if None in places:
            for each in inputs:
                gpus.require_arrived(each)
        if gpu is None:
            return operator(*arguments, **named)
        if name == "copy_" and len(places) > 1:
            gpus.copied(arguments[1], arguments[0], len(arguments) > 2 and arguments[2])
            return operator(*arguments, **named)
        if inputs and len(places) > 1:
            self.check_mixed(operator, arguments, inputs, places)
        self.count(name, arguments)
        result = operator(*arguments, **named)
        for each in tensors_in([result]):
            storage_of(each).gpu = gpu
        return result

    def check_mixed(self, operator, arguments, inputs, places):
        """A GPU's kernel takes from the host only indices, and single numbers that it does not write to."""
        written = arguments[:1] if operator._schema.is_mutable else ()
        allowed = [each for each in arguments[len(written) :] if isinstance(each, Tensor) and not each.ndim]
        if operator._opname in INDEXING and gpu_of(arguments[0]) is not None:
            indices = [each for each in tensors_in(arguments[1]) if gpu_of(each) is None]
            allowed += indices
            if indices:
                self.gpus.wait("indices from the host")
        strays = [each for each in inputs if gpu_of(each) is None and not any(each is other for other in allowed)]
        if strays or len(places - {None}) > 1:
            raise DeviceFault(f"{operator} mixes {' and '.join(sorted(str(device_of(each)) for each in places))}.")

    def count(self, name, arguments):
        gpus = self.gpus
        gpus.launches += name not in NO_KERNEL
        if name in WAITING:
            gpus.wait(name)
        elif name in INDEXING and any(each.dtype == torch.bool for each in tensors_in(arguments[1])):
            gpus.wait("a mask as index")
        elif name == "convolution":
            gpus.shapes.add(len(arguments[0]))


class Graph:
    """Replays the recorded kernels on the same memory, with no Python between them and nothing that ran on the host.

    A real recording computes nothing. This one does, so it stands for the first replay.
    """

    def __init__(self, gpus):
        self.gpus, self.kernels, self.generators, self.ahead = gpus, [], [], True
        self.register_generator_state = self.generators.append

    @contextmanager
    def record(self, stream=None):
        self.gpus.waits += ["synchronize", "empty_cache"]
        self.gpus.recording = self
        try:
            yield
        finally:
            self.gpus.recording = None

    def replay(self):
        self.gpus.launches += 1
        self.gpus.replays += 1
        kernels, self.ahead = [] if self.ahead else self.kernels, False
        with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
            for operator, arguments, named, result in kernels:
                if any(gpu_of(each) is not None for each in tensors_in([arguments, result])):
                    again = operator(*arguments, **named)
                    for place, value in zip(tensors_in([result]), tensors_in([again]), strict=True):
                        place.copy_(value)


class Stream:
    """Every kernel runs at once, so there is no order to keep."""

    def __init__(self, device=None):
        self.wait_stream = lambda other: None


def stand_ins(gpus, gigabytes):
    """For the parts of torch that know of devices and that no mode sees."""
    group, autocast = torch._C._group_tensors_by_device_and_dtype, torch.autocast.__init__

    class Generator(torch.Generator):
        def __new__(cls, device="cpu"):
            return super().__new__(cls)

        def __init__(self, device="cpu"):
            self.gpu = gpus.number(device)

        device = property(lambda self: device_of(self.gpu))

    def grouped(*arguments):
        return {(each[0][0][0].device, dtype): each for (_, dtype), each in group(*arguments).items()}

    def on_the_cpu(self, device_type, *arguments, **named):
        autocast(self, "cpu", *arguments, **named)

    def set_device(device):
        gpus.current = gpus.number(device_of(device) if isinstance(device, int) else device)

    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: False,  # Even if an earlier test has woken a real one.
        "device_count": lambda: gpus.count,
        "current_device": lambda: gpus.current,
        "set_device": set_device,
        "get_device_name": lambda device=None: "pretend GPU",
        "get_device_capability": lambda device=None: (9, 0),
        "mem_get_info": lambda device=None: (gigabytes * 2**30,) * 2,
        "synchronize": lambda device=None: gpus.wait("synchronize"),
        "empty_cache": lambda: gpus.wait("empty_cache"),
        "CUDAGraph": lambda: Graph(gpus),
        "graph": Graph.record,
        "current_stream": Stream,
        "stream": nullcontext,
    }
    return [
        patch.multiple(torch.cuda, **cuda),
        patch.object(torch.accelerator, "current_accelerator", lambda **_: None),
        patch("can_flower.training.graphs._side_stream", Stream),
        patch.object(torch, "Generator", Generator),
        patch.object(torch._C, "_group_tensors_by_device_and_dtype", grouped),
        patch.object(torch.autocast, "__init__", on_the_cpu),
    ]


@contextmanager
def pretend_gpus(count=1, gigabytes=80):
    gpus = Gpus(count)
    with ExitStack() as stack:
        for each in (*stand_ins(gpus, gigabytes), Kernels(gpus), Calls(gpus)):
            stack.enter_context(each)
        yield gpus
