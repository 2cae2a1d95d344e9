"""Each loss as a user writes it today, from its peer's formula. One layer a call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def vid(mean: Tensor, raw_var: Tensor, target: Tensor, floor: float = 1e-6) -> Tensor:
    var = F.softplus(raw_var) + floor
    return 0.5 * (var.log() + (target - mean) ** 2 / var).mean()


def masked_vid(mean: Tensor, raw_var: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    var = F.softplus(raw_var) + 1e-6
    total = ((var.log() + (target - mean) ** 2 / var) * mask).sum()
    return total / (mask.sum() * (2 * mean.shape[1]))


def gaussian_nll(mean: Tensor, target: Tensor, var: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and var.is_cpu and type(var) is Tensor:
        return F.gaussian_nll_loss(mean, target, var)
    # Without torch's sign check, which waits for the GPU and breaks the graph.
    var = var.clamp(min=1e-6)
    return 0.5 * (var.log() + (target - mean) ** 2 / var).mean()


def _gram(features: Tensor) -> Tensor:
    rows = features.flatten(2)
    return rows @ rows.mT / rows[0].numel()


def gram(student: Tensor, teacher: Tensor) -> Tensor:
    return F.mse_loss(_gram(student), _gram(teacher))


class _GramByProducts(torch.autograd.Function):
    """The fewest cuBLAS calls: two forward, with the subtraction inside one, and one backward."""

    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor) -> Tensor:
        ctx.scale = 1 / student[0].numel()
        error = torch.baddbmm(
            teacher @ teacher.mT, student, student.mT, beta=-ctx.scale, alpha=ctx.scale
        )
        ctx.save_for_backward(student, error)
        return torch.linalg.vector_norm(error, dtype=torch.float32) ** 2 / error.numel()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        student, error = ctx.saved_tensors
        factor = upstream * (4 * ctx.scale / error.numel())
        if error.numel() < student.numel():
            return (error * factor) @ student, None
        return (error @ student).mul_(factor), None


def gram_by_products(student: Tensor, teacher: Tensor) -> Tensor:
    return _GramByProducts.apply(student.flatten(2), teacher.flatten(2))


def gram_attention(student: Tensor, teacher: Tensor) -> Tensor:
    first, second = (
        F.normalize((x.flatten(2) @ x.flatten(2).mT).flatten(1)) for x in (student, teacher)
    )
    return torch.linalg.vector_norm(first - second, dim=1).mean()


def kd(student: Tensor, teacher: Tensor, temperature: float = 4.0) -> Tensor:
    log_r, q = (student / temperature).log_softmax(1), (teacher / temperature).softmax(1)
    return F.kl_div(log_r, q, reduction="sum") * (
        temperature**2 * student.shape[1] / student.numel()
    )


def kd_with_labels(student: Tensor, teacher: Tensor, labels: Tensor) -> Tensor:
    return kd(student, teacher) + F.cross_entropy(student, labels)


def _attention_error(student: Tensor, teacher: Tensor) -> Tensor:
    first, second = (F.normalize(x.pow(2).mean(1).flatten(1)) for x in (student, teacher))
    return first - second


def attention(student: Tensor, teacher: Tensor) -> Tensor:
    return _attention_error(student, teacher).pow(2).mean()


def paper_attention(student: Tensor, teacher: Tensor) -> Tensor:
    return torch.linalg.vector_norm(_attention_error(student, teacher), dim=1).mean()


def nst(student: Tensor, teacher: Tensor) -> Tensor:
    def kernel(x: Tensor, y: Tensor) -> Tensor:
        return (x[:, :, None] * y[:, None]).sum(-1).pow(2).mean()

    s, t = (F.normalize(x.flatten(2), dim=2) for x in (student, teacher))
    return kernel(t, t).detach() + kernel(s, s) - 2 * kernel(s, t)


def nst_by_products(student: Tensor, teacher: Tensor) -> Tensor:
    s, t = (F.normalize(x.flatten(2), dim=2) for x in (student, teacher))
    return (t @ t.mT).pow(2).mean() + (s @ s.mT).pow(2).mean() - 2 * (s @ t.mT).pow(2).mean()


def similarity(student: Tensor, teacher: Tensor) -> Tensor:
    rows = [x.flatten(1) for x in (student, teacher)]
    first, second = (F.normalize(x @ x.T) for x in rows)
    return (first - second).pow(2).mean()


def fsp(s_first: Tensor, s_second: Tensor, t_first: Tensor, t_second: Tensor) -> Tensor:
    def flow(x: Tensor, y: Tensor) -> Tensor:
        return (x.flatten(2)[:, :, None] * y.flatten(2)[:, None]).mean(-1)

    return (flow(s_first, s_second) - flow(t_first, t_second)).pow(2).mean()


def fsp_by_products(s_first: Tensor, s_second: Tensor, t_first: Tensor, t_second: Tensor) -> Tensor:
    def flow(x: Tensor, y: Tensor) -> Tensor:
        return x.flatten(2) @ y.flatten(2).mT / x[0, 0].numel()

    return F.mse_loss(flow(s_first, s_second), flow(t_first, t_second))


def patch_gram(student: Tensor, teacher: Tensor) -> Tensor:
    s, t = (F.normalize(x.flatten(2).mT, dim=-1) for x in (student, teacher))
    return F.mse_loss(s @ s.mT, t @ t.mT)
