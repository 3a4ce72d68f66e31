"""What the sites of several nodes share.

On each node, a process of trainmatrix's own (`process`) runs the local executor. Ray or Slurm starts that process,
carries its messages and says which devices a cell gets: each is a `cluster.Manager`.
"""
