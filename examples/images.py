"""Distil an image classifier with the VID recipe or the Gram recipe.

    python examples/images.py vid --data cifar100
    torchrun --nproc-per-node 4 examples/images.py gram --data path/to/folder

A folder has `train/<class>/` and `val/<class>/`. Run the same command again to resume. With
more --epochs, the schedules are those of the longer run from there on.
"""

import argparse
import itertools
import math
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import timm
import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets, models
from torchvision.transforms import v2
from tqdm import tqdm

from kdkernels import Distiller, terms

RANK = int(os.environ.get("RANK", 0))
DEVICE = torch.device(
    f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
)
STAGES = ["layer1", "layer2", "layer3", "layer4"]
MOBILENET_STAGES = ["features.3", "features.6", "features.13", "features.18"]
TEACHERS = {"vid": "resnet50.a1_in1k", "gram": "resnet34.a1_in1k"}


def recipe(
    options: argparse.Namespace, teacher: nn.Module, classes: int
) -> tuple[Distiller, torch.optim.Optimizer]:
    example = torch.zeros(1, 3, options.size, options.size)
    if options.recipe == "vid":
        student = models.resnet18(num_classes=classes).to(DEVICE)
        vid = terms.VID(STAGES, head="factor", weight=terms.WarmupPlateau(0.05))
        distiller = Distiller(
            teacher,
            student,
            example_inputs=example,
            terms={"task": terms.CrossEntropy(), "vid": vid},
        )
        return distiller, torch.optim.SGD(
            distiller.param_groups(0.1), momentum=0.9, weight_decay=5e-4
        )
    student = models.mobilenet_v2(num_classes=classes).to(DEVICE)
    gram = terms.Gram if options.plain_gram else terms.GramAttention
    mixture = {
        "task": terms.CrossEntropy(weight=0.1),
        "kd": terms.Logits(terms.Cosine(4, options.epochs), weight=0.9 * 0.3),
        "gram": gram(dict(zip(MOBILENET_STAGES, STAGES, strict=True)), weight=0.9 * 0.7),
    }
    distiller = Distiller(teacher, student, example_inputs=example, terms=mixture)
    return distiller, torch.optim.AdamW(distiller.param_groups(1e-4))


class Folder(datasets.ImageFolder):
    """Labels follow the classes of `train/`. Hidden files and folders are left out."""

    def __init__(self, root: Path, transform: Any) -> None:
        def is_image(name: str) -> bool:
            hidden = any(part.startswith(".") for part in Path(name).relative_to(root).parts)
            return datasets.folder.is_image_file(name) and not hidden

        super().__init__(root, transform, is_valid_file=is_image, allow_empty=True)
        if not self.samples:
            raise SystemExit(f"{root} has no images in folders named after their classes")

    def find_classes(self, directory: str | Path) -> tuple[list[str], dict[str, int]]:
        def names(folder: Path) -> list[str]:
            if not folder.is_dir():
                raise SystemExit(f"{folder} is no folder: --data needs train/ and val/ in it")
            return sorted(x.name for x in folder.glob("[!.]*") if x.is_dir())

        classes = names(Path(directory).with_name("train"))
        if unknown := set(names(Path(directory))) - set(classes):
            raise SystemExit(f"{directory} has classes that train/ lacks: {sorted(unknown)}")
        if not classes:
            raise SystemExit(f"{directory} has no folders named after classes")
        return classes, {name: k for k, name in enumerate(classes)}

    def check(self) -> None:
        """Decode every image now, so that none stops an epoch."""

        def is_broken(name: str) -> bool:
            try:
                with Image.open(name) as image:
                    image.draft("RGB", (32, 32))  # a JPEG then decodes several times as fast
                    image.load()
            except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
                return True
            return False

        names = [name for name, _ in self.samples]
        with ThreadPoolExecutor() as pool:
            verdicts = tqdm(pool.map(is_broken, names), "checking", len(names), leave=False)
            broken = list(itertools.compress(names, verdicts))
        if broken:
            raise SystemExit(f"remove the {len(broken)} unreadable images, such as {broken[:3]}")


def load(options: argparse.Namespace, train: bool) -> Any:
    size = options.size
    crop = (
        [v2.RandomResizedCrop(size, (0.5, 1)), v2.RandomHorizontalFlip()]
        if train
        else [v2.Resize(size), v2.CenterCrop(size)]
    )
    normalise = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    transform = v2.Compose([*crop, v2.ToImage(), v2.ToDtype(torch.float32, scale=True), normalise])
    if options.data in ("cifar10", "cifar100"):
        cifar = getattr(datasets, options.data.upper())
        data = cifar(options.out / "data", train, transform, download=True)
    else:
        data = Folder(Path(options.data).expanduser() / ("train" if train else "val"), transform)
        if RANK == 0:
            data.check()
    sampler: Any = (
        DistributedSampler(data, int(os.environ.get("WORLD_SIZE", 1)), RANK) if train else None
    )
    if train and len(sampler) < options.batch:
        raise SystemExit(f"each process has {len(sampler)} training images: lower --batch")
    return DataLoader(
        data, options.batch, sampler=sampler, drop_last=train, num_workers=options.workers
    )


def batches(loader: Any, label: str) -> Any:
    for images, labels in tqdm(loader, label, leave=False, disable=RANK > 0):
        yield images.to(DEVICE, non_blocking=True), labels.to(DEVICE, non_blocking=True)


def parallel(model: nn.Module) -> nn.Module:
    return DistributedDataParallel(model) if dist.is_initialized() else model


def fit_classifier(teacher: Any, loader: Any) -> None:
    """An ImageNet teacher has no logits for other classes: train its last layer for an epoch."""
    teacher.requires_grad_(False).eval()
    classifier = teacher.get_classifier().requires_grad_()
    model, optimizer = parallel(teacher), torch.optim.AdamW(classifier.parameters(), 1e-3)
    for images, labels in batches(loader, "teacher's classifier"):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()


def train_epoch(
    model: nn.Module, distiller: Distiller, optimizer: Any, loader: Any, epoch: int
) -> dict[str, float]:
    torch.manual_seed(1000 * epoch + RANK)  # so that a resumed run draws the same numbers
    loader.sampler.set_epoch(epoch)
    model.train()
    sums: dict[str, Tensor] = {}
    for images, labels in batches(loader, f"epoch {epoch + 1}"):
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
            out = model(images, labels=labels)
        out.loss.backward()
        distiller.clip_variance_gradients()
        optimizer.step()
        sums = {name: sums.get(name, 0) + value for name, value in out.terms.items()}
    return {name: total.item() / len(loader) for name, total in sums.items()}


@torch.no_grad()
def accuracy(student: nn.Module, loader: Any) -> float:
    student.eval()
    right = sum((student(x).argmax(1) == y).sum().item() for x, y in batches(loader, "validation"))
    return right / len(loader.dataset)


def save(state: Any, path: Path) -> None:
    """A kill leaves the old file or the new one, never a part of either."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def plot(history: list[dict[str, float]], path: Path) -> None:
    figure = Figure((3 * len(history[0]), 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(history[0])), history[0], strict=True):
        axes.plot(range(1, len(history) + 1), [epoch[name] for epoch in history], marker=".")
        axes.set(title=name, xlabel="epoch")
    figure.savefig(path)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("recipe", choices=TEACHERS)
    parser.add_argument("--data", default="cifar100", help="cifar10, cifar100 or a folder")
    parser.add_argument("--teacher", help="a ResNet of timm's, in place of the recipe's")
    parser.add_argument("--untrained-teacher", action="store_true", help="to try the script")
    parser.add_argument("--plain-gram", action="store_true", help="do not normalise the Grams")
    parser.add_argument("--out", type=Path, help="default: runs/<recipe>")
    for name, default in (("epochs", 100), ("batch", 64), ("size", 224), ("workers", 4)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    options.out = options.out or Path("runs", options.recipe)
    if min(options.epochs, options.batch - 1, options.size - 31, options.workers + 1) < 1:
        raise SystemExit("the least values are --epochs 1, --batch 2, --size 32 and --workers 0")
    if options.teacher and not timm.is_model(options.teacher):
        raise SystemExit(f"timm has no model {options.teacher!r}: give --teacher a ResNet's name")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=options.out).close()
    except OSError as error:
        raise SystemExit(f"--out must be a folder that can be written to: {error}") from None
    return options


def resume(checkpoint: Path, parts: dict[str, Any]) -> list[dict[str, float]]:
    """Return the history so far."""
    if not checkpoint.exists():
        return []
    state = torch.load(checkpoint, map_location=DEVICE)
    try:
        for key, part in parts.items():
            part.load_state_dict(state[key])
    except (RuntimeError, ValueError):
        raise SystemExit(f"{checkpoint} has other models or classes: choose a new --out") from None
    for schedule in parts["distiller"].modules():
        if isinstance(schedule, terms.Cosine):
            schedule.advance(None)  # --epochs may have changed
    return state["history"]


def main() -> None:
    options = parse()
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    if RANK > 0:
        dist.barrier()  # rank 0 downloads the data
    training, validation = load(options, train=True), load(options, train=False)
    if RANK == 0 and dist.is_initialized():
        dist.barrier()

    torch.manual_seed(0)
    classes, checkpoint = len(training.dataset.classes), options.out / "checkpoint.pt"
    name, pretrained = options.teacher or TEACHERS[options.recipe], not options.untrained_teacher
    teacher = timm.create_model(name, pretrained=pretrained, num_classes=classes).to(DEVICE)
    if options.recipe == "gram" and classes != 1000 and not checkpoint.exists():
        fit_classifier(teacher, training)
    distiller, optimizer = recipe(options, teacher, classes)
    rates = [group["lr"] for group in optimizer.param_groups]
    parts = {
        "distiller": distiller,
        "optimizer": optimizer,
        "classifier": teacher.get_classifier(),
    }
    history = resume(checkpoint, parts)

    model = parallel(distiller)
    for epoch in range(len(history), options.epochs):
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * (1 + math.cos(math.pi * epoch / options.epochs)) / 2
        means = train_epoch(model, distiller, optimizer, training, epoch)
        distiller.step(means["task"])
        if RANK == 0:
            history.append(means | {"accuracy": accuracy(distiller.student, validation)})
            print(
                f"epoch {epoch + 1}:",
                *(f"{k} {v:.4g}" for k, v in history[-1].items()),
                sep="  ",
                flush=True,
            )
            save(distiller.student.state_dict(), options.out / "student.pt")
            plot(history, options.out / "terms.png")
            save(
                {key: part.state_dict() for key, part in parts.items()} | {"history": history},
                checkpoint,
            )
    if dist.is_initialized():
        # If DDP is the last to hold the group, gloo can deadlock as the two are torn down.
        del model
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
