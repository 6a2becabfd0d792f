"""The guarded training step. It is usable alone, and knows nothing of runs, tasks or files."""
