"""One of everything that has a state. `state_v1.pt` holds that of commit d152c54, format 1."""

import torch
from torch import nn

import kdkernels
from kdkernels import terms
from kdkernels.compat import repdistiller, zoo

PICTURES = torch.arange(128.0).sin().view(2, 4, 4, 4)


def modules():
    def network(width):
        layers = nn.Conv2d(4, width, 1), nn.Conv2d(width, width, 1), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(16 * width, 3))

    these = {
        "kd": terms.Logits(terms.Cosine(4, 10)),
        "vid": terms.VID("0", weight=terms.WarmupPlateau(warmup=1, patience=1)),
        "element": terms.VID("1", variance="element"),
        "factor": terms.VID("1", head="factor", hidden_channels=2),
        "fixed": terms.VID("1", variance="fixed"),
        "gram": terms.GramAttention(["0", "1"]),
    }
    distiller = kdkernels.Distiller(network(3), network(2), example_inputs=PICTURES, terms=these)
    return nn.ModuleDict(
        {
            "distiller": distiller,
            "vid": kdkernels.VIDLoss(4, 4, head=kdkernels.VariationalFactor(4, 4, 2)),
            "repdistiller": repdistiller.VIDLoss(4, 2, 4),
            "zoo": zoo.VID(4, 2, 4, 5.0),
        }
    )


@torch.no_grad()
def outputs(modules):
    out = modules["distiller"](PICTURES)
    others = {name: modules[name](PICTURES, PICTURES.cos()) for name in list(modules)[1:]}
    return {"loss": out.loss, "terms": out.terms, **others}
