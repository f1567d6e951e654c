"""The peers: an adversarially trained MLP, and randomized smoothing of it."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize


def train_mlp(x, y, epsilon, seed, steps=2500):
    """Train 2 x 256 on batches of 128, attacked by 5 PGD steps unless `epsilon` is 0."""
    torch.manual_seed(seed)
    layers = [nn.Linear(x.shape[1], 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(256, int(y.max()) + 1))
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for rows in torch.randint(len(x), (steps, 128)):
        batch, labels = x[rows], y[rows]
        change = _random_start(batch, epsilon)
        for _ in range(5 if epsilon else 0):
            loss = cross_entropy(model(batch + change.requires_grad_()), labels)
            change = _ascend(loss, change, epsilon / 2, epsilon)
        optimiser.zero_grad()
        cross_entropy(model(batch + change), labels).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def survives_pgd(model, x, y, epsilon, target=None, steps=50):
    """Mark the rows that stay right under PGD on the margin, untargeted by default."""
    right = model(x).argmax(1) == y
    change = _random_start(x, epsilon)
    for _ in range(steps):
        logits = model(x + change.requires_grad_())
        right &= logits.argmax(1) == y
        rival = logits.scatter(1, y[:, None], -torch.inf).amax(1)
        rival = rival if target is None else logits.gather(1, target[:, None])[:, 0]
        margin = rival - logits.gather(1, y[:, None])[:, 0]
        change = _ascend(margin.sum(), change, epsilon / 10, epsilon)
    return right


def survives_targeted_pgd(model, x, y, epsilon):
    """Mark the rows that stay right when each of the five likeliest classes is aimed at."""
    ranked = model(x).argsort(1, descending=True).T[1:6]
    return torch.stack([survives_pgd(model, x, y, epsilon, aim) for aim in [None, *ranked]]).all(0)


@torch.no_grad()
def smoothing_votes(model, x, sigma, draws=10_000):
    """Count the votes that randomized smoothing needs to certify each row."""
    noisy = (row + sigma * torch.randn(1000, len(row)) for row in x for _ in range(draws // 1000))
    return [model(batch).argmax(1).bincount() for batch in noisy]


def _random_start(x, epsilon):
    return normalize(torch.randn_like(x)) * epsilon * torch.rand(len(x), 1)


def _ascend(loss, change, size, epsilon):
    (gradient,) = torch.autograd.grad(loss, change)
    return (change.detach() + size * normalize(gradient, eps=1e-30)).renorm(2, 0, epsilon)
