"""How many kernels a run compiles when its shapes change. They are counted, not compiled."""

import random

import pytest
import torch

from kdkernels import functional
from tests.support import LAYOUTS, meta
from tools.compile_only import variants

pytestmark = pytest.mark.compiled
STEPS = 300
BATCHES = [1, 2, 3, 8, 16, 31, 32, 64, 100, 256]


def call(loss, students, teachers):
    if loss == "vid-channel":
        variances = [meta(x.shape[1], *[1] * (x.ndim - 2), grad=True) for x in students]
        return functional.vid_loss(students, variances, teachers)
    if loss == "vid-element":
        return functional.vid_loss(students, students, teachers)
    if loss == "vid-masked":
        masks = [meta(len(x), 1, *x.shape[2:], dtype=torch.bool) for x in students]
        variances = [meta(1, x.shape[1], *[1] * (x.ndim - 2), grad=True) for x in students]
        return functional.vid_loss(students, variances, teachers, weight=masks)
    return getattr(functional, f"{loss}_loss")(students, teachers)


def step(loss, shapes, layout="contiguous"):
    def maps():
        if layout == "contiguous":
            return [meta(*shape) for shape in shapes]
        return [meta(n, *positions, c).movedim(-1, 1) for n, c, *positions in shapes]

    students = [x.requires_grad_() for x in maps()]
    torch.autograd.grad(call(loss, students, maps()), students)


def stages(batch, height, width):
    sides = [(-(-height // stride), -(-width // stride)) for stride in (4, 8, 16, 32)]
    return [(batch, 256 << k, *side) for k, side in enumerate(sides)]


# The most for ResNet-50's stages on images of any size, and for 12 layers of tokens.
LIMITS = {
    "vid-channel": (8, 4),
    "vid-element": (8, 4),
    "vid-masked": (8, 4),
    "gram": (24, 12),
    "gram_attention": (32, 16),
    "nst": (32, 16),
    "patch_gram": (32, 16),
    "attention_transfer": (12, 6),
}


@pytest.mark.parametrize("loss", LIMITS)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_images_of_any_size_and_batch(loss, layout):
    draw = random.Random(0)
    with variants() as compiled:
        for k in range(STEPS):
            batch = draw.choice(BATCHES[:7]) if k % 2 else 2
            step(loss, stages(batch, draw.randint(480, 800), draw.randint(640, 1333)), layout)
    assert 0 < len(compiled) <= LIMITS[loss][0], compiled


@pytest.mark.parametrize("loss", LIMITS)
def test_tokens_of_any_length_and_batch(loss):
    draw = random.Random(0)
    with variants() as compiled:
        for length in [5, 512, *(draw.randint(5, 512) for _ in range(STEPS - 2))]:
            step(loss, [(draw.choice(BATCHES), 768, length)] * 12, "channels_last")
    assert 0 < len(compiled) <= LIMITS[loss][1], compiled


def assert_compiles_nothing(run, full, partial=(1, 2, 3, 7, 16, 17, 48)):
    with variants() as compiled:
        run(full)
        compiled.clear()
        for batch in partial:
            run(batch)
    assert compiled == []


@pytest.mark.parametrize("loss", ["vid-channel", "vid-element", "vid-masked"])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    "shapes", [stages(0, 224, 224), [(0, 768, 128)], [(0, 3, 7, 7)], [(0, 24, 13, 17)]], ids=str
)
@pytest.mark.parametrize("full", [64, 2048])
def test_a_partial_batch_of_vid(loss, layout, shapes, full):
    assert_compiles_nothing(lambda n: step(loss, [(n, *each[1:]) for each in shapes], layout), full)


@pytest.mark.parametrize("shape", [(), (1,), (10,)], ids=str)
def test_a_partial_batch_of_a_regression(shape):
    def run(batch):
        mean, var = meta(batch, *shape, grad=True), meta(batch, *shape, grad=True)
        functional.gaussian_nll_loss(mean, meta(batch, *shape), var).backward()

    assert_compiles_nothing(run, 64)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((10,), 1), ((1000,), 1), ((128, 30522), 2), ((512, 151936), 2), ((19, 65, 65), 1)],
    ids=str,
)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_partial_batch_of_kd_at_a_new_temperature(shape, dim, layout):
    def run(batch):
        logits = [LAYOUTS[layout](meta(batch, *shape)) for _ in range(2)]
        rows = logits[0].select(dim, 0).shape
        hard = {"labels": meta(*rows, dtype=torch.long), "weight": meta(*rows, dtype=torch.bool)}
        student, temperature = logits[0].requires_grad_(), 1 + batch / 7
        functional.kd_loss(student, logits[1], temperature, dim=dim, **hard).backward()

    assert_compiles_nothing(run, 64)


def test_the_count_sees_a_new_variant():
    with variants() as compiled:
        for shape in [(2, 8, 64), (2, 8, 128), (2, 8, 63)]:
            step("attention_transfer", [shape])
    assert compiled.count("kdkernels_attention_kernel_maps") == 2
