"""`pb.evaluate` beside ART and Foolbox, on bare models, broken defences and ours."""

import numpy as np
import torch
from baselines import train_mlp
from common import EPSILONS, Table, arguments, show, timed
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import nn

import pullback as pb
from pullback.manifolds import Curves, Flow

WIDE = -1e3, 1e3  # both libraries want bounds; these never bind


def standard(options, name, rows):
    table = Table.named(options.data, name)
    chosen = np.random.default_rng(0).permutation(len(table.y_test))[:rows]
    x, x_test = table.standardised(table.X), table.standardised(table.X_test[chosen])
    return x, torch.tensor(table.y), x_test, torch.tensor(table.y_test[chosen]), table.epsilon


def peers(module, x, y, epsilon):
    """Mark the rows that stay right under ART's PGD and APGD and Foolbox's DDN."""
    import foolbox
    from art.attacks.evasion import AutoProjectedGradientDescent, ProjectedGradientDescent
    from art.estimators.classification import PyTorchClassifier

    classes = module(x[:1]).shape[1]
    wrapped = PyTorchClassifier(
        module, nn.CrossEntropyLoss(), x.shape[1:], classes, device_type="cpu"
    )
    settings = {"norm": 2, "eps": epsilon, "batch_size": len(x), "verbose": False}
    one_hot = np.eye(classes, dtype=np.float32)[y]
    found = [
        torch.tensor(attack.generate(x.numpy(), one_hot))
        for attack in (
            ProjectedGradientDescent(wrapped, eps_step=epsilon / 10, **settings),
            AutoProjectedGradientDescent(wrapped, eps_step=epsilon / 3, **settings),
        )
    ]
    found.append(
        foolbox.attacks.DDNAttack()(
            foolbox.PyTorchModel(module.eval(), WIDE), x, y, epsilons=epsilon
        )[1]
    )
    within = (x + (rows - x).renorm(2, 0, epsilon * (1 - 1e-6)) for rows in (x, *found))
    return torch.stack([module(rows).argmax(1) == y for rows in within]).all(0).numpy()


def mlps(options):
    """Plain and PGD-trained MLPs, and the atlas's proof on the same rows."""
    rows = []
    for name in options.tables:
        x, y, x_test, y_test, epsilon = standard(options, name, 1000)
        defense = pb.Defense(epsilon=epsilon, scale=None, random_state=0).fit(x, y)
        models = {
            "plain MLP": train_mlp(x, y, 0, 0),
            "PGD-trained MLP": train_mlp(x, y, epsilon, 0),
            "atlas": defense,
        }
        for kind, model in models.items():
            ours = pb.evaluate(model, x_test, y_test, epsilon, random_state=0)
            module = defense.as_module() if model is defense else model
            standing, seconds = timed(peers, module, x_test, y_test, epsilon)
            proved = ours.certified is not None
            rows.append(
                {
                    "Table": name,
                    "Model": kind,
                    "Peers' worst, %": 100 * standing.mean(),
                    "Ours, %": 100 * ours.accuracy_ignoring_flags,
                    "Certified, %": 100 * ours.certified_accuracy if proved else "",
                    "Certified rows that peers broke": (ours.certified & ~standing).sum()
                    if proved
                    else "",
                    "Peers, s": seconds,
                    "Ours, s": ours.seconds,
                }
            )
    show(rows)


def trees(options):
    """Boosted trees against HopSkipJump, which gets only the first rows since it is slow."""
    from art.attacks.evasion import HopSkipJump
    from art.estimators.classification import SklearnClassifier

    rows = []
    for name in options.tables:
        *data, epsilon = standard(options, name, 300)
        x, y, x_test, y_test = (part.numpy() for part in data)
        model = HistGradientBoostingClassifier(random_state=0).fit(x, y)
        ours = pb.evaluate(model, x_test, y_test, epsilon, random_state=0)
        row = {
            "Table": name,
            "Ours on 300 rows, %": 100 * ours.robust_accuracy,
            "Ours, rows a second": 300 / ours.seconds,
        }
        if n := options.slow_rows:
            np.random.seed(0)  # noqa: NPY002, the only way to seed ART
            peer = HopSkipJump(
                SklearnClassifier(model, clip_values=(x.min(), x.max())), verbose=False
            )
            found, seconds = timed(peer.generate, x_test[:n])
            within = np.linalg.norm(found - x_test[:n], axis=1) <= epsilon
            standing = ours.right[:n] & ~(within & (model.predict(found) != y_test[:n]))
            row[f"Ours on {n}, %"] = 100 * ours.robust[:n].mean()
            row[f"HopSkipJump on {n}, %"] = 100 * standing.mean()
            row["Times its speed"] = 300 / ours.seconds / (n / seconds)
        rows.append(row)
    show(rows)


def broken(options):
    """Defences that only hide the gradient should fall to the bare model's figure."""
    rows = []
    for name in options.tables:
        x, y, x_test, y_test, epsilon = standard(options, name, 300)
        model = train_mlp(x, y, 0, 0).requires_grad_(False)
        basis = torch.linalg.svd(x, full_matrices=False).Vh[: -x.shape[1] // 8]
        wrappers = {
            "Bare": model,
            "Rounding": lambda v, model=model: model((20 * v).round() / 20),
            "Noise": lambda v, model=model: model(v + 0.05 * torch.randn_like(v)),
            "Saturated": lambda v, model=model: (1000 * model(v)).softmax(1),
            "Projection": lambda v, model=model, basis=basis: model(v @ basis.T @ basis),
            "Detached": lambda v, model=model, basis=basis: model((v @ basis.T @ basis).detach()),
        }
        results = {
            kind: pb.evaluate(f, x_test, y_test, epsilon, random_state=0)
            for kind, f in wrappers.items()
        }
        rows.append(
            {"Table": name} | {kind: 100 * r.robust_accuracy for kind, r in results.items()}
        )
    show(rows)


def flows(options):
    """What each manifold withstands on the moons, at the paper's offset of 0.2."""
    (X, y), test = Curves("moons").draw(1250, 0), Curves("moons").draw(100, 1)
    manifolds = {
        "Paper's recipe": Flow(preset="paper", steps=2000),
        "Flow": Flow(),
        "Atlas": None,
        "Ideal": Curves("moons"),
    }
    rows = []
    for name, manifold in manifolds.items():
        defense = pb.Defense(None, manifold, 0.2, None, random_state=0).fit(X, y)
        result = pb.evaluate(defense, *test, random_state=0, effort=0.15 if "Paper" in name else 1)
        shares = result.clean_accuracy, result.accuracy_ignoring_flags, result.robust_accuracy
        rows.append(
            {"Manifold": name}
            | {k: 100 * v for k, v in zip(("Clean", "Stays right", "Robust"), shares, strict=True)}
        )
    show(rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (mlps, trees, broken, flows)}
    options = arguments(
        __doc__,
        parts={"nargs": "*", "choices": parts, "default": list(parts)},
        tables={"nargs": "*", "choices": EPSILONS, "default": list(EPSILONS)},
        **{"slow-rows": {"type": int, "default": 30}},
    )
    for part in options.parts:
        parts[part](options)
