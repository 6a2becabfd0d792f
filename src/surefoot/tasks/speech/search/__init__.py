"""Greedy and beam search, over whole utterances or streams, with language models and hotwords."""
