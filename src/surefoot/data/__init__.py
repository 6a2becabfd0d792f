"""From a user's files to batches, in bounded memory. Nothing here imports torch."""
