"""The right value wherever a peer is wrong. The table in docs/migration.md lists them."""

import copy

import pytest
import torch
import torch.nn.functional as F

import kdkernels
from kdkernels import functional, reference
from kdkernels.compat import repdistiller, zoo
from kdkernels.kernels.runtime import tuning
from tests.support import DEVICE, LAYOUTS, assert_near, features, learned, signed
from tools import peer_formulas as formulas
from tools.traffic import count_traffic, without_launches

LISTED = {
    "at": (repdistiller.Attention(), reference.attention_transfer_loss),
    "at1": (repdistiller.Attention(1), lambda s, t: reference.attention_transfer_loss(s, t, 1)),
    "nst": (repdistiller.NSTLoss(), reference.nst_loss),
    "sp": (repdistiller.Similarity(), reference.similarity_loss),
}
listed = pytest.mark.parametrize(("module", "truth"), LISTED.values(), ids=list(LISTED))


def test_float16_grams_do_not_overflow(backend):
    student = torch.full((1, 2, 56, 56), 5.0, dtype=torch.float16, device=DEVICE)
    assert functional.gram_loss(student, student * 0).item() == pytest.approx(12.5**2)
    pair = [signed(3, 64, 32, 32, dtype=torch.float16) * 2 + shift for shift in (0, 1)]
    with tuning.force(tuning.Settings(multiprocessors=2)):
        (got,) = repdistiller.Similarity()(pair[:1], pair[1:])
    assert_near(got[0], reference.similarity_loss(*(x.double() for x in pair)), 1e-3)


@pytest.mark.parametrize("name", ["triton", "torch"])
@pytest.mark.parametrize("module", [repdistiller.NSTLoss(), repdistiller.FSP([], [])])
def test_no_broadcast_product(module, name):
    maps = [torch.empty(64, 256, 32, 32, device="meta") for _ in range(4)]
    with count_traffic() as traffic, without_launches(traffic), kdkernels.backend(name):
        sum(module([learned(x) for x in maps[:2]], maps[2:])).backward()
    assert traffic.peak_bytes < 2**31  # the peer's product alone is 2**34


@pytest.mark.parametrize("module", [repdistiller.DistillKL(4), zoo.SoftTarget(4)])
def test_kd_with_an_absent_class_and_in_bfloat16(module, backend):
    student, teacher = signed(4, 9), signed(4, 9)
    want = formulas.kd(student[:, 1:], teacher[:, 1:])
    student[:, 0] = teacher[:, 0] = -torch.inf
    got = module(student.requires_grad_(), teacher)
    assert_near(got, want)
    assert not torch.autograd.grad(got, student)[0][:, 0].any()
    teacher = signed(8, 100) * 3
    close = [x.bfloat16() for x in (teacher + 0.04 * signed(8, 100), teacher)]
    assert_near(module(*close), formulas.kd(*(x.double() for x in close)), 2e-3)


@listed
@pytest.mark.parametrize("layout", ["channels_last", "reversed"])
def test_any_layout(module, truth, layout, backend):
    pair = [features(3, 4, 5, 6) for _ in range(2)]
    assert_near(module(*([LAYOUTS[layout](x)] for x in pair))[0].sum(), truth(*pair))


@listed
def test_nothing_broadcasts_and_no_layer_is_dropped(module, truth, backend):
    x = features(2, 4, 3, 3)
    for students, teachers in (([x], [x[:1]]), ([x, x], [x])):
        with pytest.raises(ValueError, match=r"\(2, 4, 3, 3\)"):
            module(students, teachers)


def test_a_vid_target_with_one_channel_is_refused():
    with pytest.raises(ValueError, match=r"\(2, 4, 3, 3\).*\(2, 1, 3, 3\)"):
        repdistiller.VIDLoss(2, 3, 4)(torch.ones(2, 2, 3, 3), torch.ones(2, 1, 3, 3))


def test_pooling_reads_the_widths(backend):
    large, small = features(2, 4, 8, 12), features(2, 4, 4, 6)
    pooled = F.adaptive_avg_pool2d(large, (4, 6))
    vid = repdistiller.VIDLoss(4, 4, 4).to(DEVICE)
    assert_near(vid(large, small), vid(pooled, small))
    assert_near(repdistiller.Attention()([large], [small]), [formulas.attention(pooled, small)])
    assert_near(
        repdistiller.NSTLoss()([small], [large]), [formulas.nst(small.double(), pooled.double())]
    )
    flows = repdistiller.FSP([], [])([large, small], [small, small])
    assert_near(flows, [formulas.fsp(pooled, small, small, small)])


@listed
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_dead_sample_and_a_dead_channel(module, truth, dtype, backend):
    student, teacher = (features(3, 4, 5, 5, dtype=dtype) for _ in range(2))
    student[0], student[1, 2] = 0, 0
    (got,) = module([student.requires_grad_()], [teacher])
    assert_near(got.sum(), truth(student.double(), teacher.double()))
    (grad,) = torch.autograd.grad(got, student)
    assert grad.abs().max() < 1


@pytest.mark.parametrize("raw", [100.0, -20.0])
def test_a_stable_softplus(raw, backend):
    module = zoo.VID(2, 2, 2, 1.0, eps=0).to(DEVICE)
    torch.nn.init.constant_(module.alpha, raw)
    student, teacher = signed(2, 2, 3, 3), signed(2, 2, 3, 3)
    mean = copy.deepcopy(module.regressor).double()(student.double())
    assert_near(module(student, teacher), formulas.vid(mean, module.alpha.double()[0], teacher, 0))


def test_gaussian_nll_reads_nothing_on_the_host():
    mean = torch.empty(2, 3, 4, 4, device="meta")
    with without_launches() as traffic:
        kdkernels.GaussianNLLLoss()(mean, mean, mean[:1, :, :1, :1])
    assert traffic.launches == 2


def test_grams_do_not_mix_samples(backend):
    student, teacher = features(3, 4, 5, 5), features(3, 4, 5, 5)
    alone = [formulas.gram(student[k : k + 1], teacher[k : k + 1]) for k in range(3)]
    assert_near(kdkernels.GramLoss()(student, teacher), sum(alone) / 3)


@pytest.mark.parametrize(
    ("module", "key"),
    [
        (repdistiller.VIDLoss(2, 2, 2), "log_scale"),
        (zoo.VID(2, 2, 2, 5), "alpha"),
        (kdkernels.VIDLoss(2, 2), "raw_var"),
    ],
)
def test_the_variance_is_a_parameter_that_starts_at_5(module, key):
    assert key in module.state_dict()
    floor = getattr(module, "eps", None) or module.floor
    assert_near(F.softplus(dict(module.named_parameters())[key]) + floor, torch.full((2,), 5.0))


def test_l2_rows_and_t_squared(backend):
    student, teacher = features(4, 6), features(4, 6)
    assert_near(functional.similarity_loss(student, teacher), formulas.similarity(student, teacher))
    assert_near(
        functional.kd_loss(student, teacher), formulas.kd(student.double(), teacher.double())
    )


def test_nst_detaches_what_repdistiller_detaches(backend):
    pair = [learned(features(2, 3, 4, 4).double() + 0.1) for _ in range(2)]
    (got,) = repdistiller.NSTLoss()(pair[:1], pair[1:])
    assert_near(torch.autograd.grad(got, pair), torch.autograd.grad(formulas.nst(*pair), pair))
