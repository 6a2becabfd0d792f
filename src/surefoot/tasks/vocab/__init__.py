"""Vocabularies: their files, building one, and the tokenizer that one describes."""
