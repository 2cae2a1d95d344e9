"""What the compiler makes of the kernels, for cards that need not be there."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from benchmarks import machine_code
from benchmarks.cases import Case
from benchmarks.compile_only import SHARED_KIB
from tests.kernels import compiled

pytestmark = pytest.mark.xdist_group("compiler")


@pytest.fixture(scope="module")
def run():
    """TRITON_INTERPRET takes effect at import, so compiling needs a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            pool.submit(int).result()
        yield lambda job, *args: pool.submit(job, *args).result()


def assert_fits(kernels, target="sm_90"):
    for kernel in kernels:
        assert kernel.shared_kib <= SHARED_KIB[target], kernel
        assert kernel.spill_bytes == 0 or target != "sm_90", kernel


@pytest.mark.parametrize(("loss", "bytes_each"), [("vid-element", 10), ("vid-channel", 6)])
@pytest.mark.parametrize("shapes", ["stage3", "stage4", "resnet50"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_vid_is_wide_and_memory_bound(run, loss, bytes_each, shapes, channels_last):
    kernel, finish = run(machine_code.kernels, Case(loss, shapes, channels_last=channels_last))
    assert_fits([kernel, finish])
    assert (kernel.load_bits, kernel.store_bits) == (128, 128)
    # An H100 issues 10 instructions for each byte that it moves. A thread takes 16 elements.
    assert kernel.longest_loop / 16 <= 5 * bytes_each


@pytest.mark.parametrize("stage", [1, 2, 3, 4])
@pytest.mark.parametrize("channels_last", [False, True])
def test_gram_runs_on_tensor_cores(run, stage, channels_last):
    kernels = run(machine_code.kernels, Case("gram", f"stage{stage}", channels_last=channels_last))
    assert_fits(kernels)
    assert all(kernel.tensor_cores for kernel in kernels if kernel.name.startswith("gram"))
    # Rows of 196 and of 49 elements are not aligned for more.
    assert kernels[0].load_bits >= (128 if channels_last else (128, 128, 64, 16)[stage - 1])


@pytest.mark.parametrize(
    "case",
    [Case("kd", "256x1000"), Case("kd", "1024x262144"), Case("attention", "stage1")],
    ids=lambda case: case.name,
)
def test_the_other_streaming_kernels_are_wide(run, case):
    kernels = run(machine_code.kernels, case)
    assert_fits(kernels)
    assert (kernels[0].load_bits, max(kernel.store_bits for kernel in kernels)) == (128, 128)


@pytest.mark.parametrize("name", compiled.VARIANTS)
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str
)
def test_each_variant_on_an_h100(run, name, dtype):
    kernels = run(compiled.variant, name, dtype, "sm_90")
    assert_fits(kernels)
    if name.startswith("vid"):
        assert (kernels[0].load_bits, kernels[0].store_bits) == (128, 128)


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_89", "sm_100", "gfx942"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("vid two layouts", torch.bfloat16),
        ("kd with everything", torch.float32),
        ("gram direct", torch.float16),
        ("gram thin", torch.bfloat16),
        ("attention zoo", torch.float32),
        ("nst", torch.float32),
        ("similarity", torch.float16),
    ],
    ids=str,
)
def test_the_most_demanding_variants_on_other_cards(run, name, dtype, target):
    assert_fits(run(compiled.variant, name, dtype, target), target)


@pytest.mark.parametrize(
    ("name", "shapes", "most"),
    [
        ("vid_loss", [(batch, 64, 8, 8) for batch in range(1, 101)], 4),
        ("vid_loss", [(8, length, 768) for length in range(33, 133)], 2),
        ("kd_loss", [(batch, 1000) for batch in range(1, 101)], 3),
        ("kd_loss", [(64, 1000)] * 20, 1),  # only the temperature changes
        ("gram_loss", [(batch, 64, 16, 16) for batch in range(1, 101)], 2),
        ("gram_loss", [(32, length, 768) for length in range(65, 165)], 2),
        ("attention_transfer_loss", [(batch, 64, 8, 8) for batch in range(1, 101)], 2),
    ],
)
def test_changing_sizes_compile_a_few_variants(run, name, shapes, most):
    assert run(compiled.variants_compiled, name, shapes) <= most


@pytest.mark.parametrize(
    "name", ["vid_loss", "kd_loss", "gram_loss", "attention_transfer_loss", "nst_loss"]
)
def test_offsets_are_64_bits_past_two_to_the_31(run, name):
    shape = (20_000, 262_144) if name == "kd_loss" else (8192, 256, 32, 64)
    ir = run(compiled.first_kernels_ir, name, shape)
    widths = re.findall(r"tt\.addptr .* : tensor<\S+ptr<bf16>>, tensor<\S+x(i\d+)>", ir)
    assert set(widths) == {"i64"}


def test_cpu_tensors_need_the_interpreter(run):
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        run(compiled.cpu_tensors_through_the_kernels)
