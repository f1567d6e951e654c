"""The radius is a proof, and it is not idle."""

import numpy as np
import pytest
import torch
from scipy.optimize import lsq_linear
from sklearn.ensemble import RandomForestClassifier
from torch.nn.functional import normalize

from pullback.certifiers.charts.gradient import boundary, boundary_in_box, radius_gradient
from pullback.certifiers.charts.subspace import Subspace
from pullback.core.atlas import ChartCertifier, Frame
from pullback.core.chart_proof import Freedom, Pairs, Prover
from pullback.core.charts import Charts
from pullback.manifolds import Atlas


def random_charts(seed, n, k, d, degenerate=False):
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    centres, widths = 2 * draw(n, d), draw(n, k).abs()
    tangents = torch.linalg.qr(draw(n, d, k)).Q.mT.contiguous()
    if degenerate:
        widths[0], widths[1] = 0, 1e3  # a point, and nearly a whole plane
        centres[3], tangents[3], widths[3] = centres[2], tangents[2], widths[2]  # twins, rivals
        tangents[5] = tangents[4]  # parallel rivals
    return Charts(centres, tangents, widths, torch.arange(n) % 3), 2 * draw(60, d)


@pytest.fixture(params=["torch", "numpy", "onnx"])
def prove(request, on_kind):
    """Return labels and radii as tensors, from one of the three kinds of array."""
    given = request.node.callspec.params
    if request.param == "onnx" and (given.get("seed", 2) != 2 or given.get("degenerate") is False):
        pytest.skip("a graph takes seconds to build, so it gets the hardest cases alone")

    def call(charts, x, box=None, movable=None):
        frame = Frame(np.zeros(x.shape[1]), None if box is None else box.numpy().copy())
        certifier = ChartCertifier(frame, charts.on_device(None), 1.0)
        given = [x.numpy(), *([] if movable is None else [movable.numpy().copy()])]
        found = on_kind(
            request.param, lambda x, *free: certifier.classify(x, Freedom(*free)), *given
        )
        return tuple(map(torch.tensor, found))

    return call


def in_box(charts, x, box):
    limits = () if box is None else (end - x for end in box)
    return Prover(charts.on_device(None))(x, Freedom(None, *limits))[1]


def ball(n, d, seed=0):
    """Points of the unit ball, most of them on its surface."""
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(n, d))
    lengths = np.minimum(3 * rng.random((n, 1)), 1)
    return points / np.linalg.norm(points, axis=1, keepdims=True) * lengths


def flipped(module, x, budget, rivals=4, steps=25):
    """Mark the rows whose label targeted PGD changes within each row's own budget."""
    logits = module(x)
    label, changed = logits.argmax(1, keepdim=True), torch.zeros(len(x), dtype=torch.bool)
    for target in logits.topk(rivals + 1).indices.T[1:]:
        change = torch.zeros_like(x)
        for step in range(steps + 1):
            logits = module(x + change.requires_grad_())
            changed |= logits.argmax(1) != label[:, 0]
            margin = logits.gather(1, target[:, None]) - logits.gather(1, label)
            (gradient,) = torch.autograd.grad(margin.sum(), change)
            change = change.detach() + budget[:, None] * (1 - step / steps) * normalize(gradient)
            change *= (budget / change.norm(dim=1).clamp(min=1e-30)).clamp(max=1)[:, None]
    return changed


def test_projection_agrees_with_bounded_least_squares():
    charts, x = random_charts(0, 4, 2, 5)
    distances = charts.squared_distances(x)
    for j in range(len(charts)):
        c, U, h = (
            part[j].numpy() for part in (charts.centres, charts.tangents, charts.half_widths)
        )
        residual = charts.locate(torch.full((len(x),), j), x)[0]
        for i in range(10):
            solved = lsq_linear(U.T, x[i].numpy() - c, (-h, h), method="bvls")
            assert distances[i, j] == pytest.approx(2 * solved.cost)
            np.testing.assert_allclose(residual[i], -solved.fun, atol=1e-9)


@pytest.mark.parametrize(
    ("tangents", "widths", "expected"),
    [
        ([[], []], [[], []], 1.0),  # two points: the bisector is at height 2
        ([[[1, 0]], [[1, 0]]], [[9], [9]], 1.0),  # two parallel lines: likewise
    ],
)
def test_radius_matches_closed_forms(prove, tangents, widths, expected):
    def tensor(values):
        return torch.tensor(values, dtype=torch.float64)

    tangents = tensor(tangents).reshape(2, len(widths[0]), 2)
    charts = Charts(tensor([[0, 0], [0, 4]]), tangents, tensor(widths), torch.arange(2))
    label, radius = prove(charts, tensor([[0.5, 1]]))
    assert label == 0
    assert expected - 1e-4 < radius < expected


@pytest.mark.parametrize("degenerate", [False, True])
@pytest.mark.parametrize(("k", "d"), [(0, 1), (1, 1), (0, 2), (1, 2), (2, 2), (1, 3), (2, 3)])
@pytest.mark.parametrize("seed", range(3))
def test_brute_force_finds_no_other_label_inside_the_radius(prove, seed, k, d, degenerate):
    charts, x = random_charts(seed, 9, k, d, degenerate)
    label, radius = prove(charts, x)
    assert radius.isfinite().all()
    proved = radius > 0
    assert proved.any() or k == d
    nearby = x[:, None] + radius[:, None, None] * torch.tensor(ball(1500, d))
    labels = charts.labels[charts.nearest(nearby.flatten(0, 1))].view(len(x), -1)
    assert (labels == label[:, None])[proved].all()


@pytest.mark.parametrize("seed", range(4))
def test_fixed_coordinates_widen_the_radius_and_it_still_holds(prove, seed):
    charts, x = random_charts(seed, 9, 2, 5)
    movable = (torch.arange(5) < 2).expand_as(x)
    label, radius = prove(charts, x, None, movable)
    assert radius.mean() > 1.2 * prove(charts, x)[1].mean()
    change = torch.tensor(np.pad(ball(1500, 2), ((0, 0), (0, 3))))
    nearby = x[:, None] + radius[:, None, None] * change
    labels = charts.labels[charts.nearest(nearby.flatten(0, 1))].view(len(x), -1)
    assert (labels == label[:, None]).all()


@pytest.mark.parametrize("seed", range(4))
def test_pruning_gives_the_least_radius_over_all_rivals(seed):
    charts, x = random_charts(seed, 60, 3, 8)
    prover = Prover(charts.on_device(None))
    winner, radius = prover(x)
    row, rival = (charts.labels[winner, None] != charts.labels).nonzero(as_tuple=True)
    slack = torch.zeros(len(row), dtype=torch.float64)
    each = prover.against(
        Pairs(x[row], charts.chosen(winner[row]), charts.chosen(rival), slack, Freedom()),
        slack + torch.inf,
    )
    least = torch.full_like(radius, torch.inf).scatter_reduce(0, row, each, "amin")
    torch.testing.assert_close(radius, least, atol=1e-7, rtol=0)
    assert (radius <= least).all()


@pytest.mark.parametrize("degenerate", [False, True])
@pytest.mark.parametrize(("k", "d"), [(0, 2), (1, 2), (1, 3), (2, 4)])
@pytest.mark.parametrize("seed", range(3))
def test_a_box_widens_the_radius_and_it_holds_for_every_clipped_input(
    prove, seed, k, d, degenerate
):
    charts, x = random_charts(seed, 9, k, d, degenerate)
    box = torch.tensor([[-1.0], [1.5]]).double().expand(2, d)
    x, movable = x.clamp(*box), (torch.arange(d) >= seed // 2).expand_as(x)
    label, radius = prove(charts, x, box, movable)
    assert radius.mean() >= prove(charts, x, None, movable)[1].mean()
    nearby = x[:, None] + radius[:, None, None] * torch.tensor(ball(1500, d)) * movable[0]
    labels = charts.labels[charts.nearest(nearby.flatten(0, 1).clamp(*box))].view(len(x), -1)
    assert (labels == label[:, None])[radius > 0].all()


def test_radius_along_the_wall_of_a_box():
    """Where y is at most 0.5, the bisector x + y = 2 is nearest to the origin at (1.5, 0.5)."""
    centres, box = torch.tensor([[[0, 0], [2, 2]], [[0, 0], [9, 0.5]]]).double()
    charts = Charts(centres, centres.new_zeros(2, 0, 2), centres.new_zeros(2, 0), torch.arange(2))
    assert np.hypot(1.5, 0.5) - 1e-3 < in_box(charts, centres[:1], box) < np.hypot(1.5, 0.5)


@pytest.mark.parametrize("boxed", [False, True])
def test_training_gradient_matches_finite_differences_of_the_radius(boxed):
    charts, x = random_charts(1, 2, 2, 6)
    middle = charts.centres.mean(0)
    box = torch.stack([middle - 0.3, middle + 0.3]) if boxed else None
    x = (middle + 0.3 * x).clamp(*box) if boxed else middle + 0.3 * x
    x = x[(charts.nearest(x) == 0) & (in_box(charts, x, box) < 0.3)]
    pair = torch.arange(2).repeat_interleave(len(x))
    found = (
        boundary_in_box(charts, x, pair, box, Subspace()) if boxed else boundary(charts, x, pair)
    )
    ours = radius_gradient(charts, pair, found, torch.ones(len(x)))
    spin = torch.randn(6, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    spin, h = spin - spin.T, 1e-5
    moves = [(spin[:2], 0 * spin, 0), (0, spin, 0), (0, 0 * spin, spin[:2, 2:4])]
    for (shift, turn, widen), gradient in zip(moves, ours, strict=True):
        moved = Charts(
            charts.centres + h * shift,
            charts.tangents @ torch.matrix_exp(h * turn),
            charts.half_widths * (1 + h * widen),
            charts.labels,
        )
        measured = (in_box(moved, x, box) - in_box(charts, x, box)).sum() / h
        direction = charts.tangents @ turn if turn.any() else shift + widen
        assert float((gradient * direction).sum()) == pytest.approx(
            float(measured), rel=0.05, abs=1e-3
        )


def test_attacks_fail_inside_the_radius_and_succeed_past_it(digits, digits_defense):
    x = torch.tensor(digits[2][:300])
    radius = torch.tensor(digits_defense.certify(x).radius)
    module = digits_defense.as_module()
    assert not flipped(module, x, radius * (1 - 1e-9)).any()
    assert flipped(module, x, 1.3 * radius).double().mean() >= 0.95


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 0), (np.float32, 1e4), (float, 1e12)])
def test_radius_holds_far_from_the_origin(quick, moons, dtype, offset):
    X = (moons[0] + offset).astype(dtype)
    defense = quick(scale=None).fit(X, moons[1])
    result = defense.certify(X[:150])
    assert np.median(result.radius) > 0.2
    nearby = (X[:150, None] + result.radius[:, None, None] * ball(800, 2)).astype(dtype)
    inside = np.linalg.norm(nearby.astype(float) - X[:150, None], axis=2) <= result.radius[:, None]
    labels = defense.predict(nearby.reshape(-1, 2)).reshape(150, -1)
    assert inside.mean() > 0.5
    assert (labels == result.label[:, None])[inside].all()


@pytest.mark.parametrize("purify", [True, False])
def test_a_forest_never_changes_label_unflagged(quick, moons, purify):
    X, y = moons
    noisy = np.where(np.random.default_rng(0).random(len(y)) < 0.3, 1 - y, y)
    forest = RandomForestClassifier(5, random_state=0).fit(X, noisy)
    defense = quick(forest, scale=None, purify=purify).fit(X, y)
    result = defense.certify(X[:100])
    assert result.disputed.any()
    assert (result.radius[result.disputed] == 0).all()
    nearby = X[:100, None] + result.radius[:, None, None] * ball(300, 2)
    there = defense.certify(nearby.reshape(-1, 2))
    changed = there.label != np.repeat(result.label, 300)
    assert changed.any() != purify
    assert there.flagged[changed].all()
    if purify:
        module = defense.as_module()(torch.tensor(nearby.reshape(-1, 2)))
        np.testing.assert_array_equal(module.argmax(1), there.label)
        np.testing.assert_array_equal(defense.predict_proba(X[:100]).argmax(1), result.label)


def test_radius_holds_through_warps_categories_and_gaps(quick, mixed):
    X, y = mixed
    defense = quick().fit(X, y)
    assert defense.scale_.knee[5] > 0
    result, codec = defense.certify(X), defense.guard_.codec
    cells, numeric = torch.tensor(codec.schema.cells(X)), codec.schema.numeric
    for direction in torch.tensor(ball(60, len(numeric))):
        scaled = defense.scale_.apply(cells)
        scaled[:, numeric] += torch.tensor(result.radius)[:, None] * direction
        moved = codec.schema.rows(defense.scale_.invert(scaled))
        np.testing.assert_array_equal(defense.predict(moved), result.label)


@pytest.mark.parametrize("dimension", [0, 1, 4])
def test_one_row_alone_gets_what_it_gets_in_a_batch(quick, mixed, digits, dimension):
    for X, y in mixed, (digits[0][:400], digits[1][:400]):
        defense = quick(manifold=Atlas(dimension=dimension, steps=50)).fit(X, y)
        batch, alone = defense.certify(X[:60]), [defense.certify(X[i : i + 1]) for i in range(60)]
        assert (batch.radius > 0).all()
        for name, atol in ("radius", 1e-7), ("distance", 1e-10), ("flagged", 0):
            found = np.concatenate([getattr(one, name) for one in alone])
            np.testing.assert_allclose(found, getattr(batch, name), atol=atol)
        assert [one.label[0] for one in alone] == batch.label.tolist()
        vectors = torch.tensor(defense.guard_.codec.vectors(X[:2]))
        points = (defense.manifold_.project(vectors[:n]).points[0] for n in (1, 2))
        torch.testing.assert_close(*points)


def test_large_charts_grouped_by_chart_give_each_rows_own_product():
    charts, x = random_charts(0, 7, 20, 210)
    index = torch.arange(len(x)) * 5 % 6
    t = charts.along(charts.chosen(index), x)
    torch.testing.assert_close(t, torch.einsum("nkd,nd->nk", charts.tangents[index], x))
    expected = torch.einsum("nkd,nk->nd", charts.tangents[index], t)
    torch.testing.assert_close(charts.combine(charts.chosen(index), t), expected)
