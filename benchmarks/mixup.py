"""The cost of a training step with adversarial Mix-up, beside plain Mix-up's."""

import time

import numpy as np
import torch
from common import arguments, show
from torch.nn.functional import cross_entropy

from pullback.files.images import read_images
from pullback.training import AdversarialMixup, image_classifier
from pullback.training.state import seeded


def full_backward(model):
    """The authors' way: attack with backward(), which fills every weight's gradient too."""

    def mix(x, y):
        gamma = torch.tensor(0.8, device=x.device, requires_grad=True)
        other = torch.randperm(len(x), device=x.device)
        logits = model(gamma * x + (1 - gamma) * x[other])
        loss = gamma * cross_entropy(logits, y) + (1 - gamma) * cross_entropy(logits, y[other])
        loss.backward()
        gamma = (gamma + 0.01 * gamma.grad).detach().clamp(0, 1)
        soft = torch.nn.functional.one_hot(y, 10)
        return gamma * x + (1 - gamma) * x[other], gamma * soft + (1 - gamma) * soft[other]

    return mix


def costs(network, x, y, rounds):
    """Time the methods in turn, so that a change in the machine's load falls on all alike."""
    model = image_classifier(network, x.shape[1:], 10, x.cpu())
    model.to(x.device, memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True)
    methods = {
        "Mix-up": AdversarialMixup(model, 10, n_iters=0, per_sample=False),
        "Default": AdversarialMixup(model, 10),
        "Paper's step": AdversarialMixup.paper(model, 10, 2, rounds),
        "Epsilon 0.05": AdversarialMixup(model, 10, epsilon=0.05, bounds=(0, 1)),
        "Full second backward": full_backward(model),
    }
    seconds = np.empty((rounds + 2, len(methods)))
    for row in seconds:
        for column, mix in enumerate(methods.values()):
            start = time.perf_counter()
            mixed, soft = mix(x, y)
            optimiser.zero_grad()
            loss = cross_entropy(model(mixed), soft)
            loss.backward()
            optimiser.step()
            loss.item()  # waits for an accelerator
            row[column] = time.perf_counter() - start
    ratios = np.median(seconds[2:] / seconds[2:, :1], 0)
    found = {"Network": network, "Mix-up, ms": 1000 * np.median(seconds[2:, 0])}
    return found | dict(zip(list(methods)[1:], ratios[1:], strict=True))


if __name__ == "__main__":
    options = arguments(__doc__, device={"default": "cpu"})
    images = read_images(options.data / "fashion_mnist.npz").train
    batch = images.batch(torch.arange(64), options.device)
    with seeded(0):
        show([costs("cnn", *batch, rounds=100), costs("wrn-28-2", *batch, rounds=10)], digits=2)
