"""Adversarial Mix-up in the loops that people write."""

import copy
import gc
import multiprocessing
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.testing import assert_close

from pullback.training import AdversarialMixup, CutMix, small_cnn
from pullback.training.augment import augment
from pullback.training.state import seeded


@pytest.fixture(autouse=True)
def _seed():
    with seeded(0):
        yield


def fixed():
    return torch.Generator().manual_seed(0)


def confident():
    """Two rows, and a model whose margin runs from 20 to -20 between them."""
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = 20 * torch.eye(2)
    return model, torch.eye(2), torch.tensor([0, 1])


@pytest.mark.parametrize("n", [33, 3, 1])
@pytest.mark.parametrize("settings", [{}, {"per_sample": False}, {"epsilon": 0.1}])
def test_every_row_is_kept_and_the_batch_is_unchanged(n, settings):
    x, y = torch.randn(n, 1, 8, 8, dtype=torch.float64), torch.arange(n)
    before = x.clone()
    mixed, soft = AdversarialMixup(small_cnn((1, 8, 8), 33).double(), 33, **settings)(x, y)
    assert x.equal(before)
    assert y.equal(torch.arange(n))
    assert not mixed.requires_grad
    assert_close(soft.sum(1), x.new_ones(n))
    # Each row has a class of its own, so the labels spell out the mixture.
    gap = mixed - (soft[:, :n] @ x.flatten(1)).view(x.shape)
    assert gap.abs().max().item() == pytest.approx(settings.get("epsilon", 0), abs=1e-9)


def test_label_forms():
    plain = AdversarialMixup(nn.Linear(4, 3), 3, n_iters=0)
    _, soft = plain(torch.randn(2, 4), torch.tensor([[1, 0, 1], [0, 1, 1]]), weight=0.25)
    assert soft[0].tolist() == [0.25, 0.75, 1]
    x, y = torch.randn(9, 4), torch.arange(9) % 3
    first, second = (AdversarialMixup(plain.model, 3, generator=fixed()) for _ in "ab")
    assert_close(first(x, y), second(x, one_hot(y)))
    plain.label_smoothing = 0.3
    assert plain(x, y, weight=1)[1][0].tolist() == pytest.approx([0.8, 0.1, 0.1])


@pytest.mark.parametrize(("setting", "first", "last"), [(1, 0.1, 0.01), (2, 0.01, 0.001)])
def test_the_papers_step_is_the_slope_of_its_formula(setting, first, last):
    model, x, y = nn.Linear(4, 2).double(), torch.randn(2, 4).double(), torch.tensor([0, 1])

    def loss(g):
        logits = model(g * x + (1 - g) * x.flip(0))
        return (g * cross_entropy(logits, y) + (1 - g) * cross_entropy(logits, y.flip(0))).item()

    slope = (loss(0.7 + 1e-6) - loss(0.7 - 1e-6)) / 2e-6
    mixup = AdversarialMixup.paper(model, 2, setting, total_steps=3)
    for xi in first, (first + last) / 2, last, last:
        assert mixup(x, y, weight=0.7)[1][0, 0].item() - 0.7 == pytest.approx(xi * slope, rel=1e-4)


def test_the_default_does_not_overshoot_where_the_raw_step_does():
    model, x, y = confident()

    def loss(mixup):
        mixed, soft = mixup(x, y, weight=0.95)
        return cross_entropy(model(mixed), soft)

    start = loss(AdversarialMixup(model, 2, n_iters=0))
    assert loss(AdversarialMixup.paper(model, 2, 1, total_steps=9)) < start
    assert loss(AdversarialMixup(model, 2)) > 2 * start


def test_the_third_row_is_the_steepest_and_rows_not_probed_borrow_their_class_gradient():
    # Only the first coordinate counts, and the last row alone differs in it.
    model, x, y = nn.Linear(9, 2, bias=False), torch.eye(9).roll(1, 1), torch.arange(9) // 8
    model.weight.data = torch.tensor([[0.0], [3.0]]) * torch.eye(9)[0]
    seen = []
    model.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].detach()))
    mixed, soft = AdversarialMixup(model, 2, xi=0)(x, y, weight=1)
    assert [len(rows) for rows in seen] == [5]
    # The mean distance counts each row's own, which is 0. Each label has odds sigmoid(3 x).
    weight = 0.3 * 8 / 9 * float((3 * seen[0][:, 0]).sigmoid().prod() ** (2 / 5))
    assert_close(mixed[:8], (1 - weight) * x[:8] + weight * x[8])
    assert_close(soft[:8], torch.tensor([[1 - weight, weight]] * 8))
    for settings in {"third_weight": 0}, {"monotone": True}, {"per_sample": False}:
        assert_close(AdversarialMixup(model, 2, xi=0, **settings)(x, y, weight=1)[0], x)


def test_epsilon_steps_uphill_from_one_pass_and_within_bounds():
    model, calls = nn.Linear(200, 2), []
    x, y = torch.rand(8, 200).round(), torch.zeros(8, dtype=torch.long)
    uphill = (model.weight[1] - model.weight[0]).sign()
    model.register_forward_hook(lambda *_: calls.append(1))
    plain = AdversarialMixup(model, 2, xi=0, epsilon=0.1)(x, y, weight=1)[0]
    bounded = AdversarialMixup(model, 2, epsilon=0.1, bounds=(0, 1))(x, y)[0]
    assert len(calls) == 2
    assert ((plain - x) * uphill).min() > 0.024
    assert (plain - x).abs().max() < 0.10001
    assert 0 <= bounded.min() <= bounded.max() <= 1


def test_bf16_autocast_keeps_the_weights_exact_and_the_model_trainable():
    model, x, y = small_cnn((1, 8, 8), 3), torch.randn(9, 1, 8, 8), torch.arange(9) % 3
    with torch.autocast("cpu", torch.bfloat16):
        mixed, soft = AdversarialMixup(model, 3)(x.bfloat16(), y)
        loss = cross_entropy(model(mixed), soft)
    loss.backward()
    assert (mixed.dtype, soft.dtype) == (torch.bfloat16, torch.float32)
    assert_close(soft.sum(1), torch.ones(9), atol=1e-6, rtol=0)
    assert soft.min() >= 0
    assert all(weight.grad is not None for weight in model.parameters())


def train_steps(model, x, y, count=3, **settings):
    mixup = AdversarialMixup(model, 3, generator=fixed(), **settings)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(count):
        mixed, soft = mixup(x, y)
        optimiser.zero_grad()
        cross_entropy(model(mixed), soft).backward()
        optimiser.step()


@pytest.mark.filterwarnings("ignore:.*jit.script")
@pytest.mark.parametrize("wrap", [partial(torch.compile, backend="aot_eager"), torch.jit.script])
def test_a_compiled_model_trains_alike(wrap):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
    twin, x, y = copy.deepcopy(model), torch.randn(12, 4), torch.arange(12) % 3
    train_steps(model, x, y)
    train_steps(wrap(twin), x, y)
    assert_close(twin.state_dict(), model.state_dict())
    assert twin[1].num_batches_tracked == 3


def ddp_worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    start = model[0].weight.detach().clone()
    x = torch.randn(6, 4) + rank
    shared = nn.parallel.DistributedDataParallel(model)
    train_steps(shared, x, torch.arange(6) % 3, count=2, n_iters=3)
    assert not model[0].weight.equal(start)
    torch.save([weight.detach() for weight in model.parameters()], folder / str(rank))
    # If DDP is the last to let go of the group, it waits for gloo's threads while holding the
    # GIL, which one of them may need.
    del shared
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.skipif(not os.path.exists("/sys/class/net/lo"), reason="needs Linux's loopback")
def test_two_ddp_processes_end_with_equal_weights(tmp_path):
    context = multiprocessing.get_context("spawn")
    workers = [context.Process(target=ddp_worker, args=(r, tmp_path), daemon=True) for r in (0, 1)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert_close(torch.load(tmp_path / "0"), torch.load(tmp_path / "1"), rtol=0, atol=0)


def test_the_state_carries_the_schedule_and_the_draws():
    model, x, y = confident()
    first, second = (AdversarialMixup.paper(model, 2, 2, 5, generator=fixed()) for _ in "ab")
    first(x, y)
    second.load_state_dict(first.state_dict())
    assert second.current_xi == first.current_xi < 0.01
    assert_close(first(x, y), second(x, y))


@pytest.mark.parametrize(
    ("settings", "x", "y", "words"),
    [
        ({}, torch.eye(2), torch.tensor([0, 2]), "y holds 0 to 2, but num_classes=2"),
        ({}, torch.eye(2), torch.tensor([0]), r"y has shape \(1,\)"),
        ({}, torch.eye(2).byte(), torch.tensor([0, 1]), "convert it to floats"),
        ({"alpha": 0}, None, None, "alpha=0 must be above 0"),
        ({"epsilon": 0.1, "n_iters": 0}, None, None, "needs a gradient"),
        ({"criterion": cross_entropy}, torch.eye(2), torch.tensor([0, 1]), "for each row"),
    ],
)
def test_bad_input(settings, x, y, words):
    with pytest.raises(ValueError, match=words):
        AdversarialMixup(nn.Linear(2, 2), 2, **settings)(x, y)


def test_cutmix_labels_are_the_areas():
    x = torch.eye(5).view(5, 5, 1, 1).repeat(1, 1, 9, 13)
    for _ in range(5):
        mixed, soft = CutMix(5)(x, torch.arange(5))
        assert_close(mixed.mean((2, 3)), soft)
    assert soft.max() < 1


def test_a_shift_is_a_crop_of_the_reflected_image():
    x = torch.rand(1, 2, 8, 16)
    padded = nn.functional.pad(x, (2, 2, 1, 1), "replicate")[0]
    crops = torch.stack([padded[:, i : i + 8, j : j + 16] for i in range(3) for j in range(5)])
    shifted = augment(x.repeat(200, 1, 1, 1), "shift")
    gaps, which = (shifted[:, None] - crops)[..., 1:-1].abs().flatten(2).amax(2).min(1)
    assert gaps.max() < 1e-5
    assert len(which.unique()) == 15


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("settings", [{}, {"epsilon": 0.1, "bounds": (0, 1)}])
def test_on_a_gpu(settings):
    model, x = small_cnn((3, 16, 16), 3).cuda(), torch.rand(12, 3, 16, 16, device="cuda")
    with torch.autocast("cuda"):
        train_steps(model, x, torch.arange(12, device="cuda") % 3, **settings)
    assert all(weight.isfinite().all() for weight in model.parameters())
