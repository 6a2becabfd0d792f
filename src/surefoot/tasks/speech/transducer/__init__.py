"""The pruned transducer, after Kuang et al. (arXiv 2206.13236)."""
