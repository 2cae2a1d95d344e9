"""The part of the contract that only a GPU can show."""

import gc

import pytest
import torch
from torch.utils._pytree import tree_map

from tests.contract.losses import every_loss, every_loss_and_head, gradients, inputs, tensors
from tests.support import assert_accurate, assert_near, assert_same_bits

pytestmark = pytest.mark.gpu


@every_loss_and_head
def test_graph_capture_with_a_changing_upstream_gradient(loss):
    arguments, upstream = loss.make(), torch.ones((), device="cuda")
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients(loss(*arguments), arguments, upstream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        captured = gradients(loss(*arguments), arguments, upstream)
    for value in (1, 3, 3, 3, 0.5):
        upstream.fill_(value)
        tensors(arguments)[0].detach().normal_()
        graph.replay()
        assert_same_bits(captured, gradients(loss(*arguments), arguments, upstream))


@every_loss_and_head
def test_torch_compile_with_its_own_cuda_graphs(loss):
    torch.compiler.reset()
    compiled = torch.compile(lambda *a: 3 * loss(*a), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        arguments = loss.make()
        assert_near(
            gradients(compiled(*arguments), arguments), gradients(loss(*arguments), arguments, 3)
        )


@every_loss
def test_two_streams_with_different_weights(loss):
    calls = [(torch.cuda.Stream(), loss.make(), torch.tensor(w, device="cuda")) for w in (2.0, 3.0)]
    want = [gradients(loss(*arguments), arguments, w) for _, arguments, w in calls]
    torch.cuda.synchronize()
    results = []
    for _ in range(20):
        for stream, arguments, weight in calls:
            with torch.cuda.stream(stream):
                results.append(gradients(loss(*arguments), arguments, weight))
    torch.cuda.synchronize()
    for k, grads in enumerate(results):
        assert_same_bits(grads, want[k % 2])


@every_loss
def test_a_second_device(loss):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    moved = tree_map(lambda x: x.detach().to("cuda:1").requires_grad_(x.requires_grad), loss.make())
    assert_accurate(loss.name, *moved, **loss.options)


@every_loss_and_head
def test_no_synchronisation(loss):
    arguments = loss.make()
    torch.cuda.set_sync_debug_mode("error")
    try:
        (2 * loss(*arguments)).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(x.grad.isfinite().all() for x in inputs(arguments))


@every_loss
@pytest.mark.xdist_group("most of the card")
@pytest.mark.parametrize("copies", ["samples", "elements"])
def test_sizes_past_the_limits_of_a_grid_and_of_int32(loss, copies):
    """A batch repeated has the batch's mean, and its gradient shared among the copies."""
    gc.collect()
    torch.cuda.empty_cache()  # what earlier tests left in the allocator is not in use
    if not loss.batchwise or torch.cuda.mem_get_info()[0] < 48 * 2**30:
        pytest.skip("needs 48 GiB, and memory in step with the batch")
    shape = loss.shape if copies == "samples" else (2, 384, 16, 16)
    small = loss.make(torch.bfloat16, shape)
    times = (
        40_000 if copies == "samples" else 2**31 // min(x.numel() for x in small if x.ndim == 4) + 1
    )
    large = tree_map(
        lambda x: (
            x.detach().repeat(times, 1, 1, 1).requires_grad_(x.requires_grad) if x.ndim == 4 else x
        ),
        small,
    )
    got, want = loss(*large), loss(*small)
    assert_near(got, want, 2e-3)
    last = gradients(got, large, times)[0][-shape[0] :]
    assert_near(last, gradients(want, small)[0], 8e-3)
