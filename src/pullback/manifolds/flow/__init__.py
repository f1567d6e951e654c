"""A normalizing flow."""

from pullback.manifolds.flow.flow import Flow

__all__ = ["Flow"]
