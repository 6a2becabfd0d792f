"""`fp16 audit` and `fp16 repair`, for models of the transformers library."""
