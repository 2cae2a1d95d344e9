"""Small networks for the Distiller's tests."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from kdkernels import Distiller, terms
from tests.support import DEVICE, assert_near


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


class Function(nn.Module):
    """A model from a function of the model and its arguments, and any named layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.to(DEVICE)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def one_term(make, term, example, **options):
    """A Distiller between two models from `make`, with one term."""
    models = make().to(DEVICE), make().to(DEVICE)
    return Distiller(*models, example_inputs=example, terms={"it": term}, **options)


def half_squares(student, teacher):
    return (student - teacher).square().mean() / 2


def kd_rows(student, teacher, temperature=4, dim=-1):
    log_r, q = (student / temperature).log_softmax(dim), (teacher / temperature).softmax(dim)
    return temperature**2 * F.kl_div(log_r, q, reduction="none").sum(dim)


def assert_same_step(distiller, got, want, bound=1e-4):
    """The loss, and the gradient of all the parameters together."""
    trained = [each for each in distiller.parameters() if each.requires_grad]
    grads = [torch.autograd.grad(x, trained, materialize_grads=True) for x in (got, want)]
    got_grad, want_grad = (torch.cat([each.flatten() for each in x]) for x in grads)
    assert want_grad.any()
    assert_near([got, got_grad], [want, want_grad], bound)
