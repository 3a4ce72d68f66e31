"""Observes the first optimizer steps of a torch script from inside its process. It needs torch, and nothing else."""
