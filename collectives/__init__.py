"""The communicator, its tiers and knobs, and the torch.distributed backend."""
