"""Readers of what other tools leave behind. Only reading a tensor's values imports torch."""

from surefoot.foreign.detection import detect, read_weights

__all__ = ["detect", "read_weights"]
