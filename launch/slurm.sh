#!/usr/bin/env bash
# Submits the main job to Slurm, with one process on each node. It is requeued when it is preempted
# or runs out of time, and then resumes.
#
#   launch/slurm.sh [--dry-run] [sbatch's options] -- --config=FILE --workdir=FOLDER [more flags]
#
# For example: --nodes=2 --gpus-per-node=8 --exclusive --time=4:00:00. Every node must see this
# folder, the data, the workdir and the interpreter, which $PYTHON names.
set -eo pipefail
. "$(dirname "$0")/common.sh"
read_arguments "$@"

batch_script() {
  echo '#!/usr/bin/env bash'
  echo "set -- $(quoted "${PYTHON:-python3}" -m comem_jax.main "${flags[@]}")"
  cat <<'SCRIPT'
# Named outright, since JAX's own detection of Slurm gives each process only one GPU.
if [[ $SLURM_JOB_NUM_NODES -gt 1 ]]; then
  first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
  export COMEM_COORDINATOR=$first:$((20000 + SLURM_JOB_ID % 10000)) COMEM_HOSTS=$SLURM_JOB_NUM_NODES
fi
# scancel and preemption signal this shell too. The warning before the time limit does not.
ended_by_slurm=''
trap 'ended_by_slurm=1' TERM
srun ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  bash -c 'COMEM_HOST=$SLURM_PROCID exec "$@"' comem "$@"
status=$?
if [[ $status == 143 && -z $ended_by_slurm ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
SCRIPT
}

submit=(sbatch --job-name=comem --ntasks-per-node=1 --requeue --signal=TERM@120 --open-mode=append)
if [[ -n $dry_run ]]; then
  echo "$(quoted "${submit[@]}" "${options[@]}") <<'JOB'" && batch_script && echo JOB
else
  batch_script | "${submit[@]}" "${options[@]}"
fi
