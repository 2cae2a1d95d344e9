"""Two ranks, under DDP or FSDP2, take the steps that one process takes on the whole batch."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import kdkernels
from kdkernels import Distiller, terms
from kdkernels.core import slicing
from tests.training.models import Tokens

WAYS = [
    "DDP",
    "DDP, accumulating",
    "DDP around the student",
    "DDP around the student, features only",
    "FSDP after the build",
    "FSDP after the build, features only",
    "FSDP before and after the build",
    "FSDP before the build",
    "FSDP before the build, features only",
    "DDP, accumulating, lazy",
    "DDP around the student, lazy",
    "FSDP after the build, lazy",
    "FSDP before the build, lazy",
    "FSDP after the build, in bfloat16",
    "FSDP before the build, in bfloat16",
]


def problem(way):
    torch.manual_seed(0)
    ids = torch.randint(11, (4, 6))
    mask = torch.arange(6) < torch.tensor([[6], [5], [1], [2]])
    labels = ids.masked_fill(torch.arange(4)[:, None] > 1, -100)  # the second rank has none
    outputs = {"task": terms.CrossEntropy(), "kd": terms.Logits(terms.Cosine(4, 5))}
    these = {
        "vid": terms.VID(["embed", "mix"], weight=terms.WarmupPlateau(1, 1, patience=1)),
        "factor": terms.VID("mix", head="factor", hidden_channels=4),
        "patch": terms.PatchGram("mix", weight=5),
        "hint": terms.GaussianNLL("mix"),
        "attention": terms.AttentionTransfer("mix"),
        "gram": terms.GramAttention("mix"),
        "idle": terms.Gram("mix", weight=0),
    }
    these |= {} if "accumulating" in way else {"sp": terms.Similarity("mix", weight=5)}
    these |= {} if "features only" in way else outputs
    if "lazy" in way:
        these = {"vid": these["vid"], "lm": terms.CausalLM(2, ce_weight=0.5)}
    models = Tokens(6).cpu(), Tokens(4).cpu()
    return models, these, {"input_ids": ids, "attention_mask": mask, "labels": labels}


def shard(way, *modules):
    from torch.distributed import fsdp

    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16 if "bfloat16" in way else None, torch.float32)
    for module in modules:
        fsdp.fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)), mp_policy=policy)


def build(way, rank, teacher, student, these, data):
    """Return the Distiller, and the module to call."""
    parallel = rank is not None
    if parallel and "FSDP before" in way:
        shard(way, student.mix, *[student.out] * ("lazy" in way), student)
    torch.manual_seed(rank if parallel and "after" not in way else 0)  # rank 0's heads must win
    distiller = Distiller(teacher, student, example_inputs=data, terms=these)
    if parallel and "around the student" in way:
        distiller.student = DistributedDataParallel(student)
    elif parallel and "DDP" in way:
        return distiller, DistributedDataParallel(distiller)
    elif parallel and "after" in way:
        shard(way, *[student.mix] * ("before" not in way), distiller)
    return distiller, distiller


def train(way, rank=None):
    models, these, data = problem(way)
    distiller, model = build(way, rank, *models, these, data)
    distiller.diagnose(**data)
    whole = data
    data = data if rank is None else {key: value.chunk(2)[rank] for key, value in data.items()}
    optimizer = torch.optim.SGD(distiller.param_groups(0.1))
    for step in range(3):
        optimizer.zero_grad()
        if rank is not None and "accumulating" in way:
            rows = [{key: value[k : k + 1] for key, value in data.items()} for k in range(2)]
            totals = distiller.totals(rows)
            for row in rows:
                model(**row, totals=totals).loss.backward()
        else:
            model(**data).loss.backward()
        if step == 1:
            shares = [each.share for each in distiller.diagnose(**whole)]
        optimizer.step()
        # One rank's loss falls and the other's rises; their mean rises.
        distiller.step({None: step, 0: -step, 1: 3 * step}[rank])
    state = {key.replace("module.", ""): value for key, value in distiller.state_dict().items()}
    state = {key: getattr(x, "full_tensor", x.clone)() for key, x in state.items()}
    return state | {"shares": torch.tensor(shares)}


def run_rank(rank, folder):
    slicing.rows_for = lambda *_: 1  # the one process runs its heads whole
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.save({way: train(way, rank) for way in WAYS}, f"{folder}/{rank}.pt")
    with pytest.raises(RuntimeError, match="differ in shape"):
        kdkernels.training.distributed.whole_batch(torch.ones(2, 3 + rank))
    dist.barrier()
    os._exit(0)  # gloo can abort as the interpreter frees the wrappers that hold its group


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("way", WAYS)
def test_two_ranks_equal_one_process_on_the_whole_batch(way, ranks):
    first, second = (each[way] for each in ranks)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    bounds = {"rtol": 1e-2, "atol": 5e-3} if "bfloat16" in way else {"rtol": 1e-4, "atol": 1e-6}
    torch.testing.assert_close(first, train(way), **bounds)
    assert first["terms.vid.weight.shrinks"] == 2
