"""The term for causal language models, whose logits it never forms."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...losses.kd.described import LazyLogits, TopK
from ...losses.kd.function import kd_loss
from .. import hugging_face, items
from ..inputs import TARGET
from ..schedules import Schedule, Setting, current
from ..taps import last_layer
from ..taps.example import Example
from .base import Batch, TeacherExample, Term, logits_of, stacked

_INDICES, _LOG_PROBS = "top_indices", "top_log_probs at temperature"
_ROWS = 256  # whose logits exist at once while the largest are picked


class CausalLM(Term):
    """`kd_loss` on the next token, plus `ce_weight` times its cross-entropy.

    A position counts if its next label is neither -100 nor padding. Without labels, the input's
    own tokens serve. `vocab_size` keeps that many classes of both models.
    """

    applies_share = True

    def __init__(
        self,
        temperature: Setting = 1.0,
        *,
        beta: float = 0.0,
        ce_weight: Setting = 0.0,
        vocab_size: int | None = None,
        weight: Setting = 1.0,
    ) -> None:
        super().__init__(weight=weight)
        self.temperature, self.beta, self.ce_weight = temperature, beta, ce_weight
        self.vocab_size, self.classes = vocab_size, 0

    def settle(self, student: Example, teacher: TeacherExample) -> None:
        if student.rules.two_sequences:
            raise ValueError("the student has an encoder: use Logits and CrossEntropy")
        sizes = [logits_of(student.output, "student").shape[-1]]
        if _INDICES not in items.children(teacher.output):
            sizes.append(logits_of(teacher.output, "teacher").shape[-1])
        self.classes = self.vocab_size or sizes[0]
        if (self.vocab_size is None and len(set(sizes)) > 1) or not 1 < self.classes <= min(sizes):
            raise ValueError(
                f"the student has {sizes[0]} classes and the teacher {sizes[-1]}. If they share a "
                f"tokenizer, give CausalLM vocab_size=len(tokenizer), of at most {min(sizes)}."
            )
        student.find_last_layer()
        self.reads_only_taps = teacher.find_last_layer()

    def forward(self, batch: Batch) -> Tensor:
        student = self._logits(batch.student_output, batch.student_features, "student")
        teacher = self._top(batch.teacher_output) or self._logits(
            batch.teacher_output, batch.teacher_features, "teacher"
        )
        labels, counted = batch.student_given.labels, self._counted(batch)
        if counted is None:
            like = student if isinstance(student, Tensor) else student.hidden
            counted = F.pad(torch.ones_like(like[:, 1:, 0], dtype=torch.bool), (0, 1))
        options: Any = {"beta": self.beta, "dim": -1, "weight": counted}
        if labels is not None and (isinstance(self.ce_weight, Schedule) or self.ce_weight):
            labels = labels.masked_fill(~counted, hugging_face.IGNORED)
            options |= {"labels": labels, "ce_weight": current(self.ce_weight)}
        loss = kd_loss(student, teacher, current(self.temperature), **options)
        return (loss * batch.shares(stacked([counted.sum()], loss))).sum()

    def _counted(self, batch: Batch) -> Tensor | None:
        given = batch.student_given
        if given.labels is None:
            return F.pad(given.masks[TARGET][:, 1:], (0, 1)) if TARGET in given.masks else None
        labelled = given.labels != hugging_face.IGNORED
        return labelled if given.labelled is None else labelled & given.labelled

    def divisors(self, batch: Batch) -> list[Tensor | int]:
        counted = self._counted(batch)
        return [batch.samples() if counted is None else counted.sum()]

    def _logits(self, output: Any, features: dict[str, Any], role: str) -> Tensor | LazyLogits:
        lazy = features.get(last_layer.KEY)
        logits = logits_of(output, role) if lazy is None else lazy
        if logits.shape[-1] == self.classes:
            return logits
        if lazy is None:
            return logits[..., : self.classes]
        weight = lazy.weight[: self.classes]
        bias = None if lazy.bias is None else lazy.bias[: self.classes]
        return LazyLogits(lazy.hidden, weight, bias, scale=lazy.scale, softcap=lazy.softcap)

    def _top_name(self) -> str:
        if isinstance(self.temperature, Schedule):
            raise ValueError("a top-k is taken at one temperature: give CausalLM a number for it")
        return f"{_LOG_PROBS} {float(self.temperature)}"

    def _top(self, output: Any) -> TopK | None:
        if not (isinstance(output, dict) and _INDICES in output):
            return None
        if self._top_name() not in output:
            raise ValueError(
                f"teacher_outputs has {list(output)}, not {self._top_name()!r}: store them again"
            )
        return TopK(output[_INDICES], output[self._top_name()])

    def stored_outputs(
        self, output: Any, features: dict[str, Any], top_k: int | None
    ) -> dict[str, Tensor]:
        logits = self._logits(output, features, "teacher")
        if top_k is None:
            return {":logits": logits if isinstance(logits, Tensor) else logits.dense()}
        if not 0 < top_k <= self.classes:
            raise ValueError(f"top_k must be from 1 to the {self.classes} classes, not {top_k}")
        name = self._top_name()
        rows = logits if isinstance(logits, Tensor) else logits.hidden
        parts = []
        for part in rows.flatten(0, -2).split(_ROWS):
            dense = (
                part
                if isinstance(logits, Tensor)
                else dataclasses.replace(logits, hidden=part).dense()
            )
            parts.append((dense.float() / current(self.temperature)).log_softmax(-1).topk(top_k))
        values, indices = (
            torch.cat(x).unflatten(0, rows.shape[:-1]) for x in zip(*parts, strict=True)
        )
        return {f":{_INDICES}": indices.int(), f":{name}": values}
