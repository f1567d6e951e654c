"""A defence on MNIST, Fashion-MNIST or CIFAR-10, with pixels from 0 to 1."""

import numpy as np
from common import arguments, show, timed
from sklearn.neighbors import KNeighborsClassifier

import pullback as pb
from pullback.evaluation.scorecard import Scorecard

if __name__ == "__main__":
    options = arguments(
        __doc__,
        name={"default": "mnist"},
        epsilon={"type": float, "default": 1.58},
        charts={"type": int},
        dimension={"type": int},
        steps={"type": int},
        device={},
        **{"attack-rows": {"type": int, "default": 1000}},
    )
    with np.load(options.data / f"{options.name}.npz") as data:
        X, X_test = (data[name].astype(np.float32) / 255 for name in ("x_train", "x_test"))
        y, y_test = data["y_train"], data["y_test"]
    if X.ndim == 3:
        X, X_test = X[:, None], X_test[:, None]
    atlas = pb.manifolds.Atlas(options.charts, options.dimension, options.steps)
    defense = pb.Defense(None, atlas, options.epsilon, device=options.device, random_state=0)
    _, fit_time = timed(defense.fit, X, y)
    certificate, certify_time = timed(defense.certify, X_test)
    card = Scorecard(certificate, y_test)
    row = {
        "Clean, %": 100 * card.right.mean(),
        "Certified, %": 100 * card.certified(options.epsilon).mean(),
        "Whatever the flag, %": 100 * (card.right & (certificate.radius >= options.epsilon)).mean(),
    }
    show([row], 2)

    neighbour = KNeighborsClassifier(1).fit(X.reshape(len(X), -1), y)
    _, theirs = timed(neighbour.predict, X_test[:2000].reshape(2000, -1))
    _, ours = timed(defense.predict, X_test[:2000], repeats=2)
    row = {
        "Fit, s": fit_time,
        "Certify, rows a second": len(X_test) / certify_time,
        "Predict, rows a second": 2000 / ours,
        "Predict, times 1-NN": theirs / ours,
    }
    show([row])

    if n := options.attack_rows:
        # It raises an error if it breaks a certified row.
        result = pb.evaluate(defense, X_test[:n], y_test[:n], random_state=0, effort=0.5)
        row = {
            "Rows attacked": n,
            "Robust, %": 100 * result.robust_accuracy,
            "Certified, %": 100 * result.certified_accuracy,
            "Attack, s": result.seconds,
        }
        show([row])
