"""The paths that only compiled code has: wide accesses, pipelines and tensor cores."""

import gc
import re
import time
from collections import Counter
from unittest import mock

import pytest
import torch

from kdkernels import functional
from kdkernels.cli import accuracy
from tests import support
from tests.support import DEVICE, DTYPES, ROOT, features, signed
from tools.compile_only import variants

pytestmark = [pytest.mark.compiled, pytest.mark.usefixtures("kernels")]
F32, BF16, F16 = DTYPES


def _shifted(x):
    """Dense, one element past a 16-byte boundary, and flush with the end of its storage."""
    return torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)


_last = support.LAYOUTS["channels_last"]
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": _last,
    "shifted": _shifted,
    "tokens": lambda x: _last(torch.cat([x.flatten(2)[..., :1], x.flatten(2)], 2))[..., 1:],
    "cropped": lambda x: torch.cat([x, x[..., :1]], -1)[..., :-1],
}


def call(loss, shape, dtype, layout="contiguous", gap=None):
    """A function's name and arguments. With a `gap`, the student is that near its teacher."""
    arrange, teacher = LAYOUTS[layout], features(*shape, dtype=dtype)
    student = features(*shape, dtype=dtype) if gap is None else teacher * (1 + gap * signed(*shape))
    student, noise = student.to(dtype), signed(*shape, dtype=dtype)
    if loss == "vid-packed":
        student = torch.cat([student, noise], 1)
    student, teacher = arrange(student).requires_grad_(), arrange(teacher)
    if loss == "vid":
        return "vid_loss", student, arrange(noise).requires_grad_(), teacher
    if loss == "vid-channel":
        per_channel = signed(shape[1], *(1,) * (student.ndim - 2)).requires_grad_()
        return "vid_loss", student, per_channel, teacher
    if loss == "fsp":
        wider = [
            arrange(torch.cat([x.detach(), x.detach()[:, :8]], 1).flip(1))
            for x in (student, teacher)
        ]
        return "fsp_loss", [student, wider[0].requires_grad_()], [teacher, wider[1]]
    if loss == "nll":
        return "gaussian_nll_loss", student, teacher, arrange(noise.abs() + 0.5).requires_grad_()
    name = {"vid-packed": "packed_vid", "attention": "attention_transfer"}.get(loss, loss)
    return f"{name.replace('-', '_')}_loss", student, teacher


def check(name, *arguments, dtype, slack=1, **options):
    options |= {"dim": 1} if name == "kd_loss" else {}
    errors = accuracy.errors(name, *arguments, **options)
    bounds = accuracy.Errors(*(slack * each for each in accuracy.BOUNDS[dtype]))
    assert errors.within(bounds), errors


# Sizes that are multiples of 8 but not of 16 get wide accesses from the alignment hints alone.
SHAPES = {
    "vid": (3, 24, 5, 8),
    "vid-channel": (35, 24, 5, 8),
    "vid-packed": (3, 24, 7, 7),
    "nll": (3, 24, 6, 6),
    "kd": (3, 24, 5, 8),
    "attention": (3, 72, 5, 8),
    "similarity": (9, 24, 5, 8),
    "gram": (2, 72, 15, 8),
    "gram thin": (2, 264, 3, 8),
    "gram-attention": (1, 264, 9, 8),
    "gram-attention thin": (2, 264, 3, 8),
    "gram-attention thin run": (2, 520, 3, 5),
    "nst": (2, 24, 5, 8),
    "nst thin": (2, 24, 15, 8),
    "patch-gram": (2, 24, 5, 8),
    "fsp": (2, 64, 5, 8),
}


@pytest.mark.parametrize("loss", SHAPES)
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        *[(BF16, layout) for layout in LAYOUTS],
        (F16, "contiguous"),
        (F16, "tokens"),
        (F32, "contiguous"),
        (F32, "channels_last"),
        (F32, "shifted"),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_layouts(loss, dtype, layout):
    check(*call(loss.split()[0], SHAPES[loss], dtype, layout), dtype=dtype)


@pytest.mark.parametrize("loss", SHAPES)
@pytest.mark.sweep
def test_odd_shapes(loss):
    shape = (2, 259, 3, 5) if "thin" in loss else (3, 67, 7, 11)
    check(*call(loss.split()[0], shape, F16), dtype=F16)


@pytest.mark.parametrize("loss", ["vid", "vid-channel", "gram", "gram-attention", "attention"])
@pytest.mark.sweep
def test_layers_of_different_forms_share_launches(loss):
    layers = [
        call(loss, (2, 16, 12, 12), BF16),
        call(loss, (2, 40, 7, 7), F32, "channels_last"),
        call(loss, (2, 264, 4, 4), BF16, "shifted"),
    ]
    names, *arguments = map(list, zip(*layers, strict=True))
    check(names[0], *arguments, dtype=BF16, per_layer=True)


@pytest.mark.parametrize(
    ("loss", "shape", "dtype", "layout"),
    [
        ("vid", (1, 256, 56, 56), BF16, "contiguous"),
        ("vid", (2, 2048, 7, 7), F16, "channels_last"),
        ("vid-channel", (1, 256, 56, 56), BF16, "channels_last"),
        ("vid-channel", (4, 2048, 7, 7), BF16, "contiguous"),
        ("vid-channel", (4, 1024, 14, 14), F32, "contiguous"),
        ("attention", (1, 256, 56, 56), BF16, "contiguous"),
        ("attention", (2, 2048, 7, 7), BF16, "contiguous"),
        ("gram", (1, 256, 56, 56), BF16, "contiguous"),
        ("gram", (1, 256, 56, 56), F32, "contiguous"),
        ("gram", (1, 1024, 14, 14), BF16, "contiguous"),
        ("gram", (2, 2048, 7, 7), BF16, "contiguous"),
        ("gram", (1, 2048, 7, 7), F16, "channels_last"),
        ("gram", (32, 264, 4, 4), BF16, "contiguous"),  # too many samples to keep the rounding
        ("gram", (1, 2048, 7, 7), F32, "channels_last"),
        ("gram-attention", (1, 256, 56, 56), F16, "channels_last"),
        ("gram-attention", (1, 1024, 14, 14), BF16, "channels_last"),
        ("gram-attention", (1, 2048, 7, 7), F16, "contiguous"),
        ("gram", (1, 1024, 14, 14), F16, "contiguous"),
        ("nst", (1, 64, 56, 56), F16, "channels_last"),
        ("nst", (1, 1024, 14, 14), BF16, "contiguous"),
        ("patch-gram", (1, 1024, 14, 14), BF16, "contiguous"),
        ("fsp", (1, 256, 56, 56), BF16, "channels_last"),
        ("similarity", (8, 1024, 14, 14), BF16, "contiguous"),
        ("kd", (8, 30522), BF16, "contiguous"),
        ("kd", (8, 30522), F32, "contiguous"),
        ("kd", (8, 32000), F16, "contiguous"),
        ("kd", (64, 1000), BF16, "contiguous"),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_real_shapes(loss, shape, dtype, layout):
    check(*call(loss, shape, dtype, layout), dtype=dtype)


@pytest.mark.parametrize("loss", ["kd", "attention", *list(SHAPES)[6:]])
@pytest.mark.parametrize(("dtype", "gap"), [(BF16, 1e-2), (F16, 1e-2), (F32, 1e-3)], ids=str)
@pytest.mark.sweep
def test_near_the_teacher(loss, dtype, gap):
    """In float32, the bound for Grams is 2e-6 over their distance, which is below `gap`."""
    slack = 2e-6 / (0.1 * gap) / 1e-5 if dtype == F32 and loss not in ("kd", "attention") else 1
    check(*call(loss.split()[0], SHAPES[loss], dtype, gap=gap), dtype=dtype, slack=slack)


@pytest.mark.parametrize("loss", ["kd", "attention", *list(SHAPES)[6:]])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.sweep
def test_zero_at_the_teacher(loss, dtype):
    name, student, teacher = call(loss.split()[0], SHAPES[loss], dtype, gap=0)
    value = getattr(functional, name)(student, teacher, **{"dim": 1} if loss == "kd" else {})
    value.backward()
    grad = (student[0] if loss == "fsp" else student).grad
    assert (value.item(), grad.abs().max().item()) == (0, 0)


@pytest.mark.parametrize("loss", ["gram", "gram-attention"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.emulator
@pytest.mark.sweep
def test_exact_form(loss, dtype, launches):
    name, _, teacher = call(loss, SHAPES["gram thin"], dtype)
    student = (teacher.flip(2, 3) * (1 + 0.1 * signed(264, 1, 1))).to(dtype).requires_grad_()
    check(name, student, teacher, dtype=dtype, slack=2 if dtype == F32 else 1)  # 2e-6 / 0.1
    assert launches[-1].counts["tensor flops"] > 2 * 2 * 3 * 264 * 264 * 24


@pytest.mark.parametrize(
    ("loss", "shape", "dtype"),
    [
        ("attention", (2, 2048, 7, 7), BF16),
        ("gram", (1, 2048, 7, 7), BF16),
        ("gram", (1, 1024, 14, 14), BF16),
        ("gram", (1, 128, 16, 16), F32),
        ("nst", (1, 64, 16, 16), F32),
    ],
    ids=str,
)
@pytest.mark.emulator
@pytest.mark.sweep
def test_sectors_are_used_and_banks_seldom_conflict(loss, shape, dtype, launches):
    check(*call(loss, shape, dtype), dtype=dtype)
    counts = sum((each.counts for each in launches), Counter())
    for verb in ("read", "written"):
        assert counts[f"bytes {verb}"] >= 0.8 * 32 * counts[f"sectors {verb}"]
    # The sums of Triton 3.6's own standard.py conflict in any kernel.
    lines = [x for each in launches for line, x in each.by_line.items() if "standard" not in line]
    assert sum(x["shared bank conflicts"] for x in lines) <= 0.2 * counts["shared passes"]


@pytest.mark.parametrize("loss", ["vid", "vid-channel", "kd"])
@pytest.mark.emulator
@pytest.mark.sweep
def test_a_hit_and_a_miss_of_the_guess_agree(loss, launches):
    name, *arguments = call(loss, SHAPES[loss], BF16)
    inputs = [x for x in arguments if x.requires_grad]
    grads, read = [], []
    for _ in range(3):  # a wrong guess, no guess, the right guess
        value = getattr(functional, name)(*arguments, **{"dim": 1} if loss == "kd" else {})
        grads.append(torch.autograd.grad(value * 2.5, inputs))
        read.append(launches[-1].counts["distinct bytes read"] > inputs[0].nbytes)
    assert read == [True, True, False]
    assert all(torch.equal(a, b) for each in grads for a, b in zip(each, grads[0], strict=True))


@pytest.mark.parametrize("classes", [1000, 4104, 5001])
@pytest.mark.parametrize(("beta", "dtype"), [(0, BF16), (0.3, BF16), (0.7, F32), (1, F16)], ids=str)
@pytest.mark.sweep
def test_kd_with_every_option(classes, beta, dtype):
    name, student, teacher = call("kd", (6, classes), dtype)
    labels = torch.tensor([3, -100, 0, 999, 5, 6], device=DEVICE)
    options = {"labels": labels, "weight": labels != 5, "beta": beta}
    temperature = torch.tensor(2.0, device=DEVICE, requires_grad=True)
    check(name, student, teacher.requires_grad_(), temperature, dtype=dtype, **options)


# The loss, a small shape, and a sample of ResNet-50's, a wide ResNet's or BERT's that it is like.
LIKE_REAL = [
    ("vid", (1, 256, 16, 16), (256, 56, 56), BF16, "contiguous"),
    ("vid-channel", (2, 64, 7, 7), (2048, 7, 7), BF16, "contiguous"),
    ("kd", (1, 8202), (30522,), BF16, "contiguous"),
    ("attention", (1, 256, 14, 14), (1024, 14, 14), BF16, "contiguous"),
    ("gram-attention", (1, 128, 1088), (256, 3136), BF16, "contiguous"),
    ("gram", (1, 2048, 7, 7), (2048, 7, 7), F16, "channels_last"),
    ("gram", (1, 272, 2, 34), (1024, 14, 14), BF16, "contiguous"),
    ("nst", (1, 16, 136), (64, 256), BF16, "contiguous"),
    ("patch-gram", (1, 16, 40), (64, 256), BF16, "contiguous"),
    ("fsp", (1, 16, 72), (64, 256), BF16, "contiguous"),
    ("similarity", (8, 8, 16), (32, 1024), BF16, "contiguous"),
]


@pytest.mark.emulator
def test_every_body_in_a_form_that_real_shapes_choose(launches):
    """Each small case compiles no kernel that its real shapes, at some batch, do not."""
    for loss, small, real, dtype, layout in LIKE_REAL:
        with variants() as compiled:
            for shape in [*((batch, *real) for batch in (1, 64, 256)), small]:
                compiled.clear()
                with torch.device("meta"), mock.patch.object(support, "DEVICE", "meta"):
                    name, *arguments = call(loss, shape, dtype, layout)
                getattr(functional, name)(*arguments).backward()
        assert compiled == [], loss
        check(*call(loss, small, dtype, layout), dtype=dtype)
    name, student, _ = call("gram", (1, 272, 2, 34), BF16)
    check(name, student, 1.1 * student.detach().flip(3), dtype=BF16)  # takes the exact form
    assert launches[-1].counts["tensor flops"] > 0
    assert {each.name for each in launches} == set(bodies())


def bodies():
    """The name of every kernel whose first parameters are a program and a plan."""
    for file in ROOT.glob("kernels/*/*.py"):
        for name in re.findall(r"def ([a-z]\w+)\(\s*program: tl.tensor,\s+plan", file.read_text()):
            yield f"kdkernels_{file.parent.name}_{file.stem}_{name}"


def test_16_bit_kd_is_zero_at_the_teacher():
    _, student, teacher = call("kd", (64, 1000), BF16, gap=0)
    assert functional.kd_loss(student, teacher).item() == 0


def test_layers_of_one_form_and_of_different_sizes_share_a_launch():
    layers = [call("vid-channel", (2, c, side, side), BF16) for c, side in [(32, 9), (64, 7)]]
    names, *arguments = map(list, zip(*layers, strict=True))
    check(names[0], *arguments, dtype=BF16, per_layer=True)


@pytest.mark.emulator
def test_compiling_side_by_side_survives_finalizers(launches, monkeypatch, tmp_path):
    """A collection that runs Python code lets another thread into `ast.parse`."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    thresholds = gc.get_threshold()
    gc.set_threshold(700)  # Python 3.11's own, which conftest.py raises
    gc.callbacks.append(lambda *_: time.sleep(1e-3))
    try:
        check(*call("attention", (2, 3, 5), torch.float64), dtype=torch.float64, p=5)
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)
    assert gc.isenabled()
