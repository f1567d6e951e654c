"""Models of where the data lies."""

from pullback.manifolds.atlas import Atlas
from pullback.manifolds.base import Manifold, Projection, Task
from pullback.manifolds.curves import Curves
from pullback.manifolds.flow import Flow
from pullback.manifolds.generator import Generator

__all__ = ["Atlas", "Curves", "Flow", "Generator", "Manifold", "Projection", "Task"]
