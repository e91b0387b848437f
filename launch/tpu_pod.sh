#!/usr/bin/env bash
# Asks for a Cloud TPU, runs this checkout's last commit on all its hosts, and asks again if it is
# preempted. The TPU is deleted when the launcher ends, however the job went, so keep it running.
#
#   launch/tpu_pod.sh [--dry-run] --name=NAME --zone=ZONE --accelerator-type=TYPE \
#       --runtime-version=VERSION [--spot] [--setup=COMMAND] \
#       -- --config=FILE --workdir=gs://BUCKET/RUN [more flags]
#
# COMMAND runs on each host before the job; use it to copy or mount the data. Other options go to
# `gcloud compute tpus queued-resources create`. The project is gcloud's current one.
set -eo pipefail
. "$(dirname "$0")/common.sh"
read_arguments "$@"

name='' zone='' setup=true request=()
for option in "${options[@]}"; do
  case $option in
    --name=*) name=${option#*=} ;;
    --zone=*) zone=$option ;;
    --setup=*) setup=${option#*=} ;;
    --project | --project=*) refuse 'Set CLOUDSDK_CORE_PROJECT in place of --project.' ;;
    *) request+=("$option") ;;
  esac
done
[[ -n $name && -n $zone ]] || refuse 'Give --name=NAME and --zone=ZONE.'
[[ $workdir == gs://?* ]] || refuse "A TPU's disk goes with it. Give a workdir that starts with gs://."

queue() { run gcloud compute tpus queued-resources "$1" "$name" "$zone" "${@:2}"; }
on_hosts() { run gcloud compute tpus tpu-vm "$@" "$zone" --worker=all; }

state() {
  if [[ -n $dry_run ]]; then echo ACTIVE; else queue describe --format='value(state.state)'; fi
}

acquire() {
  queue create "--node-id=$name" "${request[@]}"
  held=1 # only now: if the name was taken, that TPU is not ours to delete
  while :; do
    case $(state || true) in
      ACTIVE | SUSPENDING | SUSPENDED) return ;;
      FAILED) refuse "The request for $name failed. Check its type, zone and quota." ;;
    esac
    sleep 30
  done
}

release() {
  [[ -z $held ]] || queue delete --force --quiet
  held=''
}

# The images' own Python may be older than 3.11.
install='mkdir -p comem && tar -xf comem.tar -C comem && cd comem && python3 -m pip install -q uv &&
  python3 -m uv venv -q --python 3.12 && python3 -m uv pip install -q --python .venv ".[tpu]" gcsfs'
job="cd comem && COMEM_COORDINATOR=auto $(quoted .venv/bin/python -m comem_jax.main "${flags[@]}")"

held='' staging=$(mktemp -d)
trap 'rm -r "$staging"; release' EXIT
run git -C "$(dirname "$0")/.." archive "--output=$staging/comem.tar" HEAD
while :; do
  acquire
  on_hosts scp "$staging/comem.tar" "$name:" && on_hosts ssh "$name" "--command=$install" &&
    on_hosts ssh "$name" "--command=$setup" && on_hosts ssh "$name" "--command=$job" && exit
  sleep 120 # the state lags behind a preemption
  [[ $(state) == SUSPEND* ]] || { echo 'error: The job failed, as shown above.' >&2 && exit 1; }
  echo "$name was preempted. Asking for another." >&2
  release
done
