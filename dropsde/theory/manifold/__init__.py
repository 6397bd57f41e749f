"""The drift of the weights along a manifold of minima under small noise, for any smooth loss."""

from dropsde.theory.arguments import Declined
from dropsde.theory.manifold.drift import MAX_DECAY, slow_drift
from dropsde.theory.manifold.geometry import MAX_RANK, Manifold
from dropsde.theory.manifold.path import SlowPath, slow_flow
from dropsde.theory.response import DescentResponse, FlowResponse, Response

__all__ = [
    "MAX_DECAY",
    "MAX_RANK",
    "Declined",
    "DescentResponse",
    "FlowResponse",
    "Manifold",
    "Response",
    "SlowPath",
    "slow_drift",
    "slow_flow",
]
