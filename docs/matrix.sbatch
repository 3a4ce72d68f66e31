#!/bin/bash
# The matrix on one node and across two. Activate the environment that has trainmatrix, and then, from a folder that
# all nodes see:
#
#   sbatch matrix.sbatch torch --quick    any arguments of `trainmatrix run`
#   sbatch matrix.sbatch --resume         go on where an earlier job was ended
#
#SBATCH --job-name=trainmatrix
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=2:00:00
# Without this, Slurm ends the whole job when one node fails.
#SBATCH --no-kill
# A minute before the time limit, trainmatrix stops its cells and writes the reports.
#SBATCH --signal=B:TERM@60

set -eu
mkdir -p checkpoints
# With exec, the signal reaches trainmatrix and not this shell. It starts its own job steps, so there is no srun here.
exec trainmatrix run --slurm --nodes 1,2 --shared checkpoints "$@"
