"""The emulator against torch on plain kernels, and against faults planted in them."""

import re
from fractions import Fraction

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tools.emulator import Fault, Unsupported, emulate, numerics

pytestmark = pytest.mark.emulator
TARGETS = ["sm_80", "sm_90"]
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


@triton.jit
def _matmul(
    a,
    b,
    c,
    size,
    a_steps,
    b_steps,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
):
    rows = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    cols = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    sums = tl.zeros((M, N), c.dtype.element_ty)
    for start in range(0, size[2], K):
        k = start + tl.arange(0, K)
        inside = (rows < size[0]) & (k[None, :] < size[2])
        left = tl.load(a + rows * a_steps[0] + k[None, :] * a_steps[1], inside, 0.0)
        inside = (cols < size[1]) & (k[:, None] < size[2])
        right = tl.load(b + k[:, None] * b_steps[0] + cols * b_steps[1], inside, 0.0)
        sums = tl.dot(left, right, sums, input_precision=PRECISION, out_dtype=sums.dtype)
    tl.store(c + rows * size[1] + cols, sums, (rows < size[0]) & (cols < size[1]))


def matmul(
    dtype=F16, tile=(64, 64, 32), order="nn", precision="tf32", warps=4, size=(80, 144, 176)
):
    m, n, k = size
    a, b = torch.randn(m, k).to(dtype), torch.randn(k, n).to(dtype)
    a, b = (x.T.contiguous().T if o == "t" else x for x, o in zip((a, b), order, strict=True))
    c = torch.full((m, n), torch.nan, dtype=torch.promote_types(dtype, F32))
    grid = triton.cdiv(m, tile[0]), triton.cdiv(n, tile[1])
    _matmul[grid](a, b, c, size, a.stride(), b.stride(), *tile, precision, num_warps=warps)
    if dtype == F32 and precision == "tf32":
        a, b = ((x.view(torch.int32) & -8192).view(F32) for x in (a, b))
    return error(c, a.double() @ b.double())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "case",
    [
        *[(F16, (64, 64, 32), order) for order in ("nn", "nt", "tn", "tt")],
        (BF16, (128, 128, 64), "nt", "tf32", 8),
        (BF16, (128, 128, 64), "tn", "tf32", 8),
        (BF16, (64, 16, 16), "tn"),
        (BF16, (64, 32, 16), "nt"),
        (F16, (16, 32, 16), "nn", "tf32", 2),
        (F16, (64, 64, 32), "nn", "tf32", 4, (67, 45, 99)),
        (F32, (64, 64, 32), "nt"),
        (F32, (64, 32, 16), "tn"),
        (F32, (64, 64, 32), "nn", "tf32x3"),
        (F32, (32, 32, 16), "nn", "ieee"),
        (F64, (32, 32, 16), "nt", "ieee"),
    ],
    ids=str,
)
def test_matmul(target, case):
    rows, cols, _ = case[1]  # a 2 by 2 grid, whose last tiles have 16 rows and 16 columns
    size = {} if len(case) == 6 else {"size": (rows + 16, cols + 16, 176)}
    with emulate(target):
        assert matmul(*case, **size) < (1e-15 if case[0] == F64 else 1.5e-6)


@triton.jit
def _rows(x, softmax, largest, running, width, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    place = tl.program_id(0) * width + cols
    row = tl.load(x + place, cols < width, -float("inf")).to(running.dtype.element_ty)
    powers = tl.exp(row - tl.max(row))
    tl.store(softmax + place, powers / tl.sum(powers), cols < width)
    tl.store(running + place, tl.cumsum(powers), cols < width)
    tl.store(largest + tl.program_id(0), tl.argmax(row, 0))


def rows(dtype=F32, width=1000):
    x = torch.randn(3, width).to(dtype)
    softmax, largest = torch.empty_like(x), torch.empty(3, dtype=torch.int64)
    running = torch.empty_like(x, dtype=torch.promote_types(dtype, F32))
    _rows[(3,)](x, softmax, largest, running, width, triton.next_power_of_2(width))
    x = x.double()
    assert torch.equal(largest, x.argmax(1))
    assert error(softmax, x.softmax(1)) < 3 * torch.finfo(dtype).eps
    assert (
        error(running, (x - x.amax(1, True)).exp().cumsum(1)) < 5 * torch.finfo(running.dtype).eps
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", [(F32, 1000), (BF16, 2048), (F16, 77), (F64, 300)], ids=str)
def test_softmax_argmax_and_scan(target, case):
    with emulate(target):
        rows(*case)


@triton.jit
def _apply(a, b, out, FUNCTION: tl.constexpr):
    index = tl.arange(0, 512)
    results = FUNCTION(tl.load(a + index), tl.load(b + index))
    for k in tl.static_range(len(results)):
        tl.store(out + 512 * k + index, results[k])


def apply(function, a, b, count, dtype=None):
    out = torch.empty(count, 512, dtype=dtype or a.dtype)
    with emulate():
        _apply[(1,)](a, b, out, function, enable_fp_fusion=False)
    return out


@triton.jit
def _integers(a, b):
    return a // b, a % b, a // 7, a >> (b & 15), a << (b & 15), a * b, (a >> 3) & 31, tl.abs(a) ^ b


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
def test_integers(dtype):
    """64-bit division branches on its operands, so this also makes threads diverge."""
    bits = torch.iinfo(dtype).bits
    a, b = torch.randint(-(2**62), 2**62, (2, 512)).to(dtype) >> torch.randint(bits, (2, 512)).to(
        dtype
    )
    b = b | 1
    quotients = [a.div(b, rounding_mode="trunc"), a.fmod(b), a.div(7, rounding_mode="trunc")]
    want = [*quotients, a >> (b & 15), a << (b & 15), a * b, (a >> 3) & 31, a.abs() ^ b]
    assert torch.equal(apply(_integers, a, b, 8), torch.stack(want))


@triton.jit
def _basic(a, b):
    halves = a.to(tl.float16).to(a.dtype), a.to(tl.bfloat16).to(a.dtype)
    return a + b, a - b, a * b, tl.maximum(a, b), tl.where(a < b, -a, b), halves[0], halves[1]


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_rounding_is_exact(dtype):
    a, b = (torch.randn(2, 512) * 2.0 ** torch.randint(-20, 18, (2, 512))).to(dtype)
    a[:4] = torch.tensor([torch.nan, torch.inf, -0.0, 1e-40])
    want = [a + b, a - b, a * b, a.fmax(b), torch.where(a < b, -a, b), a.half(), a.bfloat16()]
    want = torch.stack([each.to(dtype) for each in want])
    torch.testing.assert_close(apply(_basic, a, b, 7), want, rtol=0, atol=0, equal_nan=True)


@triton.jit
def _library(a, b):
    return libdevice.exp(a), tl.log(b), libdevice.log1p(b), libdevice.tanh(a), tl.sqrt(b), a / b


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_libdevice_keeps_its_accuracy(dtype):
    """NVIDIA's routines lean on exact fma, directed rounding and the approximate instructions."""
    a, b = 5 * torch.randn(512, dtype=dtype), torch.randn(512, dtype=dtype).mul(9).exp()
    got, a, b = apply(_library, a, b, 6).double(), a.double(), b.double()
    want = torch.stack([a.exp(), b.log(), b.log1p(), a.tanh(), b.sqrt(), a / b])
    torch.testing.assert_close(got, want, rtol=3 * torch.finfo(dtype).eps, atol=0)


def test_fma_rounds_once():
    a, b, c = np.random.default_rng(0).normal(size=(3, 2000))
    c[::2] = -(a * b)[::2]
    exact = [
        float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a, b, c, strict=True)
    ]
    assert numerics.fma64(a, b, c).tolist() == exact
    tie = numerics.sticky_sum(np.array([1 + 2.0**-24]), np.array([2.0**-80]))
    assert numerics.encode(tie, "f32") == np.float32(1 + 2.0**-23)


@pytest.mark.parametrize(("arch", "want"), [(80, 1), (90, 1 + 2.0**-22)])
def test_tensor_cores_cut_off_small_products(arch, want):
    a, b = np.full((1, 1, 8), 2.0**-12), np.full((1, 8, 1), 2.0**-13)
    assert numerics.multiply_add(a, b, np.ones((1, 1, 1)), "f16", arch) == want


@triton.jit
def _copy(x, y, start, step, length, HINT: tl.constexpr = 1):
    index = tl.arange(0, 1024)
    values = tl.load(x + tl.multiple_of(start + tl.program_id(0), HINT) + index * step)
    tl.store(y + index, values, index < length)


def test_counters():
    x, y = torch.randn(8192), torch.empty(1024)
    with emulate() as launches:
        _copy[(1,)](x, y, 0, 1, 1024, 4)
        _copy[(1,)](x, y, 0, 8, 1024)
        matmul(size=(64, 64, 64))
    dense, strided, product = (each.counts for each in launches)
    assert (dense["requests read"], dense["sectors read"], dense["sectors written"]) == (
        8,
        128,
        128,
    )
    assert (strided["sectors read"], strided["distinct bytes read"]) == (1024, 4096)
    assert product["tensor flops"] == 2 * 64**3


@pytest.mark.parametrize(
    ("blocks", "arguments", "message"),
    [
        (1, (3, 1, 1000, 4), "misaligned access of 16 bytes to x"),
        (1, (0, 1, 1001), "out of bounds: bytes .* to 4004 of y"),
        (1, (-1, 1, 1000), "out of bounds: bytes -4 "),
        (2, (0, 1, 1000), "race between blocks: write after write"),
    ],
)
def test_bad_accesses(blocks, arguments, message):
    with emulate(), pytest.raises(Fault, match=message):
        _copy[(blocks,)](torch.randn(2048), torch.empty(1000), *arguments)


@triton.jit
def _handshake(cell, out, BARRIER: tl.constexpr):
    tl.store(cell, 7.0)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + tl.arange(0, 128), tl.load(cell, volatile=True))


def test_global_memory_needs_a_barrier_between_warps():
    with emulate():
        _handshake[(1,)](torch.zeros(1), torch.zeros(128), True)
        with pytest.raises(Fault, match="between warps: read after write, in cell"):
            _handshake[(1,)](torch.zeros(1), torch.zeros(128), False)
    with emulate(allow=["read after write.*volatile=True"]) as launches:
        _handshake[(1,)](torch.zeros(1), torch.zeros(128), False)
    assert launches[0].races


@pytest.mark.parametrize(
    ("target", "run", "pattern", "replacement", "message"),
    [
        ("sm_90", rows, r"bar\.sync\s+0;", "", "race between warps"),
        ("sm_80", matmul, r"bar\.sync\s+0;", "", "race between warps"),
        ("sm_90", matmul, r"bar\.sync\s+0;", "", "race between warps"),
        ("sm_80", matmul, r"cp\.async\.wait_group\s+\d", "cp.async.wait_group 9", "wait for cp"),
        ("sm_90", matmul, r"(wgmma\.wait_group\S+) 0", r"\1 1", "accumulator is used before"),
        ("sm_90", matmul, r"(wgmma\.wait_group\S+) 1", r"\1 3", "write before the wait for wgmma"),
        ("sm_90", lambda: matmul(size=(67, 45, 99)), r"fence\.proxy\S+;", "", "no fence.proxy"),
        ("sm_90", rows, r"(@%p\d+ )?st\.shared[^;]+;", "", "shared memory that nothing wrote"),
        ("sm_90", rows, r"global_smem;", "1000000;", "out of bounds: .* shared memory"),
    ],
)
def test_faults_planted_in_the_ptx(target, run, pattern, replacement, message):
    def edit(text):
        return re.sub(pattern, replacement, text)

    with emulate(target, edit=edit), pytest.raises(Fault, match=message):
        run()


def test_arithmetic_makes_one_nan():
    x = torch.randint(0x7FC00000, 0x7FFFFFFF, (512,), dtype=torch.int32).view(F32)
    assert (apply(_basic, x, x.flip(0), 7)[0].view(torch.int32) == 0x7FFFFFFF).all()


def test_an_unwritten_register_is_nan():
    x, y = torch.randn(1024), torch.zeros(1024)
    with emulate(edit=lambda text: re.sub(r"mov\.u32 %r\d+, 0x0;|ld\.global[^;]+;", "", text)):
        _copy[(1,)](x, y, 0, 1, 1024, 4)
    assert y.isnan().all()


def test_too_much_shared_memory():
    with emulate("sm_89"), pytest.raises(triton.OutOfResources):
        matmul(F16, (64, 64, 256))


def test_an_unknown_modifier_is_refused():
    with (
        emulate(edit=lambda text: text.replace("add.s32", "add.sat.s32")),
        pytest.raises(Unsupported, match=r"unknown instruction: add\.sat"),
    ):
        rows()
