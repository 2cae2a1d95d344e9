"""KD's other divergences, and its lazy and top-k sides."""

import math

import pytest
import torch
import torch.nn.functional as F

from kdkernels import KDLoss, LazyLogits, TopK, reference
from kdkernels.cli import accuracy
from kdkernels.functional import kd_loss
from kdkernels.kernels.runtime import tuning
from kdkernels.losses.kd import lazy
from tests.losses.test_kd import SHORT_TILES
from tests.support import DEVICE, HALVES, assert_accurate, assert_near, learned, meta, signed
from tools.traffic import count_traffic, without_launches

BETAS = [0.1, 0.5, 0.9, 1]


def by_hand(r, q, beta):
    def kl(p, m):
        return (p * (p / m).log()).sum(-1)

    m = beta * q + (1 - beta) * r
    return (
        kl(q, r)
        if beta == 0
        else kl(r, q)
        if beta == 1
        else beta * kl(q, m) + (1 - beta) * kl(r, m)
    )


@pytest.mark.parametrize("beta", [0, 0.25, 1])
def test_each_divergence_is_its_definition(beta, backend):
    student, teacher = signed(3, 7), signed(3, 7)
    want = 4 * by_hand((student.double() / 2).softmax(1), (teacher.double() / 2).softmax(1), beta)
    assert_near(
        [kd_loss(student, teacher, 2, beta=beta), KDLoss(2, beta=beta)(student, teacher)],
        [want.mean()] * 2,
    )


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize(
    ("dtype", "noise", "temperature"),
    [
        (torch.float32, 3, 1),
        (torch.float32, 0.3, 0.1),
        (torch.float32, 1e-2, 1),
        (torch.float32, 1e-4, 4),
        (torch.bfloat16, 0.1, 1),
    ],
    ids=str,
)
def test_far_from_the_teacher_and_near(beta, dtype, noise, temperature, backend):
    teacher = signed(3, 70) * 4
    student, teacher = (learned(x.to(dtype)) for x in (teacher + noise * signed(3, 70), teacher))
    with tuning.force(SHORT_TILES):
        assert_accurate("kd_loss", student, teacher, temperature, beta=beta)
        assert kd_loss(teacher, teacher, beta=beta) == 0


@pytest.mark.parametrize("beta", BETAS)
def test_minus_infinity(beta, backend):
    student, teacher = signed(3, 9), signed(3, 9)
    student[0, 2:] = student[1] = teacher[1] = student[2, :4] = teacher[2, :4] = -torch.inf
    if beta < 1:
        teacher[0, 0] = -torch.inf
    labels = torch.tensor([1, -100, 5], device=DEVICE)
    assert_accurate("kd_loss", learned(student), learned(teacher), beta=beta, labels=labels)
    assert kd_loss(teacher, student, beta=beta).isinf() == (beta == 1)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize("noise", [3, 1e-3])
def test_a_learned_temperature_gets_its_gradient_in_the_kernel(beta, noise, kernels):
    teacher, temperature = signed(3, 70) * 4, torch.tensor(2.0, device=DEVICE, requires_grad=True)
    teacher[0, 3] = -torch.inf
    with tuning.force(SHORT_TILES):
        assert_accurate(
            "kd_loss", learned(teacher + noise * signed(3, 70)), teacher, temperature, beta=beta
        )
    large, temperature = meta(64, 50257, grad=True), meta(dtype=torch.float32, grad=True)
    with count_traffic() as traffic, without_launches(traffic):
        kd_loss(large, large.detach(), temperature, beta=beta).backward()
    assert traffic.peak_bytes < 1.01 * large.nbytes


@pytest.fixture
def few_rows(monkeypatch, small_slices):
    monkeypatch.setattr(lazy, "LEAST_ROWS", {"cpu": 4, "other": 4})
    monkeypatch.setattr(lazy, "_CACHED", 30)


def head(width, dtype=torch.float32, bias=True, **options):
    tensors = [
        learned(signed(*shape, dtype=dtype)) for shape in ((2, 5, width), (11, width), (11,))
    ]
    return LazyLogits(*tensors[: 2 + bias], **options)


def formed(side):
    if not isinstance(side, LazyLogits):
        return side.double()
    bias = 0 if side.bias is None else side.bias.double()
    logits = side.scale * (side.hidden.double() @ side.weight.double().T + bias)
    return side.softcap * (logits / side.softcap).tanh() if side.softcap else logits


def leaves(*sides):
    found = [
        x
        for side in sides
        for x in (vars(side).values() if isinstance(side, LazyLogits) else [side])
    ]
    return [x for x in found if torch.is_tensor(x) and x.requires_grad]


def with_gradients(loss, inputs):
    upstream = torch.linspace(0.5, 2, loss.numel()).view(loss.shape).to(loss)
    return [loss, *torch.autograd.grad(loss, inputs, upstream)]


def options_for(reduction="mean"):
    labels = torch.randint(11, (2, 5), device=DEVICE).masked_fill(signed(2, 5) > 0.5, -100)
    numbers = {"kd_weight": 0.7, "ce_weight": 0.2, "dim": -1, "reduction": reduction}
    return {"labels": labels, "weight": signed(2, 5).relu(), **numbers}


SIDES = {
    "lazy, lazy": lambda: (head(3, softcap=2, scale=0.5), head(4, bias=False, scale=2)),
    "lazy, dense": lambda: (head(3, bias=False), learned(signed(2, 5, 11))),
    "dense, lazy": lambda: (learned(signed(2, 5, 11)), head(4, softcap=3)),
}


@pytest.mark.parametrize("sides", SIDES.values(), ids=SIDES)
@pytest.mark.parametrize(("reduction", "beta"), [("mean", 0), ("sum", 0.5), ("none", 1)])
def test_lazy_logits_are_their_formula(sides, reduction, beta, few_rows, backend):
    sides, temperature = sides(), torch.tensor(2.0, device=DEVICE, requires_grad=True)
    options, inputs = options_for(reduction) | {"beta": beta}, [*leaves(*sides), temperature]
    want = with_gradients(reference.kd_loss(*map(formed, sides), temperature, **options), inputs)
    assert_near(with_gradients(kd_loss(*sides, temperature, **options), inputs), want)
    assert_near(reference.kd_loss(*sides, temperature, **options), want[0])


def test_tied_and_frozen_heads_and_a_teacher_of_another_dtype(few_rows):
    weight, ids = learned(signed(11, 3)), torch.randint(11, (2, 5), device=DEVICE)
    teacher = LazyLogits(signed(2, 5, 4).bfloat16().cpu(), signed(11, 4).bfloat16().cpu())
    for last in (weight, weight.detach()):
        got = kd_loss(LazyLogits(F.embedding(ids, weight), last), teacher)
        want = reference.kd_loss(
            F.embedding(ids, weight) @ last.T, teacher.dense().to(DEVICE), dim=-1
        )
        assert_near(with_gradients(got, weight), with_gradients(want, weight))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_as_near_as_whole_logits(dtype, autocast, few_rows, backend):
    sides = [head(width, torch.float32 if autocast else dtype) for width in (3, 4)]
    inputs = leaves(sides[0])
    with torch.autocast(DEVICE, dtype, enabled=autocast):
        got, whole = kd_loss(*sides), kd_loss(*(x.dense() for x in sides), dim=-1)
    true = reference.kd_loss(*map(formed, sides), dim=-1)
    for one, other, want in zip(
        *(with_gradients(x, inputs) for x in (got, whole, true)), strict=True
    ):
        assert_near(
            one,
            want,
            accuracy.relative_error(other, want.double()) + accuracy.BOUNDS[dtype].gradient,
        )


@pytest.mark.parametrize("kept", [0, 3, 10])
def test_rows_of_weight_0_are_not_projected_and_may_hold_nan(kept, few_rows, monkeypatch):
    student, teacher, mask = head(3), head(4), torch.arange(10, device=DEVICE).view(2, 5) < kept
    want = with_gradients(reference.kd_loss(student, teacher, weight=mask), leaves(student))
    student.hidden.data[~mask], rows, linear = torch.nan, [], torch.addmm
    monkeypatch.setattr(torch, "addmm", lambda *a, **k: rows.append(len(a[1])) or linear(*a, **k))
    torch.testing.assert_close(
        with_gradients(kd_loss(student, teacher, weight=mask), leaves(student)), want
    )
    assert sum(rows) == 2 * kept


def top_of(logits, k, temperature=2):
    log_probs, indices = (logits / temperature).log_softmax(-1).topk(k)
    return TopK(indices.int(), log_probs)


@pytest.mark.parametrize("student", [lambda: head(3), lambda: learned(signed(2, 5, 11))])
@pytest.mark.parametrize(("k", "beta"), [(1, 0), (4, 0.5), (4, 1), (11, 1)])
def test_top_k_has_one_more_outcome_for_the_rest(student, k, beta, few_rows, backend):
    student, teacher, options = student(), signed(2, 5, 11), options_for()
    top, logits, weight = top_of(teacher, k), formed(student), options["weight"]

    def outcomes(logits):
        p = (logits / 2).softmax(-1).gather(-1, top.indices.long())
        return torch.cat([p, 1 - p.sum(-1, keepdim=True)], -1)[..., :11]

    rows = by_hand(outcomes(logits), outcomes(teacher.double()), beta)
    want = 0.7 * 4 * (rows * weight).sum() / weight.sum()
    want = want + reference.kd_loss(logits, logits, **options | {"kd_weight": 0})
    got = kd_loss(student, top, 2, beta=beta, **options)
    assert_near(with_gradients(got, leaves(student)), with_gradients(want, leaves(student)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_teacher_whose_top_k_holds_everything_is_finite_in_reverse(dtype):
    student, top = learned(signed(4, 11)), top_of(signed(4, 11) * 200, 3)
    loss = kd_loss(student, TopK(top.indices, top.log_probs.to(dtype)), 2, beta=1)
    assert all(x.isfinite().all() for x in with_gradients(loss, student))


FAULTS = {
    "no class": ([0, 11], [-1, -2]),
    "is no class": ([-1, 2], [-1, -2]),
    "repeated": ([3, 3], [-1, -2]),
    "more than 1": ([0, 1], [math.log(0.6)] * 2),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("readable", [True, False])
def test_a_wrong_top_k_is_never_accepted(fault, readable, request):
    if not readable:
        request.getfixturevalue("unreadable")
    (indices, log_probs), student = FAULTS[fault], signed(2, 11).cpu()
    top = TopK(torch.tensor([[5, 6], indices]), torch.tensor([[-1.0, -2], log_probs]))
    assert kd_loss(student, top, weight=torch.tensor([1, 0])).isfinite()
    if readable:
        with pytest.raises(ValueError, match=fault):
            kd_loss(student, top)
    else:
        assert kd_loss(student, top).isnan()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kd_loss(head(3), signed(2, 5, 12)), r"weight\[:V\]"),
        (lambda: kd_loss(LazyLogits(signed(2, 3), signed(3, 11)), signed(2, 11)), "nn.Linear"),
        (lambda: kd_loss(head(3), head(3), dim=1), "classes last"),
        (lambda: kd_loss(head(3, softcap=0), head(3)), "above 0"),
        (lambda: kd_loss(head(3), top_of(signed(2, 4, 11), 3)), r"\(2, 5\) and then k"),
        (lambda: kd_loss(signed(2, 3), signed(2, 3), beta=2), "from 0"),
    ],
)
def test_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_memory_does_not_grow_with_the_tokens():
    def beyond_the_gradients(tokens, frozen=False):
        student = LazyLogits(meta(tokens, 896, grad=True), meta(151936, 896, grad=not frozen))
        teacher = LazyLogits(meta(tokens, 1536), meta(151936, 1536))
        with count_traffic() as traffic, without_launches(traffic):
            kd_loss(student, teacher, labels=meta(tokens, dtype=torch.long)).backward()
        return (traffic.peak_bytes - sum(x.nbytes for x in leaves(student))) / 2**30

    assert beyond_the_gradients(32768) < 1.05 * beyond_the_gradients(8192) < 1.05
    assert beyond_the_gradients(8192, frozen=True) < 0.7
