"""Similarity preservation: one Gram with the batch as rows, compared row by row."""

import triton
import triton.language as tl

from . import gram_direct, gram_plan, gram_tiles, launch, pairs, unit_distance
from .layout import Layout, constant, exact, varying


@triton.jit
def _symmetrise(program: tl.tensor, both: tl.tuple, t: pairs.Tensors, work: pairs.Work) -> None:
    """An entry of the Gram is in two rows, so the weights are the slopes plus their transpose."""
    _, _, i, j = gram_tiles.place(program, both[0])
    down = gram_tiles.span(i, both[0].TILE, both[0])[:, None]
    across = gram_tiles.span(j, both[0].TILE, both[0])[None, :]
    slopes, side, samples = work.sums + both[1], both[0].side, both[0].student.size[0]
    inside = (down < samples) & (across < samples)
    weights = tl.load(slopes + down * side + across, mask=inside, other=0.0)
    weights += tl.load(slopes + across * side + down, mask=inside, other=0.0)
    gram_tiles.store_square(gram_tiles.weights(0, both[0], work), i, j, weights, weights, both[0])


def _matrix(layout: Layout) -> gram_plan.Matrices:
    # A Gram does not depend on the order of its columns, so take them as they lie.
    return gram_plan.Matrices(layout, [0], [dim for dim in layout.order() if dim])


def _plan_layer(layer: pairs.Layer) -> pairs.Tasks:
    student, samples = _matrix(layer.student), layer.student.shape[0]
    gram, tiles, splits = gram_plan.plan_products(
        layer, student, _matrix(layer.teacher), False, True
    )
    assert gram.parts is not None
    square, start = gram.side**2, gram.parts.start
    rows = unit_distance.Plan(
        unit_distance.Source(start, varying(splits), varying(2 * square)),
        unit_distance.Source(start + square, varying(splits), varying(2 * square)),
        length=varying(samples),
        pitch=varying(gram.side),
        vectors=varying(samples),
        results=layer.sums.take(2 * samples),
        slopes=layer.sums.take(square) if layer.needs_grad else None,
        scale=exact(1 / samples**2),
        floor=exact(unit_distance.FLOOR.value),
        ADD_FLOOR=constant(False),
        SQUARED=constant(True),
    )
    gram = gram._replace(
        weights=layer.sums.take(square) if layer.needs_grad else None,
        shares=rows.vectors,
        results=rows.results,
        MIRROR_PARTS=constant(True),
    )
    forward = [
        gram_plan.task(layer, gram_direct.store_parts, tiles * splits, gram),
        launch.Task(unit_distance.compare, samples, rows),
    ]
    programs = gram_plan.output_tiles(student, gram)
    backward = [
        gram_plan.task(layer, _symmetrise, tiles, (gram, rows.slopes)),
        gram_plan.task(layer, gram_direct.gradient, programs, gram),
    ]
    return pairs.Tasks(forward, launch.plain_sum(rows.results, samples), backward)


class Call(pairs.Call):
    plan = pairs.planner(_plan_layer)
