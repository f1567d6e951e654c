"""The default flow and the atlas beside the first paper's recipe and normflows' Real NVP."""

import math
import time

import numpy as np
import torch
from common import Table, arguments, show, timed

import pullback as pb
from pullback.manifolds import Atlas, Curves, Flow, Task
from pullback.manifolds.base import make_generator
from pullback.topology import grid, region_betti, superlevel_set

SETS = "moons", "spirals", "circles"


def accuracy(options):
    """Projection error and topology through `Defense`, on each set and on rotated copies."""
    rows = []
    for name in SETS:
        for seed, degrees in enumerate((0, 50, 90)):
            cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
            turn, curves = np.array([[cos, sin], [-sin, cos]]), Curves(name)
            X, y = curves.draw(1000, seed)
            X, moved, origins = (p.numpy() @ turn for p in (X, *curves.offset_points(200, 0.2, 9)))
            flow, atlas = (
                pb.Defense(manifold=manifold, scale=None, random_state=seed).fit(X, y)
                for manifold in (Flow(), Atlas())
            )
            window = grid(X.min(0) - 0.6, X.max(0) + 0.6)
            unflagged = ~atlas.flag(window.reshape(-1, 2)).reshape(window.shape[:2])
            errors = [np.linalg.norm(d.transform(moved) - origins, axis=1) for d in (flow, atlas)]
            rows.append(
                {
                    "Set": f"{name}, {degrees}°",
                    "Flow error": errors[0].mean(),
                    "Atlas error": errors[1].mean(),
                    "Flow Betti": region_betti(
                        superlevel_set(flow.manifold_.log_density, 0.01, window)
                    ),
                    "Atlas Betti": region_betti(unflagged),
                }
            )
    show(rows, 3)


class Watch:
    """Record held-out likelihood against time, leaving out the time spent looking."""

    def __init__(self, log_density, test, every):
        self.log_density, self.test, self.every = log_density, test, every
        self.start, self.calls, self.times, self.values = time.perf_counter(), 0, [], []

    def __call__(self, done=None):
        self.calls += 1
        if self.calls % self.every == 0:
            self.times.append(time.perf_counter() - self.start)
            with torch.no_grad():
                self.values.append(float(self.log_density(self.test).mean()))
            self.start = time.perf_counter() - self.times[-1]

    def first(self, level):
        return next(
            (t for t, v in zip(self.times, self.values, strict=True) if v >= level), math.inf
        )


def watched(flow, X, y, test, every):
    watch = Watch(flow.log_density, test, every)
    flow.fit(X, y, Task(generator=make_generator(0), progress=watch))
    return watch


def normflows_watch(X, test, level, seconds):
    """Train normflows' Real NVP of the preset's size until it reaches `level`, or time is up."""
    import normflows as nf

    torch.manual_seed(0)
    layers = []
    for _ in range(8):
        net = nf.nets.MLP([1, 128, 128, 2], init_zeros=True)
        layers += [nf.flows.AffineCouplingBlock(net), nf.flows.Permute(2, mode="swap")]
    model = nf.NormalizingFlow(nf.distributions.DiagGaussian(2), layers)
    mean, spread = X.mean(0), X.std(0)
    x, optimiser = (
        ((X - mean) / spread).float(),
        torch.optim.Adam(model.parameters(), 1e-3, fused=True),
    )
    watch = Watch(
        lambda t: model.log_prob(((t - mean) / spread).float()) - spread.log().sum(), test, 100
    )
    while not watch.times or (watch.times[-1] < seconds and watch.values[-1] < level):
        optimiser.zero_grad()
        model.forward_kld(x[torch.randint(len(x), (200,))]).backward()
        optimiser.step()
        watch()
    return watch


def speed(options):
    """Time to the preset's best likelihood, and the time of a fit and of a projection."""
    rows = []
    Flow(steps=1).fit(*Curves("circles").draw(100, 0))  # imports are not part of any timing
    for name in options.sets:
        curves = Curves(name)
        (X, y), test = curves.draw(1250, 0), curves.draw(1000, 1)[0]
        preset, flow = Flow(preset="paper", steps=options.steps), Flow()
        slow, fast = watched(preset, X, y, test, 5), watched(flow, X, y, test, 1)
        best = max(slow.values)
        peer = normflows_watch(X, test, best, 4 * fast.times[-1])
        _, fit_time = timed(Flow().fit, X, y, random_state=0)
        moved, atlas = curves.offset_points(500, 0.2, 2)[0], Atlas().fit(X, y, random_state=0)
        seconds = [
            timed(m.project, moved, repeats=n)[1] for m, n in ((preset, 1), (flow, 3), (atlas, 9))
        ]
        reached = peer.first(best)
        rows.append(
            {
                "Set": name,
                "Preset's best": f"{best:.3f}",
                "Flow's last": f"{fast.values[-1]:.3f}",
                "Preset reaches it, s": slow.first(best),
                "normflows, s": reached if reached < math.inf else f"over {peer.times[-1]:.0f}",
                "Flow, s": fast.first(best),
                "Preset fit, s": slow.times[-1],
                "Flow fit, s": fit_time,
                "Flow projects, times": f"{seconds[0] / seconds[1]:,.0f}",
                "Atlas, times": f"{seconds[0] / seconds[2]:,.0f}",
            }
        )
        show(rows)


def tables(options):
    """Both manifolds on real tables."""
    rows = []
    for table in (Table.named(options.data, name) for name in ("pendigits", "satimage")):
        for manifold in (Flow(), Atlas()):
            defense = pb.Defense(None, manifold, table.epsilon, "standard", random_state=0)
            _, fit_time = timed(defense.fit, table.X, table.y)
            labels, seconds = timed(defense.predict, table.X_test)
            rows.append(
                {
                    "Table": table.name,
                    "Manifold": type(manifold).__name__,
                    "Clean, %": 100 * (labels == table.y_test).mean(),
                    "Flagged, %": 100 * defense.flag(table.X_test).mean(),
                    "Fit, s": fit_time,
                    "Rows a second": f"{len(labels) / seconds:,.0f}",
                }
            )
    show(rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, speed, tables)}
    options = arguments(
        __doc__,
        parts={"nargs": "*", "choices": parts, "default": list(parts)},
        sets={"nargs": "*", "choices": SETS, "default": SETS},
        steps={"type": int, "default": 30_000},
    )
    for part in options.parts:
        parts[part](options)
