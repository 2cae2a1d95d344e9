"""The Distiller inside the machinery of a real training loop."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import kdkernels
from kdkernels import Distiller, terms
from tests.support import DEVICE, assert_near, assert_same_bits
from tests.training.models import Images, Tokens, every_term, images


def distil(norm=True):
    torch.manual_seed(0)
    return Distiller(
        Images(6), Images(3, norm=norm), example_inputs=images()[0], terms=every_term()
    )


def all_gradients(distiller, loss):
    return torch.cat(
        [grad.flatten() for grad in torch.autograd.grad(loss, list(distiller.parameters()))]
    )


def test_a_resumed_run_continues_to_the_bit():
    def start():
        distiller = distil().cpu()  # a GPU's own pooling and resizing add in no fixed order
        return distiller, torch.optim.AdamW(distiller.param_groups(0.01))

    def train(distiller, optimizer, steps):
        for step in steps:
            torch.manual_seed(step)
            pictures, labels = (x.cpu() for x in images())
            optimizer.zero_grad()
            distiller(pictures, labels=labels).loss.backward()
            optimizer.step()
            distiller.step(step)

    whole, resumed, file = start(), start(), io.BytesIO()
    train(*whole, range(3))
    torch.save([part.state_dict() for part in whole], file)
    train(*whole, range(3, 6))
    for part, state in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    train(*resumed, range(3, 6))
    assert whole[0].terms["vid"].weight.shrinks > 0
    assert_same_bits(resumed[0].state_dict().values(), whole[0].state_dict().values())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_scaler(dtype, backend):
    distiller, (pictures, labels) = distil(norm=False), images()
    want = all_gradients(distiller, distiller(pictures, labels=labels).loss)
    optimizer, scaler = (
        torch.optim.SGD(distiller.param_groups(0.1)),
        torch.amp.GradScaler(DEVICE, 1024),
    )
    with torch.autocast(DEVICE, dtype):
        loss = distiller(pictures, labels=labels).loss
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    assert loss.dtype == torch.float32
    assert_near(torch.cat([p.grad.flatten() for p in distiller.parameters()]), want, 0.05)


def test_accumulation(backend):
    distiller, (pictures, labels) = distil(norm=False), images()
    del distiller.terms["sp"]  # it couples the samples
    halves = [distiller(pictures[k], labels=labels[k]).loss / 2 for k in (slice(2), slice(2, 4))]
    distiller.step(1.0)  # a schedule may move before backward
    whole = distil(norm=False)
    del whole.terms["sp"]
    got = sum(all_gradients(distiller, half) for half in halves)
    assert_near(got, all_gradients(whole, whole(pictures, labels=labels).loss))


def test_activation_checkpointing(backend):
    distiller, (pictures, labels) = distil(norm=False), images()
    want = all_gradients(distiller, distiller(pictures, labels=labels).loss)
    distiller.student.reentrant = False
    assert_near(all_gradients(distiller, distiller(pictures, labels=labels).loss), want)


@pytest.mark.parametrize("backend", ["triton", "torch"], indirect=True)
def test_torch_compile_makes_one_graph_for_all_steps(backend):
    torch.compiler.reset()
    distiller = distil(norm=False)
    compiled = torch.compile(distiller, fullgraph=True, backend="aot_eager")
    for step in range(2):
        pictures, labels = images()
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            got = all_gradients(distiller, compiled(pictures, labels=labels).loss)
        assert_near(got, all_gradients(distiller, distiller(pictures, labels=labels).loss))
        distiller.step(1.0)
    assert not any(module._forward_hooks for module in distiller.student.modules())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.xdist_group("libraries")
def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.distiller = distil()

        def training_step(self, batch):
            out = self.distiller(batch[0], labels=batch[1])
            self.log_dict(out.terms, on_epoch=True, on_step=False)
            return out.loss

        def on_train_epoch_end(self):
            self.distiller.step(self.trainer.callback_metrics["task"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.distiller.param_groups(0.05))

    module = Module()
    before = copy.deepcopy(module.distiller)
    trainer = lightning.Trainer(
        max_epochs=2,
        devices=1,
        precision="bf16-mixed",
        logger=False,
        default_root_dir=tmp_path,
        enable_progress_bar=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*images(8)), 4))
    restored = Module.load_from_checkpoint(
        trainer.checkpoint_callback.best_model_path
    ).distiller.cpu()
    assert restored.terms["vid"].weight.steps == 2
    assert not torch.equal(restored.student.fc.weight, before.student.fc.weight.cpu())
    assert_same_bits(
        module.distiller.cpu().teacher.state_dict().values(),
        before.cpu().teacher.state_dict().values(),
    )


def token_problem():
    torch.manual_seed(0)
    ids = torch.randint(11, (4, 6))
    mask = torch.arange(6) < torch.tensor([[6], [5], [1], [2]])
    labels = ids.masked_fill(torch.arange(4)[:, None] > 1, -100)  # the second rank has none
    options = {"channel_dim": -1}
    these = {
        "task": terms.CrossEntropy(dim=-1),
        "kd": terms.Logits(terms.Cosine(4, 5), dim=-1),
        "vid": terms.VID(["embed", "mix"], weight=terms.WarmupPlateau(1, 1, patience=1), **options),
        "factor": terms.VID("mix", head="factor", hidden_channels=4, **options),
        "sp": terms.Similarity("mix", weight=5, **options),
        "patch": terms.PatchGram("mix", weight=5, **options),
        "hint": terms.GaussianNLL("mix", **options),
        "idle": terms.GramAttention("mix", weight=0, **options),
    }
    models = Tokens(6).cpu(), Tokens(4).cpu()
    return models, these, {"input_ids": ids, "attention_mask": mask, "labels": labels}


def train_tokens(rank=None):
    models, these, data = token_problem()
    torch.manual_seed(rank or 0)  # the heads start unequal, and DDP must make them rank 0's
    distiller = Distiller(*models, example_inputs=data, terms=these)
    model = distiller if rank is None else DistributedDataParallel(distiller)
    data = data if rank is None else {key: value.chunk(2)[rank] for key, value in data.items()}
    optimizer = torch.optim.SGD(distiller.param_groups(0.1))
    for step in range(3):
        optimizer.zero_grad()
        model(**data).loss.backward()
        optimizer.step()
        # One rank's loss falls and the other's rises; their mean rises.
        distiller.step({None: step, 0: -step, 1: 3 * step}[rank])
    return distiller.state_dict(), {name: p.grad for name, p in distiller.named_parameters()}


def run_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(train_tokens(rank), f"{folder}/{rank}.pt")
    with pytest.raises(RuntimeError, match="differ in shape"):
        kdkernels.training.distributed.whole_batch(torch.ones(2, 3 + rank))
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks_equal_one_process_on_the_whole_batch(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, train_tokens(), rtol=1e-4, atol=1e-6)
    assert first[0]["terms.vid.weight.shrinks"] == 2
