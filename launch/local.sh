#!/usr/bin/env bash
# Runs the main job on all of this machine's devices, and again if something else ends it.
#
#   launch/local.sh [--dry-run] [--restarts=3] -- --config=FILE --workdir=FOLDER [more flags]
#
# SIGTERM or Ctrl-C to the launcher saves the run and stops. $PYTHON names the interpreter.
set -eo pipefail
. "$(dirname "$0")/common.sh"
read_arguments "$@"

restarts=3
for option in "${options[@]}"; do
  [[ $option =~ ^--restarts=(0|[1-9][0-9]*)$ ]] || refuse "$option is not --restarts=NUMBER."
  restarts=${option#*=}
done
job=("${PYTHON:-python3}" -m comem_jax.main "${flags[@]}")
[[ -z $dry_run ]] || { quoted "${job[@]}" && exit; }

stopping=''
trap 'stopping=1; kill -TERM "$child" 2>/dev/null || true' TERM INT HUP
while :; do
  "${job[@]}" &
  child=$!
  # A signal ends `wait` early, while the job is still saving.
  while :; do
    wait "$child" && status=0 || status=$?
    kill -0 "$child" 2>/dev/null || break
  done
  # SIGKILL and SIGTERM. Any other failure would only happen again.
  [[ -z $stopping && $restarts -gt 0 && ($status == 137 || $status == 143) ]] || exit "$status"
  restarts=$((restarts - 1))
  echo 'The job was ended from outside. Resuming it.' >&2
done
