"""Surefoot inside other trainers."""
