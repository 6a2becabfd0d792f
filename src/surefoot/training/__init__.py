"""The engine. A supervisor without torch owns the run folder; its workers run the loop."""
