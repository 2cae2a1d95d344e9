"""Every loss is sparing with memory, launches and the host."""

import contextlib
import gc
import sys
import tracemalloc

import pytest
import torch
from torch.utils._pytree import tree_map

import kdkernels
from tests.contract.losses import (
    LOSSES,
    every_loss_and_head,
    gradients,
    on_meta,
    one_form,
    remade,
    tensors,
)
from tests.support import (
    assert_near,
)
from tools.traffic import count_traffic, without_launches


@one_form
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_gradient_work_without_grad_mode(loss, mode):
    arguments = on_meta(loss.make(shape=(32, 32, 32, 32)))
    with count_traffic() as traffic, without_launches(traffic), mode():
        assert not loss(*arguments).requires_grad
    assert traffic.peak_bytes < tensors(arguments)[0].nbytes / 2
    small = loss.make()
    with kdkernels.backend("triton"), mode():
        assert_near(loss(*small), loss.reference(*small))


@every_loss_and_head
def test_the_host_reads_nothing_and_launches_under_the_inputs_device(loss, monkeypatch):
    """Reading a meta tensor's value raises."""
    arguments, guarded = on_meta(loss.make()), []

    @contextlib.contextmanager
    def guard(tensor):
        before = traffic.launches
        yield
        guarded.extend([tensor.device.type] * (traffic.launches - before))

    monkeypatch.setattr(torch.cuda, "device_of", guard)
    with without_launches() as traffic:
        gradients(loss(*arguments), arguments)
    assert guarded == ["meta"] * traffic.launches != []


@one_form
def test_many_samples_stay_on_the_grids_first_axis(loss):
    many = on_meta(loss.make())
    arguments = remade(lambda x: x.new_empty(70_000, *x.shape[1:]) if x.ndim == 4 else x, many)
    with without_launches() as traffic:
        gradients(loss(*arguments), arguments)
    assert {grid[1:] for grid in traffic.grids} == {(1, 1)}  # the other axes end at 65,535
    assert 132 <= max(traffic.grids)[0] < 2**31


@pytest.mark.parametrize("name", ["vid-channel", "gram-attention"])  # one of each kind of call
def test_memory_grows_neither_with_steps_nor_with_shapes(name, unreadable):
    loss = LOSSES[name]

    def held_after(batches):
        for batch in batches:
            arguments = tree_map(
                lambda x, n=batch: (
                    x.new_empty(n, *x.shape[1:], requires_grad=x.requires_grad)
                    if x.ndim == 4
                    else x
                ),
                template,
            )
            gradients(loss(*arguments), arguments)
        stub.grids.clear()
        gc.collect()
        sys._clear_type_cache()  # Python's own, bounded, keeps the names that torch looks up
        return tracemalloc.get_traced_memory()[0]

    template = loss.make()
    with without_launches() as stub:
        tracemalloc.start()
        try:
            filled = held_after(range(300, 830))  # the bounded cache of plans is full
            assert held_after([300] * 300) - filled < 15_000
            assert held_after(range(830, 900)) - filled < 17_000
        finally:
            tracemalloc.stop()


@every_loss_and_head
def test_a_finished_step_holds_no_tensor(loss, kernels):
    arguments = loss.make()
    gradients(loss(*arguments), arguments)
    gc.disable()  # a cycle would keep feature maps alive until a collection
    try:
        with count_traffic() as traffic, without_launches(traffic):
            gradients(loss(*arguments), arguments)
            one_step = traffic.peak_bytes
            for _ in range(5):
                loss(*arguments)
                gradients(loss(*arguments), arguments)
    finally:
        gc.enable()
    assert traffic.peak_bytes == one_step
