"""What the compiler makes of the kernels, for cards that need not be there."""

import itertools
import re

import pytest
import torch

import kdkernels
from benchmarks import machine_code
from benchmarks.cases import Case
from kdkernels import functional
from kdkernels.kernels.runtime import tuning
from tests.support import meta
from tools.cards import CARDS
from tools.compile_only import compile_only
from tools.disassembly import describe

pytestmark = pytest.mark.compiled
sweep = pytest.mark.sweep
_ON_PAIRS = ["gram", "gram_attention", "nst", "attention_transfer"]
BF16, F16, F32, F64 = DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64


def pair(*shape, dtype=torch.bfloat16, teacher_learns=False):
    return meta(*shape, dtype=dtype, grad=True), meta(*shape, dtype=dtype, grad=teacher_learns)


def _tokens(dtype):
    mean, target = (x.mT for x in pair(32, 128, 768, dtype=dtype))
    return functional.vid_loss(
        mean, meta(768, 1, grad=True), target, weight=meta(32, 1, 128, dtype=torch.bool)
    )


def _two_layouts(dtype):
    mean, target = pair(32, 256, 28, 28, dtype=dtype, teacher_learns=True)
    return functional.vid_loss(
        mean, meta(256, 1, 1, grad=True), target.contiguous(memory_format=torch.channels_last)
    )


def _chunks(dtype):
    both = meta(32, 4096, 7, 7, dtype=dtype, grad=True)
    return functional.vid_loss(*both.chunk(2, 1), meta(32, 2048, 7, 7, dtype=dtype))


def _kd_with_everything(dtype):
    options = {"labels": meta(512, dtype=torch.long), "weight": meta(512, dtype=torch.bool)}
    temperature = meta(dtype=torch.float32)
    return functional.kd_loss(
        *pair(512, 32000, dtype=dtype, teacher_learns=True), temperature, **options
    )


VARIANTS = {
    "vid tokens": _tokens,
    "vid two layouts": _two_layouts,
    "vid chunks": _chunks,
    "vid packed": lambda d: functional.packed_vid_loss(
        meta(32, 2048, 14, 14, dtype=d, grad=True), meta(32, 1024, 14, 14, dtype=d)
    ),
    "nll unreduced": lambda d: functional.gaussian_nll_loss(
        *pair(32, 64, 8, 8, dtype=d), meta(dtype=d, grad=True), reduction="none"
    ).sum(),
    "kd with everything": _kd_with_everything,
    "kd mixed": lambda d: functional.kd_loss(
        *pair(512, 50257, dtype=d),
        meta(dtype=torch.float32, grad=True),
        beta=0.5,
        labels=meta(512, dtype=torch.long),
    ),
    "kd reverse": lambda d: functional.kd_loss(*pair(512, 151936, dtype=d), beta=1),
    "fsp": lambda d: functional.fsp_loss(
        *zip(pair(8, 128, 56, 56, dtype=d), pair(8, 256, 56, 56, dtype=d), strict=True)
    ),
    "kd segmentation": lambda d: functional.kd_loss(*pair(8, 150, 64, 64, dtype=d), dim=1),
    "gram direct": lambda d: functional.gram_attention_loss(*pair(16, 256, 56, 56, dtype=d)),
    "gram thin": lambda d: functional.gram_attention_loss(*pair(16, 1024, 14, 14, dtype=d)),
    "gram thin split": lambda d: functional.gram_loss(*pair(16, 2048, 7, 7, dtype=d)),
    "attention zoo": lambda d: functional.attention_transfer_loss(
        *pair(7, 96, 13, 17, dtype=d), 2.5, variant="zoo"
    ),
    "nst": lambda d: functional.nst_loss(*pair(7, 96, 13, 17, dtype=d)),
    "patch gram": lambda d: functional.patch_gram_loss(
        *(x.mT for x in pair(32, 196, 768, dtype=d)), weight=meta(32, 196, dtype=torch.bool)
    ),
    "similarity": lambda d: functional.similarity_loss(*pair(256, 64, 16, 16, dtype=d)),
}


def compiled(run, target="sm_90"):
    with compile_only(target) as launches:
        run().backward()
    assert not any("tt.atomic" in each.kernel.asm["ttir"] for each in launches)
    assert not any(each.kernel.metadata.enable_fp_fusion for each in launches)
    return describe(launches)


def assert_fits(kernels, target="sm_90"):
    for kernel in kernels:
        assert kernel.shared_kib * 1024 <= CARDS[target].shared_bytes, kernel
        # A few values that are saved around a loop cost nothing that shows.
        assert kernel.spill_bytes <= (0 if target == "sm_90" else 256), kernel


@pytest.mark.parametrize(("loss", "bytes_each"), [("vid-element", 10), ("vid-channel", 6)])
@pytest.mark.parametrize("shapes", ["resnet50", pytest.param("stage4", marks=sweep)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_vid_is_wide_and_memory_bound(loss, bytes_each, shapes, channels_last):
    kernel, finish = machine_code.kernels(Case(loss, shapes, channels_last=channels_last))
    assert_fits([kernel, finish])
    assert (kernel.name, finish.name) == ("vid_kernel_nll", "runtime_totals_add_up")
    assert (kernel.load_bits, kernel.store_bits) == (128, 128)
    # An H100 issues 10 instructions for each byte that it moves. A thread takes 16 elements.
    assert kernel.longest_loop / 16 <= 5 * bytes_each


@pytest.mark.parametrize("stage", [1, pytest.param(2, marks=sweep), 3, 4])
@pytest.mark.parametrize("channels_last", [False, pytest.param(True, marks=sweep)])
def test_gram_runs_on_tensor_cores(stage, channels_last):
    kernels = machine_code.kernels(Case("gram", f"stage{stage}", channels_last=channels_last))
    assert_fits(kernels)
    assert all(kernel.tensor_cores for kernel in kernels if kernel.name != "runtime_totals_add_up")
    # Rows of 196 and of 49 elements are not aligned for more.
    assert kernels[0].load_bits >= (128 if channels_last else (128, 128, 64, 16)[stage - 1])


def test_the_thin_form_keeps_its_pipeline():
    with compile_only() as launches:
        functional.gram_loss(*(x.mT for x in pair(256, 49, 2048))).backward()
    thin = [each.kernel.asm["ptx"] for each in launches if each.name.startswith("gram_thin")]
    assert [bool(re.search(r"cp\.async\.wait_group\s+[1-9]", ptx)) for ptx in thin] == [True, True]


@pytest.mark.parametrize(
    "case",
    [Case("kd", "256x1000"), Case("kd", "1024x262144"), Case("attention", "stage1")],
    ids=lambda case: case.name,
)
def test_the_other_streaming_kernels_are_wide(case):
    kernels = machine_code.kernels(case)
    assert_fits(kernels)
    assert (kernels[0].load_bits, max(kernel.store_bits for kernel in kernels)) == (128, 128)


@sweep
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_variant_on_an_h100(name, dtype):
    kernels = compiled(lambda: VARIANTS[name](dtype))
    assert_fits(kernels)
    if name.startswith("vid"):
        assert (kernels[0].load_bits, kernels[0].store_bits) == (128, 128)


_OTHER_CARDS = ["sm_75", "sm_80", "sm_89", "sm_100", "gfx942"]
_ONE_EACH = {
    ("kd with everything", F32, "sm_75"),
    ("gram thin", BF16, "sm_75"),
    ("gram direct", F16, "sm_89"),
    ("vid two layouts", BF16, "sm_100"),
    ("similarity", F16, "gfx942"),
}


@pytest.mark.parametrize(
    ("name", "dtype", "target"),
    [
        pytest.param(*case, marks=() if case in _ONE_EACH else sweep)
        for case in itertools.product(VARIANTS, [BF16, F16, F32], _OTHER_CARDS)
    ],
    ids=str,
)
def test_each_variant_on_other_cards(name, dtype, target):
    assert_fits(compiled(lambda: VARIANTS[name](dtype), target), target)


@pytest.mark.parametrize(
    "name",
    ["vid_loss", *(pytest.param(f"{each}_loss", marks=sweep) for each in _ON_PAIRS)],
)
def test_twelve_equal_layers_share_their_code(name):
    def instructions(layers):
        students, teachers = ([x.mT] * layers for x in pair(32, 128, 768))
        middle = [meta(768, 1, grad=True)] * (name == "vid_loss")
        kernels = compiled(lambda: getattr(functional, name)(students, *middle, teachers))
        return sum(kernel.instructions for kernel in kernels)

    assert instructions(12) <= 1.5 * instructions(1)


@pytest.mark.parametrize("shape", [(8192, 256, 32, 64), (2, 1024, 2048, 1024)], ids=str)
@pytest.mark.parametrize(
    "name", ["vid_loss", *(pytest.param(f"{each}_loss", marks=sweep) for each in _ON_PAIRS)]
)
def test_offsets_are_64_bits_past_two_to_the_31(name, shape):
    """An offset of 32 bits may be added to a pointer only within a sample of under 2**30."""
    student, teacher = pair(*shape)
    with compile_only() as launches:
        getattr(functional, name)(*[student] * (1 + (name == "vid_loss")), teacher)
    widths = re.findall(
        r"tt\.addptr .* : \S+ptr<bf16>>?, \S*(i\d+)>? ", launches[0].kernel.asm["ttir"]
    )
    assert "i64" in widths
    assert shape[0] > 2 or set(widths) == {"i64"}


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.setattr(tuning, "forced", None)
    with kdkernels.backend("triton"), pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        functional.gram_loss(torch.ones(1, 2, 3), torch.ones(1, 2, 3))
