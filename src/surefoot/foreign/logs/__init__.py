"""Other trainers' logs, each read into the one common `Log`."""
