"""Trains a teacher on 5,000 images, then students on 100 of them, with each recipe."""

import statistics
from collections.abc import Callable, Sequence

import torch
from tabulate import tabulate
from torch import nn
from tqdm import tqdm

from ... import terms
from ...core import backends
from ...training.distiller import Distiller
from .. import accuracy
from . import fashion

LAYERS = ["layer2", "layer3", "layer4"]
BATCH = 50

Recipe = Callable[[], dict[str, terms.Term]]
RECIPES: dict[str, Recipe] = {
    "alone": dict,
    "VID": lambda: {"vid": terms.VID(LAYERS, weight=50)},
    "Gram attention": lambda: {"gram": terms.GramAttention(LAYERS, weight=10)},
    "KD": lambda: {"kd": terms.Logits(4)},
    "KD + VID": lambda: {"kd": terms.Logits(4), "vid": terms.VID(LAYERS, weight=50)},
}
VARIANCES: dict[str, Recipe] = {
    "VID, fixed variance": lambda: {"vid": terms.VID(LAYERS, weight=50, variance="fixed")},
    "VID, variance per element": lambda: {"vid": terms.VID(LAYERS, weight=50, variance="element")},
}


def run(
    device: torch.device, seeds: Sequence[int], teacher_steps: int, steps: int, variances: bool
) -> None:
    """Print the accuracies, and the kernels' errors on a real batch."""
    train, test = fashion.load("train", device), fashion.load("test", device)
    recipes = RECIPES | VARIANCES if variances else RECIPES
    scores: dict[str, list[float]] = {name: [] for name in recipes}
    trained = {}
    with tqdm(
        total=teacher_steps + steps * len(recipes) * len(seeds), unit="step", mininterval=1
    ) as bar:
        torch.manual_seed(0)
        bar.set_description("teacher")
        teacher = fashion.network(fashion.TEACHER_WIDTHS).to(device)
        _train(nn.Identity(), teacher, {}, train, teacher_steps, 0.02, bar)
        for seed in seeds:
            for name, recipe in recipes.items():
                torch.manual_seed(seed)
                bar.set_description(f"student, {name}")
                few = fashion.few_of_each_class(train, 10)
                student = fashion.network(fashion.STUDENT_WIDTHS).to(device)
                trained[name] = _train(teacher, student, recipe(), few, steps, 0.05, bar)
                scores[name].append(fashion.percent_right(student, test))

    rows = [("teacher", f"{fashion.percent_right(teacher, test):.1f}")]
    for name, percents in scores.items():
        spread = f" ± {statistics.stdev(percents):.1f}" if len(percents) > 1 else ""
        rows.append((f"student, {name}", f"{statistics.mean(percents):.1f}{spread}"))
    print(f"\n{tabulate(rows, ('model', 'test accuracy, %'), disable_numparse=True)}\n")
    if not backends.HAS_TRITON:
        print("Trained on the portable path. Triton is not installed, so no kernel has run.")
        return
    if device.type == "cuda":
        print(f"Trained on the Triton kernels, on {torch.cuda.get_device_name()}. On one batch:")
    else:
        print("No GPU: trained on the portable path. One batch through the kernels, interpreted:")
    _check_kernels(trained, test.images[:8])


def _train(
    teacher: nn.Module,
    student: nn.Module,
    extra: dict[str, terms.Term],
    data: fashion.Split,
    steps: int,
    lr: float,
    bar: tqdm,
) -> Distiller:
    all_terms = {"task": terms.CrossEntropy(), **extra}
    distiller = Distiller(teacher, student, example_inputs=data.images[:2], terms=all_terms)
    optimizer = torch.optim.AdamW(distiller.param_groups(lr), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        chosen = torch.randperm(len(data.labels), device=data.labels.device)[:BATCH]
        optimizer.zero_grad()
        distiller(data.images[chosen], labels=data.labels[chosen]).loss.backward()
        optimizer.step()
        schedule.step()
        bar.update()
    return distiller


@accuracy.full_precision()
def _check_kernels(trained: dict[str, Distiller], images: torch.Tensor) -> None:
    with torch.no_grad():
        vid, gram = trained["VID"].terms["vid"], trained["Gram attention"].terms["gram"]
        means, targets = vid.predictions(trained["VID"].batch(images))
        students, teachers, *_ = zip(
            *gram.aligned(trained["Gram attention"].batch(images)), strict=True
        )
        batch = trained["KD"].batch(images)
        logits = batch.student_logits, batch.teacher_logits
        raw_vars = [loss.raw_var.view(-1, 1, 1).clone() for loss in vid.losses]
    for tensor in (*means, *students, logits[0]):
        tensor.requires_grad_()
    with backends.backend("triton"):
        errors = {
            "vid_loss": accuracy.errors("vid_loss", means, raw_vars, targets, floor=vid.floor),
            "gram_attention_loss": accuracy.errors("gram_attention_loss", students, teachers),
            "kd_loss": accuracy.errors("kd_loss", *logits),
        }
    rows = [(name, *each) for name, each in errors.items()]
    print(f"\n{tabulate(rows, ('error against float64', 'loss', 'gradient'), floatfmt='.1e')}")
