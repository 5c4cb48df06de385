#!/usr/bin/env bash
# Evaluate a model. The arguments are `ismt train --eval-only`'s. See docs/cluster.md.
#   sbatch --gpus-per-node=1 --cpus-per-task=8 scripts/slurm/eval.sbatch --output output/ismt_10pct
#SBATCH --job-name=ismt-eval
#SBATCH --open-mode=append

# Slurm runs a copy of this file, but knows where the original is.
original=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')
source "$(dirname "${original%%.sbatch*}")/job.sh" || exit

"${ranks[@]}" --eval-only "$@"
