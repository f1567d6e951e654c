"""Defend a digit classifier with a VAE, with and without class awareness, and attack all three.

python examples/vae.py mnist.npz
"""

import argparse

import numpy as np
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy, cross_entropy, one_hot

import pullback as pb

LATENT, CLASSES = 12, 10


def mlp(inputs, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 256), nn.SiLU(), nn.Linear(256, outputs))


class Decoder(nn.Module):
    """From a latent, and a class if it is given one, to an image."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.layers = shape, mlp(LATENT + CLASSES, int(np.prod(shape)))

    def forward(self, z, y=None):
        label = z.new_zeros(len(z), CLASSES) if y is None else one_hot(y, CLASSES).to(z)
        return self.layers(torch.cat([z, label], 1)).sigmoid().view(-1, *self.shape)


def train(module, loss, n_rows, steps):
    optimiser = torch.optim.Adam(module.parameters(), 0.003)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for rows in torch.randint(n_rows, (steps, 128)):
        optimiser.zero_grad()
        loss(rows).backward()
        optimiser.step()
        schedule.step()


def train_vae(x, y, steps):
    """Return the decoder. With `y` as None it never sees a class."""
    encoder, decoder = mlp(x[0].numel(), 2 * LATENT), Decoder(x.shape[1:])

    def loss(rows):
        mean, log_variance = encoder(x[rows]).chunk(2, 1)
        z = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        made = decoder(z, None if y is None else y[rows])
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return (binary_cross_entropy(made, x[rows], reduction="sum") + divergence) / len(rows)

    train(nn.ModuleList([encoder, decoder]), loss, len(x), steps)
    return decoder


def main(path, steps, n_rows, epsilon, effort):
    with np.load(path) as data:
        x, x_test = (torch.tensor(data[name]) / 255 for name in ("x_train", "x_test"))
        y, y_test = (torch.tensor(data[name]).long() for name in ("y_train", "y_test"))
    classifier = mlp(x[0].numel(), CLASSES)
    train(classifier, lambda rows: cross_entropy(classifier(x[rows]), y[rows]), len(x), steps)

    models = {"Bare classifier": classifier}
    for name, labels in ("Class-ignorant VAE", None), ("Class-aware VAE", y):
        manifold = pb.manifolds.Generator(train_vae(x, labels, steps), LATENT, labels is not None)
        models[name] = pb.Defense(classifier, manifold, random_state=0).fit(x, y)

    print("| Model | Clean | Flagged | Stays right | Robust |\n|---|---|---|---|---|")
    attack = {"rules": pb.Rules(bounds=(0, 1)), "random_state": 0, "effort": effort}
    for name, model in models.items():
        result = pb.evaluate(model, x_test[:n_rows], y_test[:n_rows], epsilon, **attack)
        shares = (
            result.clean_accuracy,
            result.flag_rate or 0,
            result.accuracy_ignoring_flags,
            result.robust_accuracy,
        )
        print(f"| {name} | {' | '.join(f'{share:.0%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="an .npz file of x_train, y_train, x_test and y_test")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--rows", dest="n_rows", type=int, default=100)
    parser.add_argument("--epsilon", type=float, default=1.58)
    parser.add_argument("--effort", type=float, default=0.5)
    torch.manual_seed(0)
    main(**vars(parser.parse_args()))
