"""A cover of flat charts."""

from pullback.manifolds.atlas.atlas import Atlas

__all__ = ["Atlas"]
