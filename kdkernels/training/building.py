"""The example run: settles every term's taps, before any term creates its layers."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence

from torch import nn

from .schedules import Schedule
from .stored import StoredExample
from .taps.example import Example
from .taps.wiring import Wiring
from .teacher import Teacher
from .terms.base import Batch, TeacherExample, Term
from .terms.language import CausalLM
from .undisturbed import sample


def unused(terms: Mapping[str, Term]) -> dict[str, Term]:
    """A term that has been built already is copied, with its schedules back at their start."""
    found: dict[str, Term] = {}
    copies: dict[int, object] = {}  # so that terms that shared a schedule still do
    for name, term in terms.items():
        twice = any(term is other for other in found.values())
        found[name] = (
            copy.deepcopy(term, {} if twice else copies)
            if twice or term.starts is not None
            else term
        )
        for schedule, state in zip(_schedules(found[name]), term.starts or (), strict=False):
            schedule.load_state_dict(state)
    return found


def mark_used(terms: Sequence[Term]) -> None:
    for term in terms:
        term.starts = [copy.deepcopy(each.state_dict()) for each in _schedules(term)]


def _schedules(term: Term) -> list[Schedule]:
    return [each for each in term.modules() if isinstance(each, Schedule)]


def settle(
    terms: Sequence[Term],
    student: nn.Module,
    wiring: Wiring,
    teacher: Teacher | StoredExample,
    example: Callable[[], Batch],
) -> None:
    """Leaves the student in the mode whose outputs the terms were settled on."""

    def run_student() -> Example:
        return Example(student, wiring, example().student_given)

    student.eval()  # batch norm cannot train on an example of one sample
    own = run_student()
    theirs: TeacherExample = teacher if isinstance(teacher, StoredExample) else own
    if isinstance(teacher, Teacher) and any(term.uses_teacher for term in terms):
        given = teacher.fitted(example().teacher_given, sample(student).dtype)
        theirs = run = Example(teacher.model.eval(), teacher.wiring, given)
        if any(each.requires_grad for each in run.trace.used & set(student.parameters())):
            raise ValueError(
                "the teacher uses parameters that the student trains: pass a copy.deepcopy"
            )

    def settle_on(own: Example) -> None:
        for term in terms:
            term.settle(own, theirs)
        pairs = [pair for term in terms for pair in term.tapped]
        wiring.read(layer.source for layer, _ in pairs)
        unread = all(x.reads_only_taps or isinstance(x, CausalLM) for x in terms)
        wiring.skip(own.last_layer if unread else None)
        if isinstance(teacher, Teacher) and isinstance(theirs, Example):
            teacher.wiring.read(layer.source for _, layer in pairs)
            teacher.wiring.skip(theirs.last_layer)

    # Training mode may have side effects, so it runs only where the outputs may differ in it.
    with contextlib.suppress(ValueError, RuntimeError):
        if not own.has_containers():
            return settle_on(own)
    for module in student.train().modules():
        module.training = module.training and not hasattr(module, "running_mean")
    try:
        own = run_student()
    except Exception:  # a detector trains only with targets, which the example need not have
        student.eval()
    settle_on(own)
