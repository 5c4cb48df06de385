#!/usr/bin/env bash
# Train one run for each labeled percentage and fold, in OUTPUT/10pct_fold1 and so on. See docs/cluster.md.
#   sbatch --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 --time=24:00:00 \
#     scripts/slurm/array.sbatch 'coco/ismt_{percent}pct.yaml' output/table1
#   scripts/run.sh ismt report --table output/table1/*
# For other runs, export PERCENTS and FOLDS, and give --array an index for each pair.
#SBATCH --job-name=ismt-array
#SBATCH --array=0-11
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
trap 'warned=1' USR1

# Slurm runs a copy of this file, but knows where the original is.
original=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')
source "$(dirname "${original%%.sbatch*}")/job.sh" || exit

if (($# < 2)) || [[ $1 == -* ]]; then
  echo "usage: sbatch array.sbatch CONFIG OUTPUT [ismt train's arguments...]" >&2
  exit 2
fi
IFS=', ' read -ra percents <<<"${PERCENTS:-1 2 5 10}"
IFS=', ' read -ra folds <<<"${FOLDS:-1 2 3}"
runs=$((${#percents[@]} * ${#folds[@]}))
if ((SLURM_ARRAY_TASK_ID >= runs)); then
  echo "Nothing to do: the $runs runs are --array=0-$((runs - 1))."
  exit 0
fi
percent=${percents[SLURM_ARRAY_TASK_ID / ${#folds[@]}]}
fold=${folds[SLURM_ARRAY_TASK_ID % ${#folds[@]}]}
echo "$percent% labeled, fold $fold. The whole table takes --array=0-$((runs - 1))."

train --config-file "${1//'{percent}'/$percent}" --output "$2/${percent}pct_fold$fold" "${@:3}" \
  DATASETS.LABELED_PERCENT "$percent" DATASETS.FOLD "$fold"
