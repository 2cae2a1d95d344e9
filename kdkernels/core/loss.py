"""The record of a loss, which sends a job to its formula, its portable form or its kernels."""

import dataclasses
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import backends, maths, operators, portable, torch_private, tracing
from .job import Call, Composite, Job, Layer, Options, Setup, by_layer, is_unreduced
from .portable import Portable
from .torch_private import transformed

P = ParamSpec("P")
Flat = Sequence[Tensor | None]
Form = Callable[[Layer, Options], Tensor]
Kernels = Callable[[Sequence[Layer], Setup[Options]], Call]
_FLOAT32 = {torch.float32}


@dataclasses.dataclass(eq=False)
class Loss(Generic[Layer, Options]):
    """`formula` and `portable` give one layer's value, in float32 or float64, with no autocast.

    A loss that can be left unreduced has an input `weight` and an option `reduction`.
    """

    name: str
    inputs: type[Layer]
    options: type[Options]
    formula: Form[Layer, Options]
    portable: Portable[Layer, Options] | None = None  # if the formula is too slow
    kernels: Callable[[], Kernels[Layer, Options]] | None = None  # imports them, and so Triton
    features: tuple[str, ...] = ("student", "teacher")  # the inputs that kernels differentiate
    tensor_cores: bool = False  # a card without them takes the portable form, and so cuBLAS
    coefficients: tuple[str, ...] = ()  # further inputs that the kernels differentiate
    one_pass: bool = False  # its gradients need nothing from forward
    formula_cancels: bool = False  # near the teacher, so where it stands in it takes float64

    def __post_init__(self) -> None:
        self.is_feature = tuple(name in self.features for name in self.inputs.__annotations__)
        both = self.features + self.coefficients
        self.has_kernel_gradient = tuple(name in both for name in self.inputs.__annotations__)
        tracing.register(self.name, self._from_lists)
        if self.kernels:
            self.load_kernels = functools.cache(self.kernels)
            self.operator, self.gradient_operator = operators.register(self)

    def function(self, check: Callable[P, Job[Layer, Options] | Composite]) -> Callable[P, Tensor]:
        """Turn a function that checks its arguments into the public one. See `reference_of`."""
        public = _finishing(check, self.__call__, exact=False)
        tracing.register(check.__name__, public)
        public.reference = _finishing(check, self.reference, exact=True)
        public.reference.__module__ = "kdkernels.reference"
        return public

    def reference(self, job: Job[Layer, Options]) -> Tensor:
        return self._on_whole_tensors(lambda whole: self.evaluate(self.formula, whole), job)

    def _from_lists(self, layers: Sequence[Flat], options: Any, per_layer: bool) -> Tensor:
        named = by_layer(self.inputs, [x for layer in layers for x in layer])
        return self(Job(named, self.options(*options), per_layer))

    def __call__(self, job: Job[Layer, Options], unwrapped: bool = False) -> Tensor:
        if is_dynamo_compiling():
            traced = tracing.call(self.name, job, {})
            return self.reference(job) if traced is None else traced
        layers = job.layers
        tensors = [x for layer in layers for x in layer] if len(layers) > 1 else layers[0]
        first, (usual, empty, dtypes, learned) = tensors[0], self._survey(tensors)
        if not (usual or unwrapped):
            return self._on_whole_tensors(lambda whole: self(whole, unwrapped=True), job)
        if (
            not (self.kernels and backends.uses_kernels(first))
            or (self.tensor_cores and backends.capability(first.device) < (8, 0))
            or empty
        ):
            form = self._by_hand if learned else self._unrecorded
            if "other" in learned or not self.portable or transformed():
                form = self._standing_in
            return self.evaluate(form, job, ready=dtypes == _FLOAT32 and not empty)
        dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        if not usual:
            needs = [x is not None and x.requires_grad and bool(learned) for x in tensors]
            rest = needs, job.per_layer, dtype, *job.options
            return self.operator(*operators.compact(tensors), *rest)[0]
        # Inside forward, grad mode is always off and needs_input_grad ignores no_grad.
        return _Fused.apply((self, job, dtype), *tensors) if learned else self.value(job, dtype)

    def _survey(self, tensors: Flat) -> tuple[bool, bool, set[torch.dtype], set[str]]:
        """All that dispatch asks, in one pass, since a small call's time is mostly Python's.

        That is whether autograd can save them all, whether one is empty, the features' dtypes,
        and which of "feature" and "other" get a gradient.
        """
        usual, empty, dtypes, learned = True, False, set(), set()
        recording = torch.is_grad_enabled()
        for x, is_feature in zip(tensors, itertools.cycle(self.is_feature)):
            if x is not None:
                if type(x) not in backends.PLAIN or (recording and x.is_inference()):
                    usual = False
                if not x.numel():
                    empty = True
                if is_feature:
                    dtypes.add(x.dtype)
                if recording and x.requires_grad:
                    learned.add("feature" if is_feature else "other")
        return usual, empty, dtypes, learned

    def _on_whole_tensors(self, run: Callable[..., Tensor], job: Job[Layer, Options]) -> Tensor:
        """Gather DTensors, and copy inference tensors, which autograd cannot save."""
        tensors = [x for layer in job.layers for x in layer]
        sharded = [x for x in tensors if hasattr(x, "device_mesh")]
        tensors = [x.full_tensor() if hasattr(x, "device_mesh") else x for x in tensors]
        if torch.is_grad_enabled() and not is_dynamo_compiling():
            tensors = [x.clone() if x is not None and x.is_inference() else x for x in tensors]
        loss = run(Job(by_layer(self.inputs, tensors), job.options, job.per_layer))
        return type(sharded[0]).from_local(loss, sharded[0].device_mesh) if sharded else loss

    def _by_hand(self, layer: Layer, options: Options) -> Tensor:
        return portable.ByHand.apply((self, layer, options), *layer)

    def _unrecorded(self, layer: Layer, options: Options) -> Tensor:
        assert self.portable
        return self.portable(layer, options, [False] * len(layer))[0]

    def _standing_in(self, layer: Layer, options: Options) -> Tensor:
        """The formula, where the portable form cannot give every gradient."""
        wide = self._map(maths.widest, layer) if self.formula_cancels else layer
        return self.formula(wide, options).to(layer[0].dtype)

    def evaluate(
        self, form: Form[Layer, Options], job: Job[Layer, Options], ready: bool = False
    ) -> Tensor:
        """`ready` says that all the features are float32, and that none is empty."""
        layers, options, per_layer = job
        if backends.is_autocast(layers[0][0]):
            with torch.autocast(layers[0][0].device.type, enabled=False):
                return self.evaluate(form, job, ready)
        form = form if ready else functools.partial(self._widened, form)
        if len(layers) == 1 and not per_layer:
            return form(layers[0], options)
        losses = list(map(form, layers, itertools.repeat(options)))
        return torch.stack(losses) if per_layer else sum(losses[1:], losses[0])

    def _widened(self, form: Form[Layer, Options], layer: Layer, options: Options) -> Tensor:
        features = [x for x in itertools.compress(layer, self.is_feature) if x is not None]
        wide = any([x.dtype is torch.float64 for x in features])
        layer = self._map(lambda x: x.to(torch.float64 if wide else torch.float32), layer)
        return (form if all([x.numel() > 0 for x in features]) else self.formula)(layer, options)

    def _map(self, change: Callable[[Tensor], Tensor], layer: Layer) -> Layer:
        both = zip(layer, self.is_feature, strict=True)
        changed = [change(x) if is_feature and x is not None else x for x, is_feature in both]
        return by_layer(self.inputs, changed)[0]

    def value(self, job: Job[Layer, Options], dtype: torch.dtype) -> Tensor:
        """The kernels' loss, with no work towards a gradient."""
        needs = (False,) * (len(job.layers) * len(self.is_feature))
        setup = Setup(job.options, job.per_layer, dtype, needs)
        return self.load_kernels()(job.layers, setup).loss()

    def kernels_differentiate(self, needs: Sequence[bool]) -> bool:
        """False if an input such as a weight is being learned."""
        return not any(map(operator.gt, needs, itertools.cycle(self.has_kernel_gradient)))

    def recompute(
        self, tensors: Flat, setup: Setup[Any], upstream: Tensor, state: Tensor | None
    ) -> Flat:
        """The kernels' gradients in a new call. `state` may hold forward's scratch."""
        layers: Any = by_layer(self.inputs, tensors)
        if is_unreduced(setup.options):  # the upstream gradient is then one more weight on a sum
            weight = layers[0].weight
            weight = upstream if weight is None else torch.where(weight == 0, 0, upstream * weight)
            layers, upstream = [layers[0]._replace(weight=weight)], upstream.new_ones(())
            setup = setup._replace(options=setup.options._replace(reduction="sum"))
        call, upstream = self.load_kernels()(layers, setup), upstream.contiguous()
        if state is not None and state.untyped_storage().nbytes() == call.scratch.nbytes:
            call.scratch.set_(state.untyped_storage())
        else:
            call.prepare(upstream)
        return [grad for layer in call.gradients(upstream) for grad in layer]

    def gradients(
        self, tensors: Flat, setup: Setup[Options], upstream: Tensor, state: Tensor | None = None
    ) -> Flat:
        """Without forward's call: by the formula if the kernels' would not do."""
        differentiable, needs = torch.is_grad_enabled(), setup.needs
        if not differentiable and self.kernels_differentiate(needs):
            if not is_dynamo_compiling() and self._survey([upstream, *tensors])[0]:
                return self.recompute(tensors, setup, upstream, state)
            rest = list(needs), setup.per_layer, setup.dtype, *setup.options
            grads = self.gradient_operator(upstream, state, *operators.compact(tensors), *rest)
            return operators.scatter(grads, needs)
        with torch.enable_grad():
            # A view for each place keeps a tensor that is passed twice from counting twice.
            views = [x if x is None else x.view_as(x) for x in tensors]
            job = Job(by_layer(self.inputs, views), setup.options, setup.per_layer)
            loss, wanted = self.evaluate(self.formula, job), operators.select(views, needs)
            grads = torch.autograd.grad(loss, wanted, upstream, create_graph=differentiable)
        return operators.scatter(grads, needs)


def reference_of(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """The same checks, and then the loss's `formula`, on every backend."""
    return function.reference  # type: ignore[attr-defined]


def _finishing(check: Callable[..., object], finish: Callable[..., Tensor], exact: bool) -> Any:
    name = check.__name__

    def function(*args: object, **kwargs: object) -> Tensor:
        if is_dynamo_compiling() and not exact:
            traced = tracing.call(name, args, kwargs)
            if traced is not None:
                return traced
        job = check(*args, **kwargs)
        if isinstance(job, Composite):
            return job.reference() if exact else job.value()
        return finish(job)

    # torch.compile limits the graphs of a code object, so each function gets its own.
    function.__code__ = function.__code__.replace(co_name=name)
    public: Any = functools.wraps(check)(function)
    public.__signature__ = inspect.signature(check).replace(return_annotation=Tensor)
    return public


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, what: tuple[Loss, Job, torch.dtype], *tensors: Tensor | None) -> Tensor:
        (loss, job, dtype), needs = what, ctx.needs_input_grad[1:]
        ctx.loss, ctx.setup, ctx.call = loss, Setup(job.options, job.per_layer, dtype, needs), None
        # Checkpointing and offloading exist to hold less, so under them nothing else is saved.
        hooked = torch_private.saved_tensors_are_hooked()
        # No portable form saves a tensor of this shape, so a checkpoint that recomputes on the
        # other backend fails its own check.
        backend_marker = torch.empty(0, 7, 11, 13) if hooked else None
        ctx.save_for_backward(backend_marker, *tensors)
        if hooked or is_unreduced(job.options) or not loss.kernels_differentiate(needs):
            return loss.value(job, dtype)
        ctx.call = loss.load_kernels()(job.layers, ctx.setup)
        return ctx.call.loss()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors[1:]  # raises if one has been changed in place
        call, ctx.call = ctx.call, None
        if call is not None and not torch.is_grad_enabled() and type(upstream) is Tensor:
            return None, *[x for layer in call.gradients(upstream.contiguous()) for x in layer]
        return None, *ctx.loss.gradients(tensors, ctx.setup, upstream)
