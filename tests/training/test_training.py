"""The Distiller inside the machinery of a real training loop."""

import copy
import io

import pytest
import torch

from kdkernels import Distiller
from tests.support import DEVICE, assert_near, assert_same_bits
from tests.training.models import Images, every_term, images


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
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)]
)
def test_torch_compile_makes_one_graph_for_all_steps(compiler, backend):
    torch.compiler.reset()
    distiller = distil(norm=False)
    compiled = torch.compile(distiller, fullgraph=True, backend=compiler)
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
