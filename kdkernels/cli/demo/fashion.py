"""The demo's data and networks."""

from collections import OrderedDict
from importlib import resources
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

TEACHER_WIDTHS, STUDENT_WIDTHS = (16, 32, 64, 56), (8, 16, 16, 16)


class Split(NamedTuple):
    images: Tensor
    labels: Tensor


def load(split: str, device: torch.device) -> Split:
    path = resources.files(__package__) / "data" / "fashion_subset.npz"
    with path.open("rb") as file, np.load(file) as arrays:
        images, labels = (torch.from_numpy(arrays[f"{split}_{x}"]) for x in Split._fields)
    return Split(((images[:, None] / 255 - 0.286) / 0.353).to(device), labels.to(device))


def few_of_each_class(data: Split, count: int) -> Split:
    order = torch.randperm(len(data.labels)).to(data.labels.device)
    chosen = torch.cat([order[data.labels[order] == label][:count] for label in range(10)])
    return Split(data.images[chosen], data.labels[chosen])


def network(widths: tuple[int, ...]) -> nn.Module:
    """`layer1` to `layer4` give maps of 28, 14, 7 and 7 pixels a side."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for k, (inputs, outputs) in enumerate(zip((1, *widths), widths, strict=False)):
        convolution = nn.Conv2d(inputs, outputs, 3, 2 if k in (1, 2) else 1, 1, bias=False)
        layers[f"layer{k + 1}"] = nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())
    layers["head"] = nn.Sequential(nn.AvgPool2d(3, 2), nn.Flatten(), nn.Linear(9 * widths[-1], 10))
    return nn.Sequential(layers).to(memory_format=torch.channels_last)


@torch.no_grad()
def percent_right(model: nn.Module, data: Split) -> float:
    return 100 * (model.eval()(data.images).argmax(1) == data.labels).float().mean().item()
