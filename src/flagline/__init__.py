"""Low-latency collectives for PyTorch. Importing this registers the "flagline" backend."""
