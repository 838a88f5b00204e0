"""TAPS: the method, its candidate pool and its learned scorer."""

from draftwood.methods.taps.method import Taps

__all__ = ["Taps"]
