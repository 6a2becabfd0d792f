"""Whisper, through transformers: its tokenizer and limits, its model, and its word times."""
