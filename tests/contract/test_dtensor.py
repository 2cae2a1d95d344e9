"""Every loss takes DTensors, and gives the value and the gradients of the whole tensors."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import kdkernels
from tests.contract.losses import LOSSES, inputs, remade, true_gradients
from tests.support import DEVICE, assert_near
from tools import quick_interpreter


def run_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    quick_interpreter.turn(on=DEVICE == "cpu")
    for loss in LOSSES.values():
        arguments = remade(torch.Tensor.cpu, loss.make())
        for name, axis in [("torch", 0), ("triton" if DEVICE == "cpu" else "torch", 1)]:
            # A variance for each channel stays a plain tensor.
            sharded = remade(
                lambda x, axis=axis: (
                    distribute_tensor(x, mesh, [Shard(axis)]) if x.ndim == 4 else x
                ),
                arguments,
            )
            with kdkernels.backend(name):
                value = loss(*sharded)
                (3 * value).backward()
            assert value.placements == (Replicate(),)
            assert_near(value.to_local(), loss.reference(*arguments))
            grads = [x.grad.full_tensor() if x.ndim == 4 else x.grad for x in inputs(sharded)]
            assert_near(grads, true_gradients(loss, arguments, 3))
    dist.barrier()
    os._exit(0)  # gloo can abort as the interpreter frees the mesh that holds its group


@pytest.mark.skipif(bool(os.environ.get("KDKERNELS_EMULATE")), reason="the ranks have no emulator")
def test_sharded_over_two_ranks(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
