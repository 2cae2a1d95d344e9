"""Small networks for the Distiller's tests."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from kdkernels import terms
from tests.support import DEVICE


class Images(nn.Module):
    def __init__(self, width, stride=1, norm=True):
        super().__init__()
        self.layer1 = nn.Conv2d(2, width, 3, stride, 1)
        self.relu = nn.ReLU(inplace=True)
        self.layer2 = nn.Sequential(
            nn.Conv2d(width, 2 * width, 3, 2, 1), nn.BatchNorm2d(2 * width) if norm else nn.Tanh()
        )
        self.drop, self.fc = nn.Dropout(0.2 * norm), nn.Linear(2 * width, 5)
        self.unused = nn.Identity()
        self.reentrant = None
        self.to(DEVICE)

    def forward(self, x):
        x = self.relu(self.layer1(x))
        x = (
            self.layer2(x)
            if self.reentrant is None
            else checkpoint(self.layer2, x, use_reentrant=self.reentrant)
        )
        return self.fc(self.drop(self.relu(x.clone()).mean((2, 3))))


class Tokens(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.mix, self.out = (
            nn.Embedding(11, width),
            nn.Linear(width, width),
            nn.Linear(width, 11),
        )
        self.to(DEVICE)

    def forward(self, input_ids, attention_mask=None):
        return {"logits": self.out(self.mix(self.embed(input_ids)).tanh())}


def images(count=4):
    return torch.randn(count, 2, 8, 8).to(DEVICE), torch.randint(5, (count,)).to(DEVICE)


def every_term():
    both = ["layer1", "layer2"]
    return {
        "task": terms.CrossEntropy(),
        "kd": terms.Logits(terms.Cosine(4, 10), weight=0.3),
        "vid": terms.VID(both, weight=terms.WarmupPlateau(warmup=2, patience=1)),
        "factor": terms.VID("layer2", head="factor", hidden_channels=4),
        "gram": terms.Gram(both),
        "attention": terms.GramAttention({"layer2": "layer1"}),
        "at": terms.AttentionTransfer(both, resize="pool"),
        "nst": terms.NST("layer2"),
        "sp": terms.Similarity(both),
        "patch": terms.PatchGram(both),
        "fsp": terms.FSP(both),
        "hint": terms.GaussianNLL("layer2", weight=0),
    }
