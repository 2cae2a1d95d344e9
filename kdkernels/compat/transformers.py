"""A `Trainer` of Hugging Face's for a `Distiller`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from ..losses.kd.described import LazyLogits
from ..training.distiller import Distiller

STATE = "distiller.pt"  # beside the student's files: the heads and the schedules


class _Means:
    """Running means of the terms, which stay on the device until they are read."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.count = 0.0

    def add(self, values: dict[str, Tensor], count: float) -> None:
        self.sums = {name: self.sums.get(name, 0) + value for name, value in values.items()}
        self.count += count

    def take(self) -> dict[str, Tensor]:
        means = {name: total / self.count for name, total in self.sums.items()}
        self.sums, self.count = {}, 0.0
        return means


class DistillationTrainer(Trainer):
    """Trains with one mean over each step's micro-batches and ranks, and saves the student.

    The schedules advance after each epoch, on the term named `"task"` or else on the whole loss.
    """

    model: Any
    totals: dict[str, Tensor]

    def __init__(
        self,
        distiller: Distiller,
        args: TrainingArguments | None = None,
        *rest: Any,
        **options: Any,
    ) -> None:
        if not isinstance(distiller, Distiller):
            raise TypeError(f"pass a kdkernels.Distiller, not a {type(distiller).__name__}")
        if args is not None and args.label_smoothing_factor:
            raise ValueError("give label_smoothing to terms.CrossEntropy, and not to the Trainer")
        # The Trainer calls one of these on its model, depending on its version.
        for name in ("gradient_checkpointing_enable", "activation_checkpointing_enable"):
            if hasattr(distiller.student, name):
                setattr(distiller, name, getattr(distiller.student, name))
        self.distiller, self.totals, self.micro_batches, self.epochs_done = distiller, {}, 1, 0
        self.trained, self.evaluated, self.this_epoch = _Means(), _Means(), _Means()
        super().__init__(distiller, args, *rest, **options)

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        variances = {
            x for term in self.distiller.terms.values() for x in term.variance_parameters()
        }
        undecayed = {name for name, x in model.named_parameters() if x in variances}
        return [x for x in super().get_decay_parameter_names(model) if x not in undecayed]

    def get_batch_samples(self, *args: Any) -> tuple[list[Any], None]:
        # Here, and not in a callback, which a run that resumes at an epoch's end would miss.
        if int(self.state.epoch or 0) > self.epochs_done and self.this_epoch.count:
            self.distiller.step(self.this_epoch.take()["task"])
            self.epochs_done = int(self.state.epoch)
        batches = super().get_batch_samples(*args)[0]
        if batches:
            self.distiller.train()
            self.totals, self.micro_batches = self.distiller.totals(batches), len(batches)
        return batches, None

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, **_: Any
    ) -> Any:
        out = model(**inputs, totals=self.totals)
        self.trained.add(out.terms, 1 / self.micro_batches)
        self.this_epoch.add(
            {"task": out.terms.get("task", out.loss.detach())}, 1 / self.micro_batches
        )
        loss = out.loss * self.micro_batches  # which the Trainer divides by
        return (loss, out) if return_outputs else loss

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Any, Any, Any]:
        inputs = self._prepare_inputs(inputs)
        with torch.no_grad(), self.compute_loss_context_manager():
            out = model(**inputs)
            samples = len(next(x for x in inputs.values() if isinstance(x, Tensor)))
            self.evaluated.add(
                {name: value * samples for name, value in out.terms.items()}, samples
            )
            if prediction_loss_only:
                return out.loss, None, None
            logits = out.logits.dense() if isinstance(out.logits, LazyLogits) else out.logits
        return out.loss, logits, inputs.get("labels")

    def evaluation_loop(self, *args: Any, **options: Any) -> Any:
        output = super().evaluation_loop(*args, **options)
        prefix = options.get("metric_key_prefix", "eval")
        output.metrics.update(
            {f"{prefix}_{name}": x for name, x in self._read(self.evaluated).items()}
        )
        return output

    def log(self, logs: dict[str, float], *args: Any, **options: Any) -> None:
        super().log(self._read(self.trained) | logs if "loss" in logs else logs, *args, **options)

    def _read(self, means: _Means) -> dict[str, float]:
        return {name: self.accelerator.reduce(x, "mean").item() for name, x in means.take().items()}

    @contextmanager
    def _as_the_students(self) -> Iterator[None]:
        """The Trainer's own code then handles tied weights and adapters."""
        own, self.model = self.model, self.distiller.student
        try:
            yield
        finally:
            self.model = own

    def _save(
        self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None
    ) -> None:
        def part(prefix: str) -> dict[str, Tensor] | None:
            named = (state_dict or {}).items()
            return {x.removeprefix(prefix): y for x, y in named if x.startswith(prefix)} or None

        with self._as_the_students():
            super()._save(output_dir, part("student."))
        terms = part("terms.") or self.distiller.terms.state_dict()
        epoch = self.epochs_done, self.this_epoch.sums, self.this_epoch.count
        torch.save(
            {"terms": terms, "epoch": epoch}, Path(output_dir or self.args.output_dir, STATE)
        )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        state = torch.load(Path(resume_from_checkpoint, STATE), self.args.device)
        with self._as_the_students():
            super()._load_from_checkpoint(resume_from_checkpoint)
        self.distiller.terms.load_state_dict(state["terms"])
        self.epochs_done, self.this_epoch.sums, self.this_epoch.count = state["epoch"]

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)
