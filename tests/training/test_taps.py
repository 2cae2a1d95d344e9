"""Which tensor a tap means, and which of its axes is which."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

from kdkernels import Distiller, Tap, reference, terms
from tests.support import DEVICE, assert_near, signed
from tests.training.models import Function, Images, half_squares, images, one_term


def student_view(distiller, *inputs):
    return distiller.terms["it"].features(distiller.batch(*inputs))[0][0]


# With all sizes equal, only the operations show where the axes went.
SAME = 4
AXES = {
    "convolution": (lambda: nn.Conv1d(SAME, SAME, 1), lambda f, x: f(x), (0, 1, 2)),
    "linear": (lambda: nn.Linear(SAME, SAME), lambda f, x: x + f(x), (0, 2, 1)),
    "transposed": (lambda: nn.Conv1d(SAME, SAME, 1), lambda f, x: f(x).mT.relu(), (0, 2, 1)),
    "made sequence-first": (
        lambda: nn.Linear(SAME, SAME),
        lambda f, x: f(x.transpose(0, 1)),
        (1, 2, 0),
    ),
    "sequence-first attention": (
        lambda: nn.MultiheadAttention(SAME, 2),
        lambda f, x: f(x, x, x)[0],
        (1, 2, 0),
    ),
    "batch-first attention": (
        lambda: nn.MultiheadAttention(SAME, 2, batch_first=True),
        lambda f, x: f(x, x, x)[0],
        (0, 2, 1),
    ),
    "sequence-first LSTM": (lambda: nn.LSTM(SAME, SAME), lambda f, x: f(x)[0], (1, 2, 0)),
    "batch-first GRU": (
        lambda: nn.GRU(SAME, SAME, batch_first=True),
        lambda f, x: f(x)[0],
        (0, 2, 1),
    ),
    "channels last": (
        lambda: nn.Linear(SAME, SAME),
        lambda f, x: f(x[:, :, None] + x[:, None]),
        (0, 3, 1, 2),
    ),
    "channels back in second place": (
        lambda: nn.Linear(SAME, SAME),
        lambda f, x: f(x[:, :, None] + x[:, None]).permute(0, 3, 1, 2).contiguous(),
        (0, 1, 2, 3),
    ),
}


@pytest.mark.parametrize(("layer", "function", "order"), AXES.values(), ids=AXES)
def test_axes_follow_the_operations(layer, function, order):
    x = signed(SAME, SAME, SAME)
    distiller = one_term(
        lambda: Function(lambda m, x: function(m.f, x), f=layer()), terms.Gram(""), x
    )
    assert torch.equal(student_view(distiller, x), distiller.student(x).permute(order))


def test_three_axes_without_evidence_are_never_guessed():
    x = signed(2, 3, 4)
    with pytest.raises(ValueError, match=r"\(2, 3, 4\).*channel_dim=-1"):
        one_term(nn.Tanh, terms.Gram(""), x)
    said = one_term(nn.Tanh, terms.Gram(Tap("", channel_dim=0, batch_dim=-1)), x)
    assert torch.equal(student_view(said, x), x.tanh().permute(2, 0, 1))
    with pytest.raises(ValueError, match="not two axes"):
        one_term(nn.Tanh, terms.Gram("", channel_dim=0), x)


def patches(size, prefix):
    """Tokens that hold the picture's mean in each patch, after `prefix` others."""

    def forward(model, x):
        tokens = model.embed(x).flatten(2).mT
        return torch.cat([tokens.new_full((len(x), prefix, 1), 9), tokens], 1)

    model = Function(forward, embed=nn.Conv2d(1, 1, size, size, bias=False))
    nn.init.constant_(model.embed.weight, 1 / size**2)
    return model


@pytest.mark.parametrize("shape", [(16, 16), (16, 32), (32, 16)])
def test_patches_resize_as_a_picture_without_their_prefix(shape):
    example, x = signed(1, 1, 16, 32), signed(2, 1, *shape)
    these = {"it": terms.GaussianNLL("", channel_dim=-1)}
    distiller = Distiller(patches(2, 5), patches(4, 1), example_inputs=example, terms=these)
    grown = F.interpolate(F.avg_pool2d(x, 4), scale_factor=2, mode="bilinear")
    assert_near(distiller(x).loss, half_squares(grown, F.avg_pool2d(x, 2)))


def test_tokens_of_no_known_grid_need_the_users_word():
    def distil(student, teacher, **options):
        models = [Function(lambda m, x, n=n: m.f(x[:, :n]), f=nn.Embedding(20, 3)) for n in (17, 5)]
        term = terms.GaussianNLL({student: teacher}, **options)
        return Distiller(*models, example_inputs=ids, terms={"it": term})

    ids = torch.randint(20, (2, 17), device=DEVICE)
    with pytest.raises(ValueError, match=r"prefix_tokens= and grid=.*resize="):
        distil("", "")
    with pytest.raises(ValueError, match=r"5 tokens.*prefix_tokens="):
        distil(Tap("", grid=True), Tap("", grid=True))
    maps = distil(Tap("", prefix_tokens=1, grid=True), Tap("", prefix_tokens=1, grid=(2, 8)))
    s, t = (model(ids).mT for model in (maps.student, maps.teacher))
    grown = F.interpolate(s[..., 1:].view(2, 3, 2, 2), (2, 8), mode="bilinear")
    assert_near(maps(ids).loss, half_squares(grown, t[..., 1:].view(2, 3, 2, 8)))
    line = distil("", "", resize="interpolate")
    s, t = (model(ids).mT for model in (line.student, line.teacher))
    assert_near(line(ids).loss, half_squares(F.interpolate(s, 17, mode="linear"), t))


def test_a_pooled_map_meets_a_vector():
    student = nn.Sequential(nn.Conv2d(2, 3, 1), nn.AdaptiveAvgPool2d(1)).to(DEVICE)
    teacher, x = nn.Sequential(nn.Flatten(), nn.Linear(128, 3)).to(DEVICE), images()[0]
    distiller = Distiller(teacher, student, example_inputs=x, terms={"it": terms.GaussianNLL("1")})
    assert_near(distiller(x).loss, half_squares(student(x).flatten(1), teacher(x)))


def pyramid(container=list):
    def head(model, x):
        raw = container([model.conv(x), model.conv(x[..., ::2, ::2])])
        return raw if model.training else (torch.cat([each.flatten(2) for each in raw], 2), raw)

    return nn.Sequential(Function(head, conv=nn.Conv2d(2, 3, 1)))


@pytest.mark.parametrize(
    ("layers", "levels"),
    [
        ("0.conv", [0, 1]),
        (Tap("0.conv", call=-1), [1]),
        ({"0": "0:1"}, [0, 1]),
        ({"0:0": "0:1:0"}, [0]),
        ({"0:1": Tap("0.conv", call=1)}, [1]),
    ],
    ids=str,
)
def test_the_levels_of_a_pyramid(layers, levels):
    x = images()[0]
    distiller = one_term(pyramid, terms.GaussianNLL(layers), x)
    own, theirs = distiller.student(x), distiller.teacher(x)[1]
    want = sum(half_squares(own[k], theirs[k]) for k in levels)
    assert_near([distiller(x).loss, distiller.eval()(x).loss], [want, want])


@pytest.mark.parametrize(
    ("layers", "container", "message"),
    [
        ({"0:0": "0:1"}, list, r"\['0:0'\].*\['0:1:0', '0:1:1'\].*Tap\(call=\)"),
        ({"0": "0:1"}, tuple, "Name one, as in '0:0'"),
    ],
)
def test_levels_that_allow_two_readings(layers, container, message):
    with pytest.raises(ValueError, match=message):
        one_term(lambda: pyramid(container), terms.Gram(layers), images()[0])


def test_an_input_is_read_before_the_layer_changes_it():
    x = images()[0]
    distiller = one_term(lambda: Images(3), terms.Gram(Tap("relu", input=True, call=0)), x)
    assert torch.equal(student_view(distiller, x), distiller.student.layer1(x))


@pytest.mark.parametrize(
    "layers", [{"layer1": ["layer1", "layer2"]}, [("layer1",) * 2, ("layer1", "layer2")]]
)
def test_one_layer_against_two(layers):
    x = images()[0]
    distiller = one_term(lambda: Images(3), terms.Similarity(layers), x)
    batch = distiller.batch(x)
    own, theirs = batch.student_features["layer1"], list(batch.teacher_features.values())
    assert_near(distiller(x).loss, reference.similarity_loss([own, own], theirs))


def test_a_sequential_that_checkpointing_never_calls():
    def forward(model, x):
        return checkpoint_sequential(model.stage, 2, x, use_reentrant=False)

    def make():
        return Function(forward, stage=nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)))

    x = signed(2, 3)
    distiller = one_term(make, terms.GaussianNLL("stage"), x)
    assert_near(distiller(x).loss, half_squares(distiller.student(x), distiller.teacher(x)))


def test_a_sequential_is_not_its_last_layer_if_that_is_reused_or_it_has_a_hook():
    def reusing():
        return nn.Sequential(nn.Sequential(*[nn.Linear(3, 3)] * 2))

    x = signed(2, 3)
    reused = one_term(reusing, terms.Gram("0"), x)
    assert torch.equal(student_view(reused, x), reused.student(x))
    hooked = one_term(lambda: nn.Sequential(nn.Sequential(nn.Linear(3, 3))), terms.Gram("0"), x)
    hooked.student[0].register_forward_hook(lambda module, args, output: 2 * output)
    assert torch.equal(student_view(hooked, x), hooked.student(x))
