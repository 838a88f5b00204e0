"""The default method, which sizes each round's trees by measured cost. `cost_model.py` states what it maximises."""

from draftwood.methods.auto.policy import Auto

__all__ = ["Auto"]
