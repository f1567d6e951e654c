"""Models of where the data lies."""

from pullback.manifolds.atlas import Atlas
from pullback.manifolds.base import Manifold, Projection, Task

__all__ = ["Atlas", "Manifold", "Projection", "Task"]
