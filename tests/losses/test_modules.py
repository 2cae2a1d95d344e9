import pytest
import torch
import torch.nn.functional as F

import kdkernels
from kdkernels import VariationalFactor, VIDLoss, reference
from kdkernels.losses.heads import Pointwise
from tests.support import DEVICE, assert_near, features, signed


@pytest.mark.parametrize(
    ("module", "truth"),
    [
        (kdkernels.GramLoss(), reference.gram_loss),
        (kdkernels.GramAttentionLoss(), reference.gram_attention_loss),
        (kdkernels.NSTLoss(), reference.nst_loss),
        (kdkernels.SimilarityLoss(), reference.similarity_loss),
        (kdkernels.FSPLoss(), reference.fsp_loss),
        (
            kdkernels.AttentionTransferLoss(3, variant="zoo"),
            lambda *a, **k: reference.attention_transfer_loss(*a, 3, variant="zoo", **k),
        ),
    ],
)
def test_feature_modules(module, truth, backend):
    layers = [[signed(3, 4, 5), signed(3, 6, 5)] for _ in range(2)]
    assert_near(module(*layers, per_layer=True), truth(*layers, per_layer=True))


def test_logit_modules(backend):
    logits, labels, weight = (
        [signed(3, 7), signed(3, 7)],
        torch.tensor([0, 1, 2], device=DEVICE),
        signed(3).abs(),
    )
    options = {"reduction": "sum", "kd_weight": 0.5, "ce_weight": 2, "ignore_index": 1}
    want = reference.kd_loss(*logits, 2, labels=labels, weight=weight, **options)
    assert_near(kdkernels.KDLoss(2, **options)(*logits, labels, weight), want)
    maps = [signed(3, 4, 5), signed(3, 4, 6)]
    assert_near(
        kdkernels.DistillationLoss(5)(*logits, *maps),
        reference.distillation_loss(*logits, *maps, 5),
    )


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(1, 6, 5, 4), (3, 6, 5, 4), (3, 6, 1, 1), (0, 6, 5, 4)])
def test_a_pointwise_layer_is_a_convolution(shape, layout, bias):
    layer = Pointwise(6, 7, bias).to(DEVICE, torch.float64)
    x = signed(*shape).double().contiguous(memory_format=layout).requires_grad_()
    got, want = layer(x), F.conv2d(x, layer.weight, layer.bias)
    assert got.is_contiguous() == want.is_contiguous()
    inputs = [x, *layer.parameters()]
    torch.testing.assert_close(
        *[(y, *torch.autograd.grad(y.square().sum(), inputs)) for y in (got, want)]
    )


def test_variational_factor():
    head, student = VariationalFactor(3, 5, 7), torch.randn(2, 3, 4, 4)
    shapes = {"align": (5, 3, 1, 1), "conv1": (7, 5, 3, 3), "conv2": (10, 7, 3, 3)}
    keys = {f"{k}.weight": v for k, v in shapes.items()} | {
        f"{k}.bias": v[:1] for k, v in shapes.items()
    }
    assert {key: value.shape for key, value in head.state_dict().items()} == keys
    aligned = F.interpolate(head.align(student), (6, 9), mode="bilinear", align_corners=False)
    out = head.conv2(head.conv1(aligned).relu())
    assert_near(head(student, (6, 9)), [out[:, :5], F.softplus(out[:, 5:]) + 1e-6])
    assert head(student)[0].shape == (2, 5, 4, 4)


def test_vid_loss_by_default(backend):
    module, student, teacher = VIDLoss(3, 5).to(DEVICE), features(2, 3, 4, 4), features(2, 5, 6, 7)
    # The keys and shapes that saved checkpoints have.
    keys = {
        "raw_var": (5,),
        "head.0.weight": (5, 3, 1, 1),
        "head.2.weight": (5, 5, 1, 1),
        "head.4.weight": (5, 5, 1, 1),
    }
    assert {key: value.shape for key, value in module.state_dict().items()} == keys
    mean = F.interpolate(module.head(student), (6, 7), mode="bilinear")
    assert_near(module(student, teacher), F.gaussian_nll_loss(mean, teacher, 5.0))


def test_vid_loss_with_a_variational_factor(backend):
    module = VIDLoss(3, 5, head=VariationalFactor(3, 5, 4), floor=1e-6).to(DEVICE)
    student, teacher = features(2, 3, 4, 4), features(2, 5, 6, 7)
    mean, var = module.head(student, (6, 7))
    assert_near(module(student, teacher), F.gaussian_nll_loss(mean, teacher, var))


@pytest.mark.parametrize("variance", ["channel", "element", "fixed"])
@pytest.mark.parametrize("positions", [(), (5,), (2, 3, 2)])
def test_vid_loss_on_any_number_of_axes_and_half_features(variance, positions, backend):
    module = VIDLoss(3, 4, variance=variance, initial_variance=2).to(DEVICE)
    student, teacher = (
        torch.zeros(2, 3, *positions, device=DEVICE).bfloat16(),
        signed(2, 4, *positions),
    )
    loss = module(student, teacher)
    assert_near(loss, F.gaussian_nll_loss(teacher * 0, teacher, 2.0))
    loss.backward()
    assert all(parameter.grad is not None for parameter in module.parameters())
    assert ("raw_var" in dict(module.named_parameters())) == (variance == "channel")


@pytest.mark.parametrize("options", [{}, {"variance": "element"}, {"head": "factor"}])
def test_a_collapsing_variance_stays_finite(options):
    """The teacher is a ReLU of a linear map of the student, with dead channels."""
    options = {"head": VariationalFactor(4, 8, 16)} if "head" in options else options
    module = VIDLoss(4, 8, 16, **options).to(DEVICE)
    mixing = signed(8, 4, 1, 1).index_fill(0, torch.arange(3, device=DEVICE), 0) / 2
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    losses = []
    for _ in range(3000):
        student = signed(8, 4, 3, 3)
        optimizer.zero_grad()
        losses.append(module(student, F.conv2d(student, mixing).relu()))
        losses[-1].backward()
        optimizer.step()
        losses[-1] = losses[-1].detach()
    assert torch.stack(losses).isfinite().all()
    assert -2.31 < torch.stack(losses[-100:]).median() < -2  # log(0.01) / 2 is -2.303


def test_bad_options():
    with pytest.raises(ValueError, match="unknown variance"):
        VIDLoss(2, 2, variance="pixel")
    with pytest.raises(ValueError, match="above the floor"):
        VIDLoss(2, 2, initial_variance=0.001)
