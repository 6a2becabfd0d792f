"""Translation and summarisation with encoder-decoder models."""
