"""Elementary functions, cheap enough in float32 to leave a kernel memory-bound."""

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.target_info import is_cuda

from .tuning import INTERPRETED

COMPILED = tl.constexpr(not INTERPRETED)
NAN = tl.constexpr(float("nan"))
INF = tl.constexpr(float("inf"))


@triton.jit
def exp(x: tl.tensor, rate: tl.tensor = 1.0) -> tl.tensor:
    """exp(x * rate)."""
    return tl.exp(x * rate) if x.dtype == tl.float64 else tl.exp2(x * (rate * 1.4426950408889634))


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    """Accurate to 2e-7 in absolute terms near 1, not in relative ones."""
    if COMPILED and x.dtype == tl.float32 and is_cuda():
        return libdevice.fast_logf(x)
    else:
        return tl.log(x)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    # The quotient undoes the rounding of 1 + x.
    rounded = (1 + x) - 1
    return tl.where(rounded == 0, x, tl.log(1 + x) * (x / rounded))


@triton.jit
def reciprocal(positive: tl.tensor) -> tl.tensor:
    if positive.dtype == tl.float64:
        return 1 / positive
    else:
        root = tl.rsqrt(positive)
        return root * root


@triton.jit
def polynomial(x: tl.tensor, COEFFICIENTS: tl.constexpr, TERMS: tl.constexpr) -> tl.tensor:
    """Horner's rule, for the first `TERMS` coefficients, which start at the constant."""
    result = tl.full(x.shape, COEFFICIENTS[TERMS - 1], x.dtype)
    for k in tl.static_range(TERMS - 2, -1, -1):
        result = tl.fma(result, x, tl.full(x.shape, COEFFICIENTS[k], x.dtype))
    return result


# Fits log1p(e) / e on [0, 1] to 1e-6.
_LOG1P_RATIO = tl.constexpr(
    (1.0, -0.4999818, 0.33284064, -0.24536865, 0.17847205, -0.10902286, 0.0449866, -0.00877894)
)


@triton.jit
def softplus(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return softplus and its slope."""
    e = exp(tl.abs(x), -1.0)
    if x.dtype == tl.float64:
        value = tl.maximum(x, 0.0) + log1p(e)
    else:
        value = tl.fma(polynomial(e, _LOG1P_RATIO, 8), e, tl.maximum(x, 0.0))
    return value, tl.where(x >= 0, 1.0, e) * reciprocal(1 + e)
