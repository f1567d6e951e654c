"""Make a classifier hard to fool, with a certified radius for every row."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pullback import deployment, manifolds, topology, training
    from pullback.core.rules import Rules
    from pullback.defense import Certificate, Defense, load
    from pullback.embedding import ParametricEmbedding
    from pullback.evaluation import Evaluation, evaluate
    from pullback.models.model import Model

__version__ = "0.1.0"
__all__ = [
    "Certificate",
    "Defense",
    "Evaluation",
    "Model",
    "ParametricEmbedding",
    "Rules",
    "deployment",
    "evaluate",
    "load",
    "manifolds",
    "topology",
    "training",
]

# Names load on first use, so that the command can show its help without importing torch.
_HOMES = {
    "Certificate": "defense",
    "Defense": "defense",
    "load": "defense",
    "Evaluation": "evaluation",
    "Rules": "core.rules",
    "evaluate": "evaluation",
    "Model": "models.model",
    "ParametricEmbedding": "embedding",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"pullback.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"pullback.{name}")
    raise AttributeError(f"module 'pullback' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
