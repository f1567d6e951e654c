"""The stress of MDS on unseen rows, as a share of PCA's, with each kind of virtual point."""

import numpy as np
from common import Table, arguments, read, show, timed
from scipy.spatial.distance import pdist
from sklearn.datasets import make_classification
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

import pullback as pb
from pullback.training.trials import spread


def tables(data):
    """Yield a name, training rows and unseen rows."""
    X = make_classification(3000, 40, n_informative=10, random_state=0)[0]
    yield "make_classification", X[:2000], X[2000:]
    rows = read(data / "tables" / "nsl_kdd_train.csv.gz").X.select_dtypes("number").to_numpy(float)
    yield "NSL-KDD", np.log1p(rows[:-1000]), np.log1p(rows[-1000:])
    satimage = Table.named(data, "satimage")
    yield "satimage", satimage.X, satimage.X_test


def stress(model, X):
    return np.square(pdist(model.transform(X)) - pdist(X)).sum()


if __name__ == "__main__":
    options = arguments(__doc__, seeds={"type": int, "default": 3})
    lines = []
    for name, *parts in tables(options.data):
        X, unseen = map(StandardScaler().fit(parts[0]).transform, parts)
        line, baseline = {"Table": name, "Columns": X.shape[1]}, stress(PCA(2).fit(X), unseen)
        for virtual in "none", "random", "attack":
            fits = [
                timed(pb.ParametricEmbedding(virtual=virtual, random_state=seed).fit, X)
                for seed in range(options.seeds)
            ]
            shares = [stress(model, unseen) / baseline for model, _ in fits]
            line[virtual] = f"{spread(shares, '.3f')} ({min(t for _, t in fits):.1f} s)"
        lines.append(line)
    show(lines)
