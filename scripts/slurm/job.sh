# shellcheck shell=bash
# What the .sbatch scripts share. They source this file, and set `warned` on SIGUSR1.

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}
# One rank for each of the job's tasks. Once one has ended, however it ended, the rest have 15 seconds.
# (--kill-on-bad-exit would also kill ranks that are leaving in good order, and hide their status.)
ranks=(
  srun --wait=15 --kill-on-bad-exit=0 --export=ALL --unbuffered
  ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"}
  "${BASH_SOURCE[0]%/*}/../run.sh" ismt train
)
if ((${SLURM_GPUS_ON_NODE:-0} * SLURM_JOB_NUM_NODES > ${SLURM_NTASKS:-$SLURM_JOB_NUM_NODES})); then
  echo "warning: This job has more GPUs than tasks, so some are idle. Set --ntasks-per-node to the GPUs a node." >&2
fi

# One job of an array has the id of the whole array, so these are named by index.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_}${SLURM_ARRAY_TASK_ID:-$SLURM_JOB_ID}

# Whether Slurm has timed this job out or pre-empted it.
evicted() {
  scontrol show job "$job" | grep -qE '^ *(JobState=\w+ Reason=TimeLimit|(PreemptEligibleTime=\S+ )?PreemptTime=[0-9])'
}

# False once the job is cancelled.
running() {
  [[ $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]
}

requeue() {
  if ((${SLURM_RESTART_COUNT:-0} >= ${ISMT_MAX_REQUEUES:-50})); then
    echo "error: Not requeueing after ${SLURM_RESTART_COUNT:-0} restarts (ISMT_MAX_REQUEUES). Submit again to go on." >&2
  else
    echo "Requeueing job $job."
    scontrol requeue "$job"
  fi
}

# Train with these arguments, and requeue the job if it is stopped before the end by anything but a fault or scancel.
train() {
  local step status passed_on='' ending='' requeued=''
  # Slurm sends SIGTERM to every process of the job. The scontrol that requeues it inherits being deaf to that.
  trap 'ending=1; trap "" TERM' TERM
  "${ranks[@]}" --resume "$@" &
  step=$!
  while kill -0 "$step" 2>/dev/null; do
    if [[ $warned && ! $passed_on ]]; then
      passed_on=1
      kill -USR1 "$step"
    fi
    if [[ $ending ]]; then
      # Slurm is ending the job and will soon kill this shell, perhaps before the ranks have saved.
      ending=''
      evicted && requeued=1 && requeue
    fi
    sleep 1
  done
  trap "" TERM
  wait "$step"
  status=$?
  if ((status != 0)) && [[ ! $requeued ]]; then
    # 75: the ranks saved. 138: SIGUSR1 came before they listened for it. 2: bad input, which would come back.
    if evicted || { [[ $status == 75 || $status == 138 || ($warned && $status != 2) ]] && running; }; then
      requeue
    fi
  fi
  return "$status"
}
