"""The default defence on MNIST or Fashion-MNIST, at the L2 radius 1.58."""

import numpy as np
from common import arguments, show, timed
from sklearn.neighbors import KNeighborsClassifier

import pullback as pb
from pullback.evaluation.scorecard import Scorecard

if __name__ == "__main__":
    options = arguments(__doc__, name={"default": "mnist"}, steps={"type": int})
    with np.load(options.data / f"{options.name}.npz") as data:
        X, X_test = (data[name][:, None].astype(np.float32) / 255 for name in ("x_train", "x_test"))
        y, y_test = data["y_train"], data["y_test"]
    defense = pb.Defense(None, pb.manifolds.Atlas(steps=options.steps), 1.58, random_state=0)
    _, fit_time = timed(defense.fit, X, y)
    card = Scorecard(defense.certify(X_test), y_test)
    accuracy = {
        "Clean, %": 100 * card.right.mean(),
        "Certified, %": 100 * card.certified(1.58).mean(),
    }
    show([{**accuracy, "Fit, s": fit_time}], 2)

    neighbour = KNeighborsClassifier(1).fit(X.reshape(len(X), -1), y)
    _, theirs = timed(neighbour.predict, X_test[:2000].reshape(2000, -1))
    _, ours = timed(defense.predict, X_test[:2000])
    result = pb.evaluate(defense, X_test[:1000], y_test[:1000], random_state=0, effort=0.5)
    row = {
        "Robust on 1,000 rows, %": 100 * result.robust_accuracy,
        "Certified on those, %": 100 * result.certified_accuracy,
        "Predict, times 1-NN": theirs / ours,
    }
    show([row])
