"""Turning sources into outputs: beam search, greedy search and sampling."""
