"""The default method."""

from draftwood.methods.auto.policy import Auto

__all__ = ["Auto"]
