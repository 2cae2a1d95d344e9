"""What torch.compile would move on an H100, read from Inductor's scheduler with no GPU.

The forward and backward graphs are traced on fake CPU tensors, moved to a fake card and
scheduled; no code is generated. A buffer counts once a kernel, and a matrix product reads its
operands once. Inductor's pattern passes are not run.
This relies on torch's internals; the tests cover 2.11 and 2.16.
"""

import copy
import types
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._functorch.aot_autograd import aot_function, make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

CARD = torch.device("cuda:0")
H100 = {
    "major": 9,
    "multi_processor_count": 132,
    "regs_per_multiprocessor": 65536,
    "max_threads_per_multi_processor": 2048,
    "warp_size": 32,
}


class Schedule(NamedTuple):
    bytes: int
    kernels: int


def inductor_traffic(loss: Callable[..., torch.Tensor], like: Sequence[torch.Tensor]) -> Schedule:
    """Forward plus backward of `loss(*inputs)`, for inputs like these, which may be on meta."""
    passes = []

    def compiler(gm: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        passes.append(_schedule(gm, example_inputs))
        return make_boxed_func(gm)

    def partition(*args: Any, **options: Any) -> Any:
        options["compiler"] = "inductor"
        return min_cut_rematerialization_partition(*args, **options)

    traced = aot_function(loss, compiler, compiler, partition, select_decomp_table())
    with _pretend_card(), _fake_mode():
        inputs = [_like(x, "cpu").requires_grad_(x.requires_grad) for x in like]
        torch.autograd.grad(traced(*inputs), [x for x in inputs if x.requires_grad])
    return Schedule(*map(sum, zip(*passes, strict=True)))


def _fake_mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


def _like(x: torch.Tensor, device: Any) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


def _schedule(module: torch.fx.GraphModule, like: Sequence[torch.Tensor]) -> Schedule:
    module = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in module.graph.nodes:
        if "device" in node.kwargs:
            node.kwargs = {**node.kwargs, "device": CARD}
    module.recompile()
    mode = _fake_mode()
    with unset_fake_temporarily(), torch._guards.tracing(None), torch.no_grad():
        with mode:
            inputs = [_like(x, CARD) for x in like]
            FakeTensorProp(module, mode).propagate_dont_convert_inputs(*inputs)
        with V.set_fake_mode(mode):
            graph = GraphLowering(module, example_inputs=inputs, shape_env=mode.shape_env)
            with (
                DebugContext(),
                V.set_graph_handler(graph),
                V.set_extern_kernel_nodes([]),
                V.set_real_inputs(inputs),
            ):
                graph.run(*inputs)
                graph.init_wrapper_code()
                graph._update_scheduler()
                sizes = [node.get_read_write_buffers_sizes() for node in graph.scheduler.nodes]
    return Schedule(sum(sizes), sum(map(bool, sizes)))


def _pretend_card() -> ExitStack:
    described = DeviceProperties(type="cuda", index=0, cc=90, **H100)
    properties = types.SimpleNamespace(
        **H100, name="H100", minor=0, max_threads_per_block=1024, L2_cache_size=50 << 20
    )
    answers = {
        "torch._inductor.runtime.hints.DeviceProperties.create": described,
        "torch._inductor.scheduler.has_triton": True,
        "torch.cuda.get_device_properties": properties,
        "torch.cuda.get_device_capability": (9, 0),
        "torch.cuda.current_device": 0,
    }
    stack = ExitStack()
    for name, answer in answers.items():
        stack.enter_context(mock.patch(name, lambda *_, answer=answer: answer))
    return stack
