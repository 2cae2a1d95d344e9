"""A module that distils a teacher into a student, inside the user's own training loop."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..core.torch_private import Converting, tree_map_only
from . import diagnosis, distributed
from .schedules import Schedule, WarmupPlateau, current
from .taps import Taps, first_tensor
from .terms.base import Batch, Term

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Inputs = Tensor | tuple[Any, ...] | Mapping[str, Any]


class Output(NamedTuple):
    loss: Tensor
    logits: Tensor
    terms: dict[str, Tensor]  # unweighted and detached


class Distiller(Converting):
    """Runs both models once, and adds up the weighted `terms`.

    Inputs are a tensor, a tuple of positional arguments or a mapping of keywords. The teacher
    is frozen, and is in neither `parameters()` nor `state_dict()`.
    """

    def __init__(
        self,
        teacher: nn.Module,
        student: nn.Module,
        *,
        example_inputs: Inputs,
        terms: Mapping[str, Term],
        teacher_example_inputs: Inputs | None = None,
    ) -> None:
        super().__init__()
        if not terms or not all(isinstance(term, Term) for term in terms.values()):
            raise TypeError("terms must map names to one or more instances of kdkernels.terms.Term")
        if set(teacher.parameters()) & set(student.parameters()):
            raise ValueError("the teacher shares parameters with the student: pass a copy.deepcopy")
        self.student = student
        self.terms: Any = nn.ModuleDict(terms)
        pairs = [pair for term in terms.values() for pair in term.pairs]
        self._student_taps = Taps(student, "student", [name for name, _ in pairs])
        self._teacher_taps = Taps(teacher, "teacher", [name for _, name in pairs])
        teacher.requires_grad_(False).eval()
        self._build(example_inputs, teacher_example_inputs)

    @property
    def teacher(self) -> nn.Module:
        return self._teacher_taps.model

    def forward(self, *args: Any, **kwargs: Any) -> Output:
        """Takes the arguments of `batch`."""
        batch = self.batch(*args, **kwargs)
        values = {name: term(batch) for name, term in self.terms.items()}
        weighted = [values[name] * current(term.weight) for name, term in self.terms.items()]
        detached = {name: value.detach() for name, value in values.items()}
        return Output(sum(weighted[1:], weighted[0]), batch.student_logits, detached)

    def batch(
        self,
        *args: Any,
        labels: Tensor | None = None,
        mask: Tensor | None = None,
        teacher_inputs: Inputs | None = None,
        **kwargs: Any,
    ) -> Batch:
        """Run both models on the other arguments. `mask` defaults to their attention mask."""
        across_ranks = self.training and torch.is_grad_enabled() and distributed.world_size() > 1
        if mask is None:
            decoding = "decoder_input_ids" in kwargs
            mask = kwargs.get("decoder_attention_mask" if decoding else "attention_mask")
        # The teacher goes first, so that its activations are gone before the student's pile up.
        teacher: Any = None, {}
        if any([term.uses_teacher for term in self.terms.values()]):
            inputs = (args, kwargs) if teacher_inputs is None else _unpack(teacher_inputs)
            teacher = self._run_teacher(inputs)
        output, features = self._student_taps.run(args, kwargs)
        logits = first_tensor(output)
        teacher = tree_map_only(Tensor, lambda x: x.to(logits.device), teacher)
        return Batch(
            student_logits=logits,
            teacher_logits=teacher[0],
            student_features=features,
            teacher_features=teacher[1],
            labels=labels,
            mask=mask,
            args=args,
            kwargs=kwargs,
            across_ranks=across_ranks,
        )

    def param_groups(
        self, lr: float, *, head_rate: float = 0.75, variance_rate: float = 2.0
    ) -> list[dict[str, Any]]:
        """The student at `lr`, the heads below it, and the variances above it with no decay."""
        variances = self._variance_parameters()
        heads = [p for p in self.terms.parameters() if not any(p is each for each in variances)]
        undecayed = {"lr": lr * variance_rate, "weight_decay": 0.0}
        groups: list[dict[str, Any]] = [
            {"name": "student", "params": list(self.student.parameters()), "lr": lr},
            {"name": "heads", "params": heads, "lr": lr * head_rate},
            {"name": "variance", "params": variances, **undecayed},
        ]
        return [group for group in groups if group["params"]]

    def clip_variance_gradients(self, max_norm: float = 1.0) -> Tensor:
        """Call just before the optimizer's step, and after `GradScaler.unscale_`."""
        variances = self._variance_parameters()
        return nn.utils.clip_grad_norm_(variances, max_norm) if variances else torch.zeros(())

    @torch.no_grad()
    def step(self, task_loss: Tensor | float | None = None) -> None:
        """Advance the schedules. Call it on every rank: they see the mean of `task_loss`."""
        schedules = [each for each in self.terms.modules() if isinstance(each, Schedule)]
        if task_loss is None and any(isinstance(each, WarmupPlateau) for each in schedules):
            raise ValueError("WarmupPlateau follows the task loss: call step(task_loss)")
        loss = None
        if task_loss is not None and schedules:
            loss = torch.as_tensor(task_loss, dtype=torch.float32, device=schedules[0].value.device)
            loss = distributed.mean_over_ranks(loss) if distributed.world_size() > 1 else loss
        for schedule in schedules:
            schedule.steps += 1
            schedule.advance(loss)

    def diagnose(self, *args: Any, **kwargs: Any) -> list[diagnosis.Finding]:
        """Print what each term does on this batch, and return it. Training is not affected."""
        with self._undisturbed(), torch.enable_grad():
            batch = self.batch(*args, **kwargs)._replace(across_ranks=False)
            findings = diagnosis.examine(self.terms, self.student, batch)
        print(diagnosis.table(findings))
        return findings

    def train(self, mode: bool = True) -> Self:
        self.teacher.eval()
        return super().train(mode)

    def _convert(self, tensors: Callable[[], object]) -> None:
        """A teacher on the student's device moves with it, and keeps its dtype."""
        together = _sample(self.teacher).device == _sample(self.student).device
        tensors()
        if together:
            self.teacher.to(_sample(self.student).device)

    def _variance_parameters(self) -> list[nn.Parameter]:
        return [each for term in self.terms.values() for each in term.variance_parameters()]

    def _build(self, inputs: Inputs, teacher_inputs: Inputs | None) -> None:
        sample = _sample(self.student)
        args, kwargs = tree_map_only(Tensor, lambda x: x.to(sample.device), _unpack(inputs))
        with self._undisturbed(), torch.no_grad():
            self.student.eval()  # batch norm cannot train on an example of one sample
            batch = self.batch(*args, teacher_inputs=teacher_inputs, **kwargs)
            for term in self.terms.values():
                term.build(batch)
            self.terms.to(sample.device)
            for parameter in self.terms.parameters():
                parameter.data = parameter.data.to(torch.promote_types(sample.dtype, torch.float32))

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Restore the buffers, the modes and the random state afterwards."""
        buffers = [(buffer, buffer.clone()) for buffer in self.buffers()]
        modes = [(module, module.training) for module in self.modules()]
        used = {_sample(self.student).device, _sample(self.teacher).device}
        devices = list(used - {torch.device("cpu")})
        try:
            with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
                yield
        finally:
            for buffer, saved in buffers:
                buffer.data.copy_(saved)
            for module, training in modes:
                module.training = training

    def _run_teacher(self, inputs: Arguments) -> tuple[Tensor, dict[str, Tensor]]:
        if self.teacher.training:
            self.teacher.eval()
        sample, student_dtype = _sample(self.teacher), _sample(self.student).dtype

        def fit(x: Tensor) -> Tensor:
            cast = x.dtype == student_dtype and sample.is_floating_point()
            return x.to(sample.device, sample.dtype if cast else x.dtype)

        with torch.no_grad():
            output, features = self._teacher_taps.run(*tree_map_only(Tensor, fit, inputs))
        return first_tensor(output), features


def _unpack(inputs: Inputs) -> Arguments:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (inputs if isinstance(inputs, tuple) else (inputs,)), {}


def _sample(model: nn.Module) -> Tensor:
    """A tensor with the model's device and dtype."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        return tensor
    return torch.empty(0)
