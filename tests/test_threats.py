"""No input that a threat allows within a radius gets another label, by enumeration."""

import itertools
import math
from fractions import Fraction

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import pullback as pb
from pullback.core.atlas import ChartCertifier, Frame
from pullback.core.bins import Bins
from pullback.core.charts import Charts
from pullback.core.codec import Codec
from pullback.core.mixture import Mixture
from pullback.core.schema import Schema
from pullback.core.threat import Threat

STEPS = np.arange(-1, 4.5, 0.5)  # the bins' edges are among them, and so are the limits
GRID = pd.DataFrame(
    itertools.product(STEPS, [*STEPS, np.nan], ["x", "y", "z"], [False, True]),
    columns=["a", "b", "kind", "flag"],
)
SCHEMA = Schema.infer(GRID)
CELLS = SCHEMA.cells(GRID)
UNITS = np.array([0.5, 2.0, 1.0, 1.0])
CODEC = Codec.fit(SCHEMA, CELLS, UNITS)
RULES = {
    "none": {},
    "bounds": {"bounds": {"a": (0, 2.5), "b": (None, 3)}},
    "frozen": {"frozen": ["b"]},
    "integer": {"integer": ["a"]},
    "one way": {"increase_only": ["a"], "decrease_only": ["b"]},
    "mutable": {"mutable": ["a", "kind", "flag"]},
    "max_change": {"max_change": {"a": (0, 1.5), "b": 1, "kind": ["x", "z"]}},
}
CLASHES = {"frozen", "max_change"}, {"mutable", "max_change"}
CASES = [[name] for name in RULES]
CASES += [list(p) for p in itertools.combinations(list(RULES)[1:], 2) if set(p) not in CLASHES]


def cost(settings, norm, row):
    """Price the change from `row` to every cell of the grid, without the product's own code."""
    limits = settings.get("max_change", {})
    named = settings.get("mutable", list(limits))
    parts = []
    for i, name in enumerate(GRID):
        old, new = row[i], CELLS[:, i]
        step, same = new - old, (new == old) | (np.isnan(new) & np.isnan(old))
        legal = ~np.isnan(step) & (name in named if named else name != "kind")
        legal &= name not in settings.get("frozen", ())
        low, high = settings.get("bounds", {}).get(name, (None, np.inf))
        legal &= (new >= min(-np.inf if low is None else low, old)) & (new <= max(high, old))
        legal &= (new % 1 == 0) | (name not in settings.get("integer", ())) | (old % 1 != 0)
        legal &= (step >= 0) | (name not in settings.get("increase_only", ()))
        legal &= (step <= 0) | (name not in settings.get("decrease_only", ()))
        size = np.ones(len(new)) if name == "kind" else abs(step) / UNITS[i]
        if name == "kind" and name in limits:
            legal &= new != 1
        elif name in limits:
            down, up = np.broadcast_to(limits[name], 2)
            with np.errstate(all="ignore"):
                share = abs(step) / np.where(step < 0, down, up)
            legal &= share < np.inf if norm == "limits" else share <= 1
            size = share if norm == "limits" else size
        parts.append(np.where(same, 0, np.where(legal, size, np.inf)))
    parts = np.array(parts)
    total = np.linalg.norm(parts, math.inf if norm == "limits" else norm, axis=0)
    return np.where(np.isinf(parts).any(0), np.inf, total)


def random_mixture(rng, n_classes=3, each=2):
    edges = np.array(
        [[0, 0.75, 1.5, 3], [0.5, 1, 2.25, np.inf], [np.inf] * 4, [0.5, *[np.inf] * 3]]
    )
    bins = Bins(edges, np.array([3, 2, 0, 1, 0]), SCHEMA)
    return Mixture(
        bins, rng.normal(size=(4, 6, n_classes * each)), rng.normal(size=(n_classes, each))
    )


def random_charts(rng):
    centres = CODEC.encode(CELLS[rng.integers(len(CELLS), size=6)]).vectors
    tangents = np.linalg.qr(rng.normal(size=(6, centres.shape[1], 1)))[0].mT.copy()
    charts = Charts(centres, tangents, rng.random((6, 1)), np.arange(6) % 3)
    return ChartCertifier(Frame(0 * centres[0], None), charts, 1.0, rng.normal(size=3))


def check(on_kind, kind, certifier, names, norm, rng, among=None):
    """Return each sampled row's radius, and its true distance from another label."""
    settings = {key: value for name in names for key, value in RULES[name].items()}
    is_relative = norm == "limits"
    threat = Threat(pb.Rules(**settings), 2 if is_relative else norm, 1.0, CODEC.scale, is_relative)
    labels = certifier.decide(CODEC.encode(CELLS), None)[0]
    some = rng.permutation(len(CELLS) if among is None else among)[:60]
    label, radius = on_kind(kind, lambda x: certifier.decide(CODEC.encode(x), threat), CELLS[some])
    np.testing.assert_array_equal(label, labels[some])
    nearest = np.array(
        [cost(settings, norm, CELLS[i])[labels != labels[i]].min(initial=np.inf) for i in some]
    )
    assert ((radius < nearest) | (radius == 0)).all()
    return radius, nearest


@pytest.mark.parametrize("make", [random_mixture, random_charts])
@pytest.mark.parametrize("names", CASES, ids="+".join)
def test_no_allowed_input_within_the_radius_has_another_label(on_kind, make, names):
    rng, proved = np.random.default_rng(CASES.index(names)), 0
    for norm in [2, 1, 0, math.inf] + ["limits"] * ("max_change" in names):
        for kind in "numpy", "torch":
            proved += (check(on_kind, kind, make(rng), names, norm, rng)[0] > 0).sum()
    assert proved > 100


@pytest.mark.parametrize(
    ("make", "norm"),
    [(random_mixture, 2), (random_mixture, 0), (random_charts, 0), (random_charts, "limits")],
)
def test_the_graph_is_sound_too(on_kind, make, norm):
    found = []
    for kind in "numpy", "onnx":
        rng = np.random.default_rng(0)
        found.append(check(on_kind, kind, make(rng), ["integer", "max_change"], norm, rng)[0])
    np.testing.assert_allclose(*found, rtol=0.02, atol=1e-9)


@pytest.mark.parametrize("norm", [0, math.inf, "limits"])
def test_one_piece_a_class_is_proved_exactly_at_the_closed_budget(on_kind, norm):
    rng = np.random.default_rng(1)
    RULES["whole"] = {
        "integer": ["a", "b"],
        "max_change": {"a": (1, 2), "b": 1, "kind": ["x", "z"]},
    }
    inner = np.flatnonzero(np.isin(CELLS[:, :2], [0, 1, 2]).all(1))  # whose reach the grid holds
    found = [
        check(on_kind, "numpy", random_mixture(rng, 2, 1), ["whole"], norm, rng, inner)
        for _ in range(5)
    ]
    radius, nearest = np.concatenate(found, axis=1)
    np.testing.assert_array_equal(radius >= 1, nearest > 1)
    assert 0.05 < (radius >= 1).mean() < 0.95


def test_no_scaling_rounds_a_value_across_an_edge():
    rows = np.array([[1.7e12], [1.7e12 + 10]])
    codec = Codec.fit(Schema.infer(rows), rows, [3.0])
    bins = Bins(np.array([[1.7e12 + 7]]), np.zeros(1, int), codec.schema)
    mixture = Mixture(bins, np.array([[[1.0, 0], [0, 1], [0, 0]]]), np.zeros((2, 1)))
    radius = mixture.decide(codec.encode(rows), Threat(pb.Rules(), 2, 1.0, codec.scale))[1]
    assert Fraction(radius[0]) < Fraction(7, 3)
    assert Fraction(radius[1]) < 1


@pytest.fixture(scope="module")
def traffic():
    """Attacks are short and young, and use two services. Only their age is hard to fake."""
    rng = np.random.default_rng(0)
    y = rng.random(4000) < 0.4
    X = pd.DataFrame(
        {
            "length": rng.poisson(np.where(y, 20, 45)),
            "age": np.where(rng.random(4000) < 0.05, np.nan, rng.normal(np.where(y, 0, 3))),
            "rank": rng.normal(np.where(y, 0, 1.0)),
            "service": np.where(
                y, rng.choice(["ftp", "ssh"], 4000), rng.choice(["http", "ssh"], 4000)
            ),
        }
    )
    y = np.where(y, "attack", "normal")
    return X[:2000], y[:2000], X[2000:], y[2000:]


PADDING = pb.Rules(
    max_change={"length": (0, 30), "service": True}, integer=["length"], attacked=["attack"]
)


@pytest.fixture(scope="module")
def padded(traffic):
    return pb.Defense(rules=PADDING, false_positive_rate=0.02, random_state=0).fit(*traffic[:2])


def test_the_operating_point_holds_and_the_attacker_gains_nothing(traffic, padded):
    X, y = traffic[2:]
    result, attacks = padded.certify(X), y == "attack"
    assert (padded.certifier_, padded.epsilon_) == ("mixture", 1)
    assert 0.005 < (result.label[~attacks] == "attack").mean() < 0.04
    proved = attacks & (result.label == "attack") & (result.radius >= 1)
    assert proved.sum() > 0.75 * attacks.sum()
    for more, service in itertools.product(range(31), ["ftp", "http", "ssh"]):
        moved = X[proved].assign(length=X["length"] + more, service=service)
        assert (padded.predict(moved) == "attack").all()


def test_rows_of_the_other_class_get_a_true_radius_too(traffic, padded):
    X, result = traffic[2], padded.certify(traffic[2])
    assert padded.guard_.certifier.trees.ways.any()
    rows = (result.label == "normal") & (result.radius > 0)
    assert rows.sum() > 500
    for share, service in itertools.product([0, 0.5, 1], ["ftp", "http", "ssh"]):
        more = np.floor(share * 30 * result.radius[rows])
        moved = X[rows].assign(length=X["length"][rows] + more, service=service)
        assert (padded.predict(moved) == "normal").all()


def test_no_radius_is_claimed_where_the_trees_columns_can_change(traffic, padded):
    rules = pb.Rules(max_change={"age": 0.01})
    result = pb.evaluate(padded, traffic[2][:20], traffic[3][:20], rules=rules, effort=0.1)
    assert result.certified_accuracy == 0 < result.robust_accuracy


def test_scores_and_probabilities_agree_with_the_label(traffic, padded):
    X, y = traffic[2:]
    label, shares = padded.predict(X), padded.predict_proba(X)
    np.testing.assert_array_equal(padded.classes_[shares.argmax(1)], label)
    np.testing.assert_array_equal(padded.decision_function(X) > 0, label == "normal")
    assert shares.max(1).mean() == pytest.approx((label == y).mean(), abs=0.025)


def test_the_attack_obeys_the_rules_and_meets_the_proof(traffic, padded):
    X, y = traffic[2][:150], traffic[3][:150]
    result = pb.evaluate(padded, X, y, random_state=0, effort=0.5)
    assert 0 <= result.robust_accuracy - result.certified_accuracy < 0.03
    bare = pb.evaluate(
        lambda rows: (rows["service"] == "ftp") * -2.0 + 1,
        X,
        y,
        rules=PADDING,
        random_state=0,
        effort=0.2,
    )
    assert not bare.robust[y == "attack"].any()
    for found in result.adversarial, bare.adversarial:
        assert (found["length"] - X["length"]).between(0, 30).all()
        assert found[y == "normal"].equals(X[y == "normal"])
        assert found[["age", "rank"]].equals(X[["age", "rank"]])


def test_the_file_the_command_and_the_graph_answer_alike(
    run, traffic, padded, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    X = traffic[2][:200].copy()
    X.loc[2000, "service"] = "never seen"
    expected = padded.certify(X)
    padded.save("d")
    X.to_parquet("rows.parquet")
    assert pb.load("d").rules.attacked == ["attack"]
    assert run("predict", "d", "rows.parquet", "--score", "--out", "p.csv")[0] == 0
    written = pd.read_csv("p.csv")
    np.testing.assert_allclose(written["score"], padded.decision_function(X))
    assert run("export", "d", "--out", "d.onnx")[0] == 0
    feed = {name: X[[name]].to_numpy(object if name == "service" else float) for name in X}
    graph = onnxruntime.InferenceSession("d.onnx").run(None, feed)
    for label, radius, flagged, *_ in written.to_numpy().T, graph:
        np.testing.assert_array_equal(label, expected.label)
        np.testing.assert_array_equal(flagged, expected.flagged)
        np.testing.assert_allclose(radius.astype(float), expected.radius, rtol=1e-9)


def test_harden_takes_the_threat_and_says_what_it_chose(run, traffic, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    traffic[0][:600].assign(y=traffic[1][:600]).to_csv("t.csv", index=False)
    (tmp_path / "r.toml").write_text('mutable = ["length", "service"]\nattacked = ["attack"]\n')
    options = "--rules r.toml --norm 0 --epsilon 1 --class-weight attack=2 --attack-rows 20"
    code, output, _ = run("harden", "t.csv", "--target", "y", "--out", "d", *options.split())
    assert (code, "The certifier is the mixture" in output) == (0, True)
    assert (pb.load("d").norm, pb.load("d").class_weight) == (0, {"attack": 2})


def test_a_mixture_of_many_classes_gives_gradients(digits):
    X, y = digits[0][:500], digits[1][:500] % 3
    defense = pb.Defense(norm="inf", epsilon=0.05, scale=None, random_state=0).fit(X, y)
    x = torch.tensor(digits[2][:100], requires_grad=True)
    logits = defense.as_module()(x)
    np.testing.assert_array_equal(logits.argmax(1), defense.predict(digits[2][:100]))
    assert (logits.argmax(1).numpy() == digits[3][:100] % 3).mean() > 0.8
    assert torch.autograd.grad((logits[:, 0] - logits[:, 1]).sum(), x)[0].norm(dim=1).min() > 0


def test_the_charts_gain_from_the_rules_and_keep_an_operating_point(quick, traffic):
    X, y, X_test, y_test = (
        part.drop(columns="service") if part.ndim == 2 else part for part in traffic
    )
    rules = pb.Rules(frozen=["age"], increase_only=["length", "rank"], attacked=["attack"])
    free, ruled = (
        quick(epsilon=1.0, rules=r, false_positive_rate=0.05).fit(X, y) for r in (None, rules)
    )
    assert ruled.certifier_ == "charts"
    assert (ruled.predict(X_test)[y_test == "normal"] == "attack").mean() == pytest.approx(
        0.05, abs=0.025
    )
    radii = [np.median(d.certify(X_test[y_test == "attack"]).radius) for d in (free, ruled)]
    assert radii[1] > 1.2 * radii[0]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"mutable": ["lenght"]}, "'lenght'.*is 'length' meant"),
        ({"attacked": ["atack"]}, "the class 'atack'"),
        ({"mutable": ["age"], "frozen": ["age"]}, "'age' is both mutable and frozen"),
        ({"mutable": ["age"], "max_change": {"rank": 1}}, "'rank' has a max_change, but"),
        ({"increase_only": ["age"], "decrease_only": ["age"]}, "'age' is both increase_only"),
        ({"increase_only": ["age"], "max_change": {"age": (1, 0)}}, "'age'.*lets it fall"),
        ({"bounds": {"age": (2, 1)}}, "'age' has a low bound above"),
        ({"max_change": {"age": (-1, 1)}}, "'age' must be a size"),
        ({"max_change": {"service": 3}}, "'service' must be True or"),
        ({"max_change": {"service": ["htp"]}}, "no category 'htp'"),
    ],
)
def test_faulty_rules_are_named(traffic, settings, words):
    with pytest.raises(ValueError, match=words):
        pb.Defense(rules=pb.Rules(**settings)).fit(*traffic[:2])


def test_a_misspelt_key_is_named(tmp_path):
    (tmp_path / "r.toml").write_text('mutible = ["a"]')
    with pytest.raises(ValueError, match=r"'mutible'.*is 'mutable' meant"):
        pb.Rules.read(tmp_path / "r.toml")
