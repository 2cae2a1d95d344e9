"""Jobs for `test_compiled.py`, which run in a process without the interpreter."""

import torch

import kdkernels
from benchmarks import machine_code
from benchmarks.compile_only import compile_only
from kdkernels import functional


def meta(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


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
    "kd segmentation": lambda d: functional.kd_loss(*pair(8, 150, 64, 64, dtype=d), dim=1),
    "gram direct": lambda d: functional.gram_attention_loss(*pair(16, 256, 56, 56, dtype=d)),
    "gram thin": lambda d: functional.gram_attention_loss(*pair(16, 1024, 14, 14, dtype=d)),
    "gram thin split": lambda d: functional.gram_loss(*pair(16, 2048, 7, 7, dtype=d)),
    "attention zoo": lambda d: functional.attention_transfer_loss(
        *pair(7, 96, 13, 17, dtype=d), 2.5, variant="zoo"
    ),
    "nst": lambda d: functional.nst_loss(*pair(7, 96, 13, 17, dtype=d)),
    "similarity": lambda d: functional.similarity_loss(*pair(256, 64, 16, 16, dtype=d)),
}


def variant(name, dtype, target):
    with compile_only(target) as launches:
        VARIANTS[name](dtype).backward()
    assert not any("tt.atomic" in each.kernel.asm["ttir"] for each in launches)
    return machine_code.describe(launches)


def variants_compiled(name, shapes):
    with compile_only() as launches:
        for step, shape in enumerate(shapes):
            student, teacher = pair(*shape)
            student, teacher = (student.mT, teacher.mT) if len(shape) == 3 else (student, teacher)
            if name == "vid_loss":
                loss = functional.vid_loss(
                    student, meta(student.shape[1], *[1] * (len(shape) - 2), grad=True), teacher
                )
            elif name == "kd_loss":
                loss = functional.kd_loss(student, teacher, 1 + step / 7)
            else:
                loss = getattr(functional, name)(student, teacher)
            loss.backward()
    by_name = {each.name: set() for each in launches}
    for each in launches:
        by_name[each.name].add(id(each.kernel))
    return max(map(len, by_name.values()))


def first_kernels_ir(name, shape):
    student, teacher = pair(*shape)
    with compile_only() as launches:
        getattr(functional, name)(
            *((student, student, teacher) if name == "vid_loss" else (student, teacher))
        )
    return launches[0].kernel.asm["ttir"]


def cpu_tensors_through_the_kernels():
    with kdkernels.backend("triton"):
        functional.gram_loss(torch.ones(1, 2, 3), torch.ones(1, 2, 3))
