"""Pieces, loops, superlevel sets, the separation theorem, and the audit of a generator."""

from pullback.topology.auditing import Audit, audit
from pullback.topology.betti import Betti, Piece, betti_numbers, pieces
from pullback.topology.superlevel import grid, region_betti, superlevel_set
from pullback.topology.theorem import (
    Separation,
    bounding_radius,
    classwise_distance,
    estimate_separation,
    guaranteeing_radius,
    omega,
    separation,
)

__all__ = [
    "Audit",
    "Betti",
    "Piece",
    "Separation",
    "audit",
    "betti_numbers",
    "bounding_radius",
    "classwise_distance",
    "estimate_separation",
    "grid",
    "guaranteeing_radius",
    "omega",
    "pieces",
    "region_betti",
    "separation",
    "superlevel_set",
]
