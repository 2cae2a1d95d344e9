"""A module that distils a teacher into a student, inside the user's own training loop."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..core.torch_private import Converting, tree_map_only
from . import building, diagnosis, distributed, hugging_face, items, stored
from .inputs import TARGET, Given, Inputs, unpack
from .schedules import Schedule, WarmupPlateau, current
from .stored import Stored
from .taps import last_layer
from .taps.wiring import Wiring
from .teacher import Teacher
from .terms.base import Batch, Term, stacked
from .terms.language import CausalLM
from .terms.outputs import ModelLoss
from .undisturbed import sample, undisturbed

Totals = dict[str, Tensor]


class Output(NamedTuple):
    loss: Tensor
    logits: Any  # the student's, or its whole output if it has no one tensor of logits
    terms: dict[str, Tensor]  # unweighted and detached


class Distiller(Converting):
    """Runs both models once, and adds up the weighted `terms`.

    Inputs are a tensor, a tuple of positional arguments or a mapping of keywords. The teacher
    is frozen, and is in neither `parameters()` nor `state_dict()`. It may be None, given the
    example's `teacher_outputs`.
    """

    student: nn.Module
    terms: Any
    accepts_loss_kwargs = False  # Hugging Face's Trainer then divides by its accumulation steps

    def __init__(
        self,
        teacher: nn.Module | None,
        student: nn.Module,
        *,
        example_inputs: Inputs,
        terms: Mapping[str, Term],
        teacher_example_inputs: Inputs | None = None,
        teacher_outputs: Stored | None = None,
        shift_labels: bool | None = None,
    ) -> None:
        super().__init__()
        if not terms or not all(isinstance(term, Term) for term in terms.values()):
            raise TypeError("terms must map names to one or more instances of kdkernels.terms.Term")
        self.add_module("student", student)
        self.terms = nn.ModuleDict(building.unused(terms))
        pairs = [pair for term in self.terms.values() for pair in term.pairs]
        self._student = Wiring(student, "student", [tap for tap, _ in pairs])
        self._teacher = None if teacher is None else Teacher(teacher, [tap for _, tap in pairs])
        self._same_inputs = teacher_example_inputs is None
        self._student.rules.shift_labels = shift_labels
        self._student.rules.needs_labels |= any(isinstance(x, ModelLoss) for x in terms.values())
        if any(isinstance(x, CausalLM) for x in terms.values()):
            self._student.predict_tokens(student)
        self.register_state_dict_post_hook(hugging_face.untie)
        extra = {"teacher_inputs": teacher_example_inputs, "teacher_outputs": teacher_outputs}
        self._build(example_inputs, extra)

    @property
    def teacher(self) -> nn.Module | None:
        return self._teacher.model if self._teacher else None

    @teacher.setter
    def teacher(self, model: nn.Module | None) -> None:
        if model is None:
            self._teacher = None
        elif self._teacher is None:
            raise ValueError("this Distiller takes stored outputs: build a new one for a teacher")
        else:
            self._teacher.wiring.replace(self._teacher.model, model)
            self._teacher.model = model

    @property
    def argument_names(self) -> tuple[str, ...]:
        return *self._student.rules.names, "teacher_outputs"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "student":
            self._student.replace(self.student, value)
        # nn.Module would register the teacher, and never call its setter.
        (object if name == "teacher" else nn.Module).__setattr__(self, name, value)
        if name in ("student", "teacher") and self._teacher:
            self._teacher.freeze(self.student)

    @hugging_face.ShowsArguments
    def forward(
        self, *args: Any, labels: Any = None, totals: Totals | None = None, **kwargs: Any
    ) -> Output:
        """Takes the arguments of `batch`. With `totals`, the loss is a part of one mean."""
        observer = kwargs.pop("_observer", None)
        batch = self._run(self._before_running(*args, labels=labels, **kwargs), sparing=True)
        if observer:
            return observer(batch._replace(across_ranks=False))
        wrapped = torch.is_grad_enabled() and distributed.is_parallel(self.student)
        if wrapped and batch.across_ranks:
            distributed.average_outside(self)
        values = {
            name: _value(term, batch, totals[name] if totals else None)
            for name, term in self.terms.items()
        }
        weighted = [values[name] * current(term.weight) for name, term in self.terms.items()]
        loss, logits = sum(weighted[1:], weighted[0]), batch.student_features.get(last_layer.KEY)
        logits = items.logits(batch.student_output) if logits is None else logits
        sharded = wrapped or (batch.across_ranks and distributed.has_shards(self))
        if sharded and not any([term.uses_output for term in self.terms.values()]):
            loss = distributed.reaching(loss, batch.student_output)
        detached = {name: _detached(value) for name, value in values.items()}
        return Output(loss, batch.student_output if logits is None else logits, detached)

    def batch(self, *args: Any, **kwargs: Any) -> Batch:
        """Run both models. See `_before_running` for the keywords that are the Distiller's own."""
        return self._run(self._before_running(*args, **kwargs), sparing=False)

    def teacher_outputs(
        self, *args: Any, top_k: int | None = None, **kwargs: Any
    ) -> dict[str, Tensor]:
        """Run the teacher alone on a call's arguments, for later calls' `teacher_outputs=`.

        With `top_k`, a `CausalLM` term keeps only that many classes of each position.
        """
        if top_k is not None and not any([isinstance(x, CausalLM) for x in self.terms.values()]):
            raise ValueError("top_k is for terms.CausalLM, and there is none")
        terms = list(self.terms.values())
        given = self._before_running(*args, **kwargs).teacher_given
        output, features = self._run_teacher(given, sparing=True)
        with torch.no_grad():
            return stored.store(terms, output, features, given, top_k)

    def _run_teacher(self, given: Given, sparing: bool) -> tuple[Any, dict[str, Tensor]]:
        if self._teacher is None:
            raise ValueError("there is no teacher: pass the batch's teacher_outputs=")
        unread = [x.reads_only_taps or not x.uses_teacher for x in self.terms.values()]
        only_taps = sparing and all(unread)
        return self._teacher.run(given, sample(self.student).dtype, only_taps)

    def _run(self, batch: Batch, sparing: bool) -> Batch:
        """With `sparing`, the models compute nothing that no term reads."""
        # The teacher goes first, so that its activations are gone before the student's pile up.
        teacher: Any = batch.teacher_output, batch.teacher_features
        is_stored = batch.teacher_given.stored_grids is not None
        if not is_stored and any([term.uses_teacher for term in self.terms.values()]):
            teacher = self._run_teacher(batch.teacher_given, sparing)
        output, features = self._student.run(self.student, batch.student_given, sparing)
        found = [x for _, x in items.tensors((features, output))]
        if any([x.device != found[0].device for _, x in items.tensors(teacher)]):
            teacher = tree_map_only(Tensor, lambda x: x.to(found[0].device), teacher)
        batch = batch._replace(
            student_output=output,
            teacher_output=teacher[0],
            student_features=features,
            teacher_features=teacher[1],
        )
        if is_stored:
            stored.check_fit(list(self.terms.values()), batch, self._same_inputs)
        return batch

    def _before_running(
        self,
        *args: Any,
        labels: Any = None,
        mask: Tensor | None = None,
        term_mask: Any = ...,
        teacher_inputs: Inputs | None = None,
        teacher_outputs: Stored | None = None,
        **kwargs: Any,
    ) -> Batch:
        student = self._student.rules.sort((args, kwargs), labels, mask, term_mask)
        features: dict[str, Tensor] = {}
        output, teacher = None, Given((), {}, {}, None, None)
        if teacher_outputs is not None:
            output, features, teacher = stored.load(teacher_outputs)
        elif self._teacher:
            teacher = self._teacher.given((args, kwargs), teacher_inputs, labels, mask, term_mask)
        across_ranks = self.training and torch.is_grad_enabled() and distributed.world_size() > 1
        rest = labels, student.masks.get(TARGET), args, kwargs, across_ranks, student, teacher
        return Batch(None, output, {}, features, *rest)

    def totals(self, micro_batches: Iterable[Inputs]) -> Totals:
        """Count what each term averages over. Calls with `totals=` then add up to one mean.

        No model runs: the labels and masks are enough. Call it on every rank.
        """
        batches = [self._before_running(*x, **y) for x, y in map(unpack, micro_batches)]
        if len({(*x.student_given.masks, "and", *x.teacher_given.masks) for x in batches}) != 1:
            raise ValueError("pass one or more micro-batches, all with the same kinds of mask")
        like, totals = sample(self.student), {}
        for name, term in self.terms.items():
            totals[name] = torch.stack([_divisors(term, x, like.device) for x in batches]).sum(0)
            if batches[0].across_ranks:
                torch.distributed.all_reduce(totals[name])
        return totals

    def param_groups(
        self, lr: float, *, head_rate: float = 0.75, variance_rate: float = 2.0
    ) -> list[dict[str, Any]]:
        """The student at `lr`, the heads below it, and the variances above it with no decay."""
        distributed.reshard(self)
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

        def observe(observer: Callable[[Batch], Any]) -> Any:
            """Through `__call__`, where FSDP gathers the weights."""
            own_args, own = tree_map_only(Tensor, torch.clone, (args, kwargs))
            return self(*own_args, **own, _observer=observer)

        findings = diagnosis.examine(
            self.terms, self.student, observe, lambda: undisturbed(self, self.teacher)
        )
        print(diagnosis.table(findings))
        return findings

    def train(self, mode: bool = True) -> Self:
        if self.teacher is not None:
            self.teacher.eval()
        return super().train(mode)

    def _convert(self, tensors: Callable[[], object]) -> None:
        """A teacher on the student's device moves with it, and keeps its dtype."""
        before = sample(self.student).device
        tensors()
        if self.teacher is not None and sample(self.teacher).device == before:
            self.teacher.to(sample(self.student).device)

    def _variance_parameters(self) -> list[nn.Parameter]:
        return [each for term in self.terms.values() for each in term.variance_parameters()]

    def _build(self, inputs: Inputs, extra: dict[str, Any]) -> None:
        device = sample(self.student).device
        dtype = sample(self.student).dtype
        terms = list(self.terms.values())

        def example() -> Batch:
            args, kwargs = tree_map_only(Tensor, lambda x: x.to(device, copy=True), unpack(inputs))
            unused = {"teacher_outputs": None} if self._teacher else {}
            return self._before_running(*args, **extra | kwargs | unused)

        outputs = (extra | unpack(inputs)[1])["teacher_outputs"]
        if self._teacher is None and outputs is None and any(x.uses_teacher for x in terms):
            raise ValueError("with no teacher, pass the example's teacher_outputs=")
        teacher = self._teacher or stored.StoredExample(outputs or {})
        with (
            undisturbed(self, self.teacher),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            building.settle(terms, self.student, self._student, teacher, example)
            batch = self._run(example(), sparing=False)
            for term in terms:
                term.build(batch)
        self.terms.to(device)
        for parameter in self.terms.parameters():
            parameter.data = parameter.data.to(torch.promote_types(dtype, torch.float32))
        distributed.forget_root(self.student)
        if self._teacher:
            self._teacher.freeze(self.student)
        building.mark_used(terms)


def _detached(value: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        # Inductor in torch 2.16 merges a plain copy with a loss that equals it, and detaches both.
        return torch.stack([value, value]).detach()[0]
    return value.detach()


def _divisors(term: Term, batch: Batch, device: torch.device) -> Tensor:
    return stacked(term.divisors(batch), torch.empty(0, dtype=torch.long, device=device))


def _value(term: Term, batch: Batch, total: Tensor | None) -> Tensor:
    if total is None:
        return term(batch)
    ranks = distributed.world_size() if batch.across_ranks else 1
    share = _divisors(term, batch, total.device) * ranks / total.clamp(min=1)
    value = term(batch._replace(share=share))
    return value if term.applies_share else value * share[0].to(value)
