"""Zipformer2, offline and streaming, after Yao et al. (arXiv 2310.11230).

Activations have their channels last. Every `forward` takes a `TrainingSchedule`, which is None
outside training. Attribute names are the keys of saved weights; `icefall.py` maps them to
icefall's.
"""
