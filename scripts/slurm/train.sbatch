#!/usr/bin/env bash
# Train on one or several nodes, with one task for each GPU. The arguments are `ismt train`'s. See docs/cluster.md.
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 --time=24:00:00 \
#     scripts/slurm/train.sbatch --config-file coco/ismt_10pct.yaml --output output/ismt_10pct
#SBATCH --job-name=ismt
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
trap 'warned=1' USR1

# Slurm runs a copy of this file, but knows where the original is.
original=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')
source "$(dirname "${original%%.sbatch*}")/job.sh" || exit

train "$@"
