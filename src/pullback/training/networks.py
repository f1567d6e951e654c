"""The networks of the paper's experiments, and a small one for a CPU."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pullback.extras import require


def small_cnn(shape: Sequence[int], num_classes: int) -> nn.Module:
    """Build convolutions that halve images of `shape` down to 8 pixels, then two dense layers.

    Examples
    --------
    >>> small_cnn((1, 28, 28), 10)(torch.rand(2, 1, 28, 28)).shape
    torch.Size([2, 10])
    """
    channels, height, width = shape
    layers: list[nn.Module] = []
    while not layers or max(height, width) > 8:
        out = min(2 * channels, 128) if layers else 16
        layers += [nn.Conv2d(channels, out, 3, padding=1, bias=False), nn.BatchNorm2d(out)]
        layers += [nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        channels, height, width = out, -(-height // 2), -(-width // 2)
    dense = nn.Linear(channels * height * width, 128), nn.ReLU(), nn.Linear(128, num_classes)
    return nn.Sequential(*layers, nn.Flatten(), *dense)


def _activation(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.LeakyReLU(0.1, inplace=True))


class _Block(nn.Module):
    """A pre-activation residual block."""

    def __init__(self, channels: int, out: int, stride: int) -> None:
        super().__init__()
        self.before = _activation(channels)
        self.body = nn.Sequential(
            nn.Conv2d(channels, out, 3, stride, 1, bias=False),
            _activation(out),
            nn.Conv2d(out, out, 3, 1, 1, bias=False),
        )
        same = channels == out and stride == 1
        self.shortcut = None if same else nn.Conv2d(channels, out, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        active = self.before(x)
        return self.body(active) + (x if self.shortcut is None else self.shortcut(active))


def wide_resnet(shape: Sequence[int], num_classes: int) -> nn.Module:
    """Build WRN-28-2 (arXiv:1605.07146) for images of `shape`, channels first.

    Examples
    --------
    >>> sum(weight.numel() for weight in wide_resnet((3, 32, 32), 10).parameters())
    1467610
    """
    layers: list[nn.Module] = [nn.Conv2d(shape[0], 16, 3, padding=1, bias=False)]
    for channels, out, stride in (16, 32, 1), (32, 64, 2), (64, 128, 2):
        layers += [_Block(channels, out, stride), *(_Block(out, out, 1) for _ in range(3))]
    head = _activation(128), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, num_classes)
    return nn.Sequential(*layers, *head)


class Standardise(nn.Module):
    """Centre and scale each channel inside the model, so that attacks are in pixel units."""

    mean: Tensor
    spread: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("spread", torch.ones(channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        """Standardise images shaped (n, channels, height, width)."""
        return (x - self.mean) / self.spread


def image_classifier(
    name: str, shape: Sequence[int], num_classes: int, sample: Tensor | None = None
) -> nn.Module:
    """Build "cnn", "wrn-28-2" or "timm:NAME" behind a layer that standardises as `sample` needs.

    The weights that ``pullback train`` saves load into this, statistics included.
    """
    if name.startswith("timm:"):
        network = _from_timm(name.removeprefix("timm:"), shape[0], num_classes)
    elif name in ("cnn", "wrn-28-2"):
        network = (small_cnn if name == "cnn" else wide_resnet)(shape, num_classes)
    else:
        raise ValueError(f"network={name!r} must be 'cnn', 'wrn-28-2' or such as 'timm:resnet50'.")
    first = Standardise(shape[0])
    if sample is not None:
        spread, mean = torch.std_mean(sample, (0, 2, 3), correction=0)
        first.mean[:, 0, 0], first.spread[:, 0, 0] = mean, spread.where(spread > 0, 1)
    return nn.Sequential(first, network)


def _from_timm(name: str, channels: int, num_classes: int) -> nn.Module:
    timm = require("timm", "timm")
    if ":" in name or not timm.is_model(name):  # a prefix would have timm fetch a description
        raise ValueError(f"timm has no model {name!r}.")
    return timm.create_model(name, in_chans=channels, num_classes=num_classes)


class LinearPlusMLP(nn.Module):
    """An embedding that starts as the PCA of `sample`, whose rows are centred and of unit spread.

    Examples
    --------
    >>> sample = torch.tensor([[-0.6, -0.8], [0.6, 0.8]])
    >>> LinearPlusMLP(sample, 1)(sample).detach().abs().round(decimals=1)
    tensor([[1.],
            [1.]])
    """

    def __init__(self, sample: Tensor, n_components: int, width: int = 128) -> None:
        super().__init__()
        rows = sample.flatten(1)
        self.linear = nn.Linear(rows.shape[1], n_components, bias=False)
        first, last = nn.Linear(rows.shape[1], width), nn.Linear(width, n_components)
        self.mlp = nn.Sequential(first, nn.SiLU(), nn.Linear(width, width), nn.SiLU(), last)
        self.to(sample.device)
        axes = torch.linalg.svd(rows, full_matrices=False).Vh[:n_components]
        with torch.no_grad():
            self.linear.weight[: len(axes)] = axes
            first.weight.normal_(std=2.0)  # a row's length is 1 whatever its width
            last.weight.mul_(0.05)
            last.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        """Embed rows shaped (n_rows, ...)."""
        return self.linear(x.flatten(1)) + self.mlp(x.flatten(1))
