"""Heads and adapters give the same step in slices as whole, in less memory."""

import pytest
import torch
from torch import nn

from benchmarks import counted_steps
from kdkernels import Distiller, VariationalFactor, VIDLoss, terms
from kdkernels.cli import accuracy
from kdkernels.compat import repdistiller, zoo
from kdkernels.core import slicing
from kdkernels.losses import plain_heads
from tests.support import DEVICE, HALVES, assert_near, learned, meta, signed
from tools.traffic import count_traffic, without_launches

TERMS = {
    "vid": terms.VID,
    "element": lambda layers: terms.VID(layers, variance="element"),
    "factor": lambda layers: terms.VID(layers, head="factor", hidden_channels=3),
    "factor, fixed": lambda layers: terms.VID(layers, head="factor", variance="fixed"),
    "gram": terms.Gram,
    "gram attention": terms.GramAttention,
    "hint": terms.GaussianNLL,
    "channel-wise": lambda layers: terms.ChannelWise(layers, terms.Cosine(4, 2)),
}


def distil(name):
    """The first layer is resized and folded. The second has as many channels as its teacher's."""
    teacher = nn.Sequential(nn.Conv2d(1, 12, 1), nn.Conv2d(12, 4, 2, 2)).to(DEVICE)
    # No channel-wise loss depends on a bias, whose gradient would be rounding alone.
    student = nn.Sequential(nn.Conv2d(1, 2, 2, 2, bias=False), nn.Conv2d(2, 4, 1, bias=False)).to(
        DEVICE
    )
    x, these = signed(5, 1, 4, 6), {"it": TERMS[name](["0", "1"])}
    return Distiller(teacher, student, example_inputs=x, terms=these), x


def step(distiller, loss):
    return [loss, *torch.autograd.grad(loss, list(distiller.parameters()))]


def as_modules(distiller):
    """A hook makes each head run whole, layer by layer."""
    for module in distiller.terms.modules():
        module.register_forward_hook(lambda *_: None)
    return distiller


@pytest.fixture
def recipes(monkeypatch, small_slices):
    names, total = [], slicing.total
    monkeypatch.setattr(slicing, "total", lambda *a: names.append(a[0]) or total(*a))
    return names


@pytest.mark.parametrize("name", TERMS)
@pytest.mark.parametrize("masked", [False, True])
def test_sliced_equals_whole(name, masked, recipes):
    distiller, x = distil(name)
    mask = torch.arange(6, device=DEVICE).expand(5, 4, 6) < signed(5, 1, 1) + 3 if masked else None
    got = step(distiller, distiller(x, mask=mask).loss)
    sliced = list(recipes)
    assert sliced == ["vid folded", "vid factor"] if "factor" in name else sliced
    assert_near(got, step(distiller, as_modules(distiller)(x, mask=mask).loss), 1e-4)
    assert recipes == sliced


@pytest.mark.parametrize("name", ["vid", "factor", "gram attention"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_autocast_with_small_gradients_and_a_scale(name, dtype, recipes, backend):
    """Sliced is as near to float32 as whole is, but for the rounding of the accuracy table."""

    def scaled(autocast):
        with torch.autocast(DEVICE, dtype, enabled=autocast):
            loss = distiller(x).loss
        return step(distiller, loss * 1e-3 * 65536)

    distiller, x = distil(name)
    true, sliced = scaled(False), scaled(True)
    as_modules(distiller)
    for got, whole, want in zip(sliced, scaled(True), true, strict=True):
        allowed = accuracy.relative_error(whole, want) + accuracy.BOUNDS[dtype].gradient
        assert_near(got, want, allowed)


def test_gradscaler_sees_an_overflow_and_recovers(small_slices):
    distiller, x = distil("factor")
    optimizer, scales = torch.optim.SGD(distiller.parameters(), 0), []
    scaler = torch.amp.GradScaler(DEVICE, 2.0**40, backoff_factor=2.0**-32)
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = distiller(x).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [256, 256]


@pytest.mark.parametrize("autocast", [None, torch.float16])
def test_a_compiled_distiller(autocast, small_slices):
    torch.compiler.reset()
    distiller, x = distil("factor")
    compiled = torch.compile(distiller, fullgraph=True, backend="aot_eager")
    with torch.autocast(DEVICE, autocast, enabled=bool(autocast)):
        got, want = compiled(x).loss, distiller(x).loss
    assert_near(step(distiller, 64 * got), step(distiller, 64 * want), 2e-3 if autocast else 1e-5)


@pytest.mark.parametrize(
    "make",
    [lambda: VIDLoss(2, 4), lambda: repdistiller.VIDLoss(2, 3, 4), lambda: zoo.VID(2, 3, 4, 5)],
)
def test_the_modules_slice_too(make, recipes):
    module, student, teacher = make().to(DEVICE), learned(signed(3, 2, 4, 4)), signed(3, 4, 4, 4)
    inputs = [student, *module.parameters()]
    got = torch.autograd.grad(module(student, teacher), inputs)
    next(module.children())[1].register_full_backward_hook(lambda *_: None)
    assert_near(got, torch.autograd.grad(module(student, teacher), inputs))
    assert recipes == ["vid pointwise"]


@pytest.mark.parametrize("weight", [(4, 1, 1), (3, 1, 4, 4), (1, 4, 4, 4)])
def test_a_weight_of_any_shape_and_its_gradient(weight, recipes):
    module, weight = VIDLoss(2, 4).to(DEVICE), learned(signed(*weight).abs())
    student, teacher = learned(signed(3, 2, 4, 4)), signed(3, 4, 4, 4)
    got = module(student, teacher, weight)
    module.head.register_forward_hook(lambda *_: None)
    want = module(student, teacher, weight)
    grads = [torch.autograd.grad(x, [student, weight]) for x in (got, want)]
    torch.testing.assert_close((got, grads[0]), (want, grads[1]))
    assert recipes == ["vid pointwise"]


def with_layer(place, layer):
    head = VIDLoss(2, 4).head
    head[place] = layer
    return head


def dilated():
    head = VariationalFactor(2, 4)
    head.conv1.dilation = head.conv1.padding = (2, 2)
    return head


@pytest.mark.parametrize(
    "make",
    [lambda: with_layer(1, nn.BatchNorm2d(4)), lambda: with_layer(2, nn.Conv2d(4, 4, 3)), dilated],
)
def test_a_head_that_was_changed_runs_as_it_is(make, small_slices):
    features = torch.ones(3, 2, 4, 4), torch.ones(3, 4, 4, 4)
    assert plain_heads.plain(VIDLoss(2, 4).head, *features).rows == 2
    assert plain_heads.plain(make(), *features) is None


@pytest.mark.parametrize("head", [lambda: None, lambda: VariationalFactor(64, 256)])
def test_memory_does_not_grow_with_the_batch(head):
    def added(batch):
        module = VIDLoss(64, 256, head=head()).to("meta", torch.bfloat16)
        student, teacher = meta(batch, 64, 56, 56, grad=True), meta(batch, 256, 56, 56)
        with count_traffic() as traffic, without_launches(traffic):
            module(student, teacher).backward()
        return traffic.peak_bytes - student.nbytes

    assert added(480) <= added(120) * 1.1 < 2**27 * 1.1


@pytest.mark.parametrize(
    ("name", "gib", "gflop"),
    [("vid", 1.2, 30), ("vid-factor", 1.2, 67), ("gram-attention", 1.5, 21)],
)
def test_resnet_50_to_18(name, gib, gflop):
    pytest.importorskip("torchvision")
    alone, ours = counted_steps.counted(None, False), counted_steps.counted(name, True)
    assert ours["gib"] - alone["gib"] < gib
    assert ours["gflop"] < gflop
