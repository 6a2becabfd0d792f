"""Readers of what other training tools leave behind. None runs code from the files."""
