"""A faster forward pass for the presets and T5, through transformers' own modules and weights.

A batch is packed into [tokens, width], so no layer works on padding. Every module is still called,
so the guard's hooks, LoRA, FSDP and activation checkpointing see what they see in a stock pass.
"""
