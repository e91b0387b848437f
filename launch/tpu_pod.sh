#!/usr/bin/env bash
# Asks for a Cloud TPU, runs this checkout's last commit on all its hosts, and asks again if it is
# preempted. It shows the job's log, and deletes the TPU when the job succeeds or fails.
#
#   launch/tpu_pod.sh [--dry-run] --name=NAME --zone=ZONE --accelerator-type=TYPE \
#       --runtime-version=VERSION [--spot] [--setup=COMMAND] \
#       -- --config=FILE --workdir=gs://BUCKET/RUN [more flags]
#
# Ctrl-C or a lost connection leaves the job running and the TPU billed. The same command reattaches.
# COMMAND runs on each host before the job; use it to copy or mount the data. Other options go to
# `gcloud compute tpus queued-resources create`. The project is gcloud's current one.
set -eo pipefail
here=$(dirname "$0")
. "$here/common.sh"
read_arguments "$@"

name='' zone='' setup=true labels='' request=()
set -- "${options[@]}"
while [[ $# -gt 0 ]]; do
  case $1 in
    --name=*) name=${1#*=} ;;
    --zone=*) zone=$1 ;;
    --setup=*) setup=${1#*=} ;;
    --labels=*) labels+=,${1#*=} ;;
    --labels) labels+=,${2:?--labels needs a value} && shift ;;
    --project | --project=*) refuse 'Set CLOUDSDK_CORE_PROJECT in place of --project.' ;;
    *) request+=("$1") ;;
  esac
  shift
done
[[ -n $name && -n $zone ]] || refuse 'Give --name=NAME and --zone=ZONE.'
[[ $workdir == gs://?* ]] || refuse "A TPU's disk goes with it. Give a workdir that starts with gs://."

# A label on the TPU. One without it is not ours to use or delete.
mark=$(printf '%s\0' "$setup" "${flags[@]}" | cksum | tr -cd 0-9)
RUNNING=75 FAILED=76 STOPPED=77 # as tpu_host.sh exits

queue() { run gcloud compute tpus queued-resources "$1" "$name" "$zone" "${@:2}"; }
on_hosts() { run gcloud compute tpus tpu-vm "$@" "$zone" --worker=all </dev/null; }
fail() { echo "error: $1" >&2 && exit 1; }
gone() { held='' && fail "$name was deleted from elsewhere."; }

# gcloud refuses a pod if ssh-agent holds other keys only, and polling cannot ask for a passphrase.
load_key() {
  local key=~/.ssh/google_compute_engine loaded
  [[ -f $key ]] || { (umask 077 && mkdir -p ~/.ssh) && ssh-keygen -q -t rsa -f "$key"; }
  if loaded=$(ssh-add -l 2>/dev/null); then
    [[ $loaded != *"$(ssh-keygen -lf "$key" | cut -d ' ' -f 2)"* ]] || return 0
  elif ssh-keygen -y -P '' -f "$key" >/dev/null 2>&1; then
    return 0
  fi
  ssh-add "$key" || refuse "gcloud's key must be in ssh-agent. Start one, and run: ssh-add $key"
}

# The request's state; or ABSENT, TAKEN by another job, or UNKNOWN if gcloud cannot say.
state() {
  local answer format='value(state.state,tpu.nodeSpec[0].node.labels.comem)'
  if answer=$(queue describe "--format=$format" 2>"$staging/errors"); then
    if [[ $answer == *$'\t'"$mark" ]]; then echo "${answer%$'\t'*}"; else echo TAKEN; fi
  elif grep -q NOT_FOUND "$staging/errors"; then
    echo ABSENT
  else
    cat "$staging/errors" >&2 && echo UNKNOWN
  fi
}

# Repeats a command until it succeeds. Fails if its step does, or if the TPU is lost.
persist() {
  [[ -z $dry_run ]] || { "$@" && return; }
  local status misses=0
  while :; do
    "$@" 2>"$staging/output" && return || status=$?
    case $status in
      "$RUNNING") misses=0 && sleep 20 && continue ;;
      "$FAILED") sleep 120 && return 1 ;; # the state lags behind a preemption
      "$STOPPED") stopped=1 && return 1 ;;
    esac
    cat "$staging/output" >&2
    case $(state) in SUSPEND* | FAILED | DELETING | ABSENT | TAKEN) return 1 ;; esac
    ((++misses < 60)) || fail "Cannot reach $name."
    echo "Cannot reach $name. Trying again in a minute; Ctrl-C leaves it as it is." >&2
    sleep 60
  done
}

step() {
  [[ -z $dry_run ]] || echo "# Repeated until $1 has ended:"
  persist on_hosts ssh "$name" --ssh-flag=-oServerAliveInterval=30 \
    "--command=$(quoted bash tpu_host.sh "$@")"
}

acquire() {
  local found=ABSENT
  [[ -n $dry_run ]] || found=$(state)
  [[ $found != TAKEN ]] || fail "$name belongs to another command. Repeat that, or change --name."
  held=1
  case $found in
    UNKNOWN) fail "Cannot tell whether $name exists." ;;
    ABSENT) queue create "--node-id=$name" "--labels=comem=$mark$labels" "${request[@]}" ;;
    *) echo "Reattaching to $name." >&2 ;;
  esac
  while [[ -z $dry_run ]]; do
    case $(state) in
      ACTIVE | SUSPEND*) return ;;
      ABSENT | TAKEN) gone ;;
      FAILED) release && refuse "The request for $name failed. Check its type, zone and quota." ;;
    esac
    sleep 30
  done
}

release() {
  queue delete --force --quiet || exit
  held=''
}

leave() {
  rm -r "$staging"
  [[ -z $held ]] || cat >&2 <<TEXT
$name was not deleted, and is billed while it runs. Repeat this command to reattach, or delete it:
  $(dry_run=1 queue delete --force --quiet)
TEXT
}

# The images' own Python may be older than 3.11.
install='mkdir -p comem && tar -xf comem.tar -C comem && cd comem && python3 -m pip install -q uv'
install+=' && python3 -m uv venv -q --python 3.12'
install+=' && python3 -m uv pip install -q --python .venv -c constraints.txt ".[tpu]" gcsfs'
job=(env -C comem COMEM_COORDINATOR=auto .venv/bin/python -m comem_jax.main "${flags[@]}")

[[ -n $dry_run ]] || load_key
held='' staging=$(mktemp -d)
trap leave EXIT
trap 'exit 130' INT
run git -C "$here/.." archive "--output=$staging/comem.tar" HEAD
stops=0
while :; do
  stopped=''
  acquire
  # All hosts end a step before any starts the next, since JAX waits only minutes for a late one.
  persist on_hosts scp "$staging/comem.tar" "$here/tpu_host.sh" "$name:" &&
    step install bash -c "$install" && step setup bash -c "$setup" && step job "${job[@]}" &&
    release && exit
  case $(state) in
    SUSPEND*) echo "$name was preempted. Asking for another." >&2 && release ;;
    ABSENT | DELETING | TAKEN) gone ;;
    UNKNOWN) fail "The job has stopped, and $name cannot be reached to learn why." ;;
    *)
      release
      [[ -n $stopped ]] || fail 'The job failed, as shown above.'
      ((++stops <= 3)) || fail 'SIGTERM has stopped the job four times. Repeat this to go on.'
      echo "SIGTERM stopped the job on $name. Asking for another." >&2
      ;;
  esac
done
