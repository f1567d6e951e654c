"""Train an image classifier by a `Recipe`: in one process or several, and resumably."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from pullback.core.archive import prefixed, section
from pullback.files.images import Images, ImageSets
from pullback.training import checkpoint
from pullback.training.mixmatch import EMA
from pullback.training.networks import image_classifier
from pullback.training.recipe import Recipe
from pullback.training.state import seeded

_EVALUATION_BATCH = 250


def processes() -> tuple[int, int]:
    """Return this process's rank, and how many processes train together."""
    together = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if together else (0, 1)


@torch.no_grad()
def error_rates(model: nn.Module, images: Images, device: torch.device) -> tuple[float, float]:
    """Return the top-1 and top-5 error, from 0 to 1. The processes share the images out."""
    rank, world = processes()
    wrong = torch.zeros(2, device=device)
    for rows in torch.arange(len(images)).split(_EVALUATION_BATCH)[rank::world]:
        x, y = images.batch(rows, device)
        logits = model(x)
        hits = logits.topk(min(5, logits.shape[1])).indices == y[:, None]
        wrong += torch.stack([~hits[:, 0], ~hits.any(1)]).sum(1)
    if world > 1:
        dist.all_reduce(wrong)
    top1, top5 = wrong.tolist()
    return top1 / len(images), top5 / len(images)


@dataclass(eq=False)
class Trainer:
    """One run. `fit` returns the model of the epoch with the lowest validation error.

    All randomness follows from the recipe's seed and the epoch, so a resumed run on a CPU ends
    with the very weights of an unbroken one.

    Attributes
    ----------
    labelled, unlabelled, validation : the parts of the training images
    history : the loss and the validation errors of each finished epoch
    """

    recipe: Recipe
    data: ImageSets
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def __post_init__(self) -> None:
        recipe, world = self.recipe, processes()[1]
        parts = self.data.split(recipe.validation, recipe.labels, recipe.seed)
        self.labelled, self.unlabelled, self.validation = parts
        if recipe.batch_size % world:
            raise ValueError(f"batch_size={recipe.batch_size} must be a multiple of {world}.")
        if recipe.semi_supervised and not len(self.unlabelled):
            raise ValueError(f"{recipe.method} needs unlabelled images; add some, or set labels.")
        one_pass = math.ceil((len(self.labelled) + len(self.unlabelled)) / recipe.batch_size)
        self.steps = recipe.steps_per_epoch or one_pass
        sample = self.labelled.batch(torch.arange(min(len(self.labelled), 256)))[0]
        self._checksum = zlib.crc32(self.labelled.y.numpy().tobytes() + sample.numpy().tobytes())
        self.shape, n_classes = list(sample.shape[1:]), len(self.data.classes)
        with seeded(recipe.seed):
            self.model = image_classifier(recipe.network, self.shape, n_classes, sample)
        self.model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimiser = recipe.make_optimiser(self.model)
        self.average = EMA(self.model, recipe.ema) if recipe.ema else None
        self.history: list[dict[str, float]] = []
        self._best: checkpoint.State = {}

    @property
    def best(self) -> dict[str, float]:
        """The entry of `history` with the lowest validation error, and the latest among equals."""
        return min(reversed(self.history), key=lambda entry: entry["top1"])

    def fit(
        self, path: Path | None = None, report: Callable[[dict[str, float]], None] | None = None
    ) -> nn.Module:
        """Train from the checkpoint at `path` if there is one, and save there after each epoch."""
        if path is not None and path.exists():
            self._resume(path)
        rank, world = processes()
        shared = nn.parallel.DistributedDataParallel(self.model) if world > 1 else self.model
        judged = self.average.module if self.average else self.model
        for epoch in range(len(self.history), self.recipe.epochs):
            loss = self._train_epoch(shared.train(), epoch)
            if world > 1:  # each process has gathered BatchNorm statistics of its own
                for buffer in judged.buffers():
                    dist.broadcast(buffer, 0)
            top1, top5 = error_rates(judged.eval(), self.validation, self.device)
            self.history.append({"epoch": epoch + 1, "loss": loss, "top1": top1, "top5": top5})
            if self.best is self.history[-1]:
                self._best = {name: part.clone() for name, part in judged.state_dict().items()}
            if path is not None and rank == 0:
                self._save(path)
            if report is not None:
                report(self.history[-1])
        self.model.load_state_dict(self._best)
        return self.model.eval()

    def _train_epoch(self, model: nn.Module, epoch: int) -> float:
        recipe, (rank, world) = self.recipe, processes()
        first, total = epoch * self.steps, recipe.epochs * self.steps
        loss_of = recipe.make_loss(model, len(self.data.classes), first, total)
        rng = np.random.default_rng([recipe.seed, epoch])
        sources = [self.labelled, self.unlabelled][: 1 + recipe.semi_supervised]
        batches = zip(*(self._batches(images, rng) for images in sources), strict=True)
        running = torch.zeros((), device=self.device)
        with seeded(int(rng.integers(2**31)) + rank, self.device):
            for step, (labelled, *others) in enumerate(batches, first):
                for group in self.optimiser.param_groups:
                    group["lr"] = recipe.rate(step / total)
                with torch.autocast(self.device.type, torch.bfloat16, recipe.bf16):
                    loss = loss_of(*labelled, *(x for x, _ in others))
                self.optimiser.zero_grad()
                loss.backward()
                self.optimiser.step()
                if self.average:
                    self.average.update(self.model)
                running += loss.detach()
        if world > 1:
            dist.all_reduce(running)
        if not running.isfinite():
            raise FloatingPointError(f"epoch {epoch + 1} diverged; lower the learning rate.")
        return float(running) / (self.steps * world)

    def _batches(self, images: Images, rng: np.random.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield this process's part of each full batch, from as many shuffles as that takes."""
        (rank, world), needed = processes(), self.steps * self.recipe.batch_size
        shuffles = [rng.permutation(len(images)) for _ in range(math.ceil(needed / len(images)))]
        order = torch.from_numpy(np.concatenate(shuffles)[:needed]).view(self.steps, -1)
        return (images.batch(rows, self.device) for rows in order[:, rank::world])

    def _identity(self) -> dict[str, Any]:
        """Describe what a checkpoint must share with this run, as it comes back from JSON."""
        data = [len(self.labelled), len(self.unlabelled), self._checksum, self.data.classes]
        return json.loads(json.dumps({**asdict(self.recipe), "data": data}))

    def _save(self, path: Path) -> None:
        tensors = prefixed(self.model.state_dict(), "model") | prefixed(self._best, "best")
        tensors |= prefixed(checkpoint.optimiser_state(self.optimiser), "optimiser")
        tensors |= prefixed(self.average.state_dict() if self.average else {}, "average")
        description = {"version": 2, "run": self._identity(), "history": self.history}
        checkpoint.write(path, tensors, description)

    def _resume(self, path: Path) -> None:
        tensors, description = checkpoint.read(path)
        for name, value in self._identity().items():
            recorded = description.get("run", {}).get(name)
            if value not in (recorded, description.get("also", {}).get(name, recorded)):
                raise ValueError(
                    f"{path}: is from a run that differs in {name}; delete it, or write elsewhere."
                )
        try:
            self.model.load_state_dict(section(tensors, "model"))
            checkpoint.load_optimiser(self.optimiser, section(tensors, "optimiser"))
            if self.average:
                self.average.load_state_dict(section(tensors, "average"))
            self._best, self.history = section(tensors, "best"), description["history"]
        except (RuntimeError, KeyError):
            raise ValueError(f"{path}: does not hold this network's state.") from None
