#!/usr/bin/env bash
# Submits the main job to Slurm, with one process on each node. It is requeued when it is preempted
# or runs out of time, and then resumes.
#
#   launch/slurm.sh [--dry-run] [sbatch's options] -- --config=FILE --workdir=FOLDER [more flags]
#
# For example: --nodes=2 --gpus-per-node=8 --time=4:00:00. It takes whole nodes, unless an option
# names CPUs or sharing, as --cpus-per-task does. Every node must see this folder, the data, the
# workdir and the interpreter, which $PYTHON names.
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
cpus=--cpu-bind=none # all that the job has on the node
[[ -z $SLURM_CPUS_PER_TASK ]] || cpus=--cpus-per-task=$SLURM_CPUS_PER_TASK

# Slurm would requeue a cancelled job too, so its record must show another cause.
requeue_if() {
  [[ $(scontrol show job "$SLURM_JOB_ID") =~ $1 ]] && scontrol requeue "$SLURM_JOB_ID"
}
# The time limit, preemption and scancel signal this shell. SIGKILL follows, so it cannot wait.
overruled='Reason=TimeLimit|PreemptTime=[0-9]' signalled=''
trap 'signalled=1; requeue_if "$overruled"' TERM
srun "$cpus" bash -c 'COMEM_HOST=$SLURM_PROCID exec "$@"' comem "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done # a signal ends `wait` early
wait "$step"
status=$?
# The warning before either reaches only the step.
[[ $status != 143 || -n $signalled ]] || requeue_if "JobState=RUNNING|$overruled"
exit "$status"
SCRIPT
}

# By default, Slurm gives a task one CPU, which would decode all of a node's images.
whole=(--exclusive)
[[ -z ${SBATCH_EXCLUSIVE+set}${SBATCH_OVERSUBSCRIBE+set}$SBATCH_CPUS_PER_GPU ]] || whole=()
for option in "${options[@]}"; do
  case $option in -c* | --cpus-per-* | --mincpus* | --exclus* | -s | --overs*) whole=() ;; esac
done

submit=(sbatch --job-name=comem --ntasks-per-node=1 --requeue --signal=TERM@120 --open-mode=append)
submit+=("${whole[@]}" "${options[@]}")
if [[ -n $dry_run ]]; then
  echo "$(quoted "${submit[@]}") <<'JOB'" && batch_script && echo JOB
else
  batch_script | "${submit[@]}"
fi
