"""The record of a loss, which sends a job to its formula, its portable form or its kernels."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic

import torch
from torch import Tensor

from . import backends, layouts, operators, torch_private
from .job import Call, Job, Layer, Options, Setup, by_layer, is_unreduced

Flat = Sequence[Tensor | None]
Kernels = Callable[[Sequence[Layer], Setup[Options]], Call]


@dataclasses.dataclass(eq=False)
class Loss(Generic[Layer, Options]):
    """`formula` and `portable` give one layer's value, in float32 or float64, with no autocast.

    A loss that can be left unreduced has an input `weight` and an option `reduction`.
    """

    name: str
    inputs: type[Layer]
    options: type[Options]
    formula: Callable[[Layer, Options], Tensor]
    portable: Callable[[Layer, Options], Tensor] | None = None  # if the formula is too slow
    kernels: Callable[[], Kernels[Layer, Options]] | None = None  # imports them, and so Triton
    features: tuple[str, ...] = ("student", "teacher")  # the inputs that kernels differentiate
    needs_tensor_cores: bool = False  # without them, the portable form gives cuBLAS the products

    def __post_init__(self) -> None:
        fields: tuple[str, ...] = self.inputs._fields  # type: ignore[attr-defined]
        self.is_feature = tuple(name in self.features for name in fields)
        self.call: Kernels[Layer, Options] | None = None
        if self.kernels:
            self.operator, self.gradient_operator = operators.register(self)

    def reference(self, job: Job[Layer, Options]) -> Tensor:
        return self._on_whole_tensors(lambda whole: self.evaluate(self.formula, whole), job)

    def __call__(self, job: Job[Layer, Options]) -> Tensor:
        tensors = [x for layer in job.layers for x in layer]
        if _is_usual(tensors):
            return self._dispatch(job, tensors)
        return self._on_whole_tensors(self._dispatch, job)

    def _dispatch(self, job: Job[Layer, Options], usual: list[Any] | None = None) -> Tensor:
        tensors = usual or [x for layer in job.layers for x in layer]
        first, plain = tensors[0], bool(usual) or _is_usual(tensors)
        if not (self.kernels and backends.uses_kernels(first)) or (
            self.needs_tensor_cores and plain and not backends.has_tensor_cores(first.device)
        ):
            return self._portably(job)
        dtype, learning = torch.float32, False
        for x, is_feature in zip(tensors, self.is_feature * len(job.layers), strict=True):
            if x is not None:
                learning = learning or x.requires_grad
                if not x.numel():
                    return self._portably(job)
                if is_feature and x.dtype is torch.float64:
                    dtype = x.dtype
        if not plain or torch.compiler.is_compiling():
            return self.operator(*operators.compact(tensors), job.per_layer, dtype, *job.options)
        # Inside forward, grad mode is always off and needs_input_grad ignores no_grad.
        if learning and torch.is_grad_enabled():
            return _Fused.apply((self, job, dtype), *tensors)
        setup = Setup(job.options, job.per_layer, dtype, (False,) * len(tensors))
        return self.start(job.layers, setup).loss()

    def _on_whole_tensors(
        self, run: Callable[[Job[Layer, Options]], Tensor], job: Job[Layer, Options]
    ) -> Tensor:
        """Gather DTensors, and copy inference tensors, which autograd cannot save."""
        tensors = [x for layer in job.layers for x in layer]
        sharded = [x for x in tensors if hasattr(x, "device_mesh")]
        tensors = [x.full_tensor() if hasattr(x, "device_mesh") else x for x in tensors]
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            tensors = [x.clone() if x is not None and x.is_inference() else x for x in tensors]
        loss = run(Job(by_layer(self.inputs, tensors), job.options, job.per_layer))
        return type(sharded[0]).from_local(loss, sharded[0].device_mesh) if sharded else loss

    def _portably(self, job: Job[Layer, Options]) -> Tensor:
        layers = [
            layer if layouts.all_usual(layer) else self._map(layouts.with_grad_layout, layer)
            for layer in job.layers
        ]
        return self.evaluate(self.portable or self.formula, Job(layers, job.options, job.per_layer))

    def evaluate(
        self, form: Callable[[Layer, Options], Tensor], job: Job[Layer, Options]
    ) -> Tensor:
        first = job.layers[0][0]
        if backends.is_autocast(first):
            with torch.autocast(first.device.type, enabled=False):
                return self.evaluate(form, job)
        losses = [self._evaluate_layer(form, layer, job.options) for layer in job.layers]
        return torch.stack(losses) if job.per_layer else sum(losses[1:], losses[0])

    def _evaluate_layer(
        self, form: Callable[[Layer, Options], Tensor], layer: Layer, options: Options
    ) -> Tensor:
        dtypes = []
        for x, is_feature in zip(layer, self.is_feature, strict=True):
            if is_feature and x is not None:
                dtypes.append(x.dtype)
                form = form if x.numel() else self.formula  # only that handles empty input
        dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        if dtypes != [dtype] * len(dtypes):
            layer = self._map(lambda x: x.to(dtype), layer)
        return form(layer, options)

    def _map(self, change: Callable[[Tensor], Tensor], layer: Layer) -> Layer:
        pairs = zip(layer, self.is_feature, strict=True)
        changed = [change(x) if is_feature and x is not None else x for x, is_feature in pairs]
        return by_layer(self.inputs, changed)[0]

    def start(self, layers: Sequence[Layer], setup: Setup[Options]) -> Call:
        if self.call is None:
            assert self.kernels
            self.call = self.kernels()
        return self.call(layers, setup)

    def kernels_differentiate(self, needs: Sequence[bool]) -> bool:
        """False if an input such as a weight or a temperature is being learned."""
        return not any(map(operator.gt, needs, itertools.cycle(self.is_feature)))

    def recompute(self, tensors: Flat, setup: Setup[Options], upstream: Tensor) -> Flat:
        """The kernels' gradients, with no state left by forward."""
        layers: Any = by_layer(self.inputs, tensors)
        if is_unreduced(setup.options):
            # The upstream gradient is then one more weight on a sum.
            weight, options = layers[0].weight, setup.options
            weight = upstream if weight is None else torch.where(weight == 0, 0, upstream * weight)
            layers, upstream = [layers[0]._replace(weight=weight)], upstream.new_ones(())
            setup = setup._replace(options=options._replace(reduction="sum"))  # type: ignore[attr-defined]
        call, upstream = self.start(layers, setup), upstream.contiguous()
        call.prepare(upstream)
        return [grad for layer in call.gradients(upstream) for grad in layer]

    def gradients(self, tensors: Flat, setup: Setup[Options], upstream: Tensor) -> Flat:
        """From the inputs alone: by the formula if the kernels' would not do."""
        differentiable, needs = torch.is_grad_enabled(), setup.needs
        if not differentiable and self.kernels_differentiate(needs):
            if _is_usual([upstream, *tensors]) and not torch.compiler.is_compiling():
                return self.recompute(tensors, setup, upstream)
            rest = list(needs), setup.per_layer, setup.dtype, *setup.options
            grads = self.gradient_operator(upstream, *operators.compact(tensors), *rest)
            return operators.scatter(grads, needs)
        with torch.enable_grad():
            # A view for each place keeps a tensor that is passed twice from counting twice.
            views = [x if x is None else x.view_as(x) for x in tensors]
            job = Job(by_layer(self.inputs, views), setup.options, setup.per_layer)
            loss, wanted = self.evaluate(self.formula, job), operators.select(views, needs)
            grads = torch.autograd.grad(loss, wanted, upstream, create_graph=differentiable)
        return operators.scatter(grads, needs)


def _is_usual(tensors: Flat) -> bool:
    """Whether all are plain tensors that autograd can save."""
    saved = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    for x in tensors:
        if x is not None and (
            type(x) not in backends.PLAIN_TENSORS or (saved and x.is_inference())
        ):
            return False
    return True


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, what: tuple[Loss[Any, Any], Job[Any, Any], torch.dtype], *tensors: Tensor | None
    ) -> Tensor:
        (loss, job, dtype), needs = what, ctx.needs_input_grad[1:]
        ctx.loss, ctx.setup, ctx.call = loss, Setup(job.options, job.per_layer, dtype, needs), None
        # Checkpointing and offloading exist to hold less, so under them nothing else is saved.
        hooked = torch_private.saved_tensors_are_hooked()
        # No portable form saves a tensor of this shape, so a checkpoint that recomputes on the
        # other backend fails its own check.
        backend_marker = torch.empty(0, 7, 11, 13) if hooked else None
        ctx.save_for_backward(backend_marker, *tensors)
        if hooked or is_unreduced(job.options) or not loss.kernels_differentiate(needs):
            return loss.start(job.layers, ctx.setup._replace(needs=(False,) * len(needs))).loss()
        ctx.call = loss.start(job.layers, ctx.setup)
        return ctx.call.loss()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors[1:]  # raises if one has been changed in place
        call, ctx.call = ctx.call, None
        if call is not None and not torch.is_grad_enabled() and type(upstream) is Tensor:
            return None, *[x for layer in call.gradients(upstream.contiguous()) for x in layer]
        return None, *ctx.loss.gradients(tensors, ctx.setup, upstream)
