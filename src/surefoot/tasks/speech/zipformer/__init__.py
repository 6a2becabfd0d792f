"""Zipformer2 without streaming, after Yao et al. (arXiv 2310.11230). Channels come last."""
