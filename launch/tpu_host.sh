#!/usr/bin/env bash
# tpu_pod.sh runs this on each host, again and again, as: tpu_host.sh STEP COMMAND...
# It starts COMMAND, apart from the connection, unless STEP is running or has run. It prints what is
# new in STEP's log, and exits with 75 while STEP runs, 76 if it failed, 77 if SIGTERM stopped it,
# and 0 if it succeeded.
step=comem-steps/$1
shift
mkdir -p comem-steps
if [[ ! -e $step.log ]]; then
  # Or systemd may clear away the user's processes and shared memory when the connection closes.
  loginctl --no-ask-password enable-linger 2>/dev/null
  touch "$step.log"
fi

# shellcheck disable=SC2016
once='[[ -s $0.status ]] || { "$@"; echo $? >"$0.status"; }'
setsid --fork flock --nonblock --close "$step.lock" bash -c "$once" "$step" "$@" \
  </dev/null >>"$step.log" 2>&1

status=$(cat "$step.status" 2>/dev/null) # before the log, so that a last look shows all of it
shown=$(cat "$step.shown" 2>/dev/null) size=$(wc -c <"$step.log")
head -c "$size" "$step.log" | tail -c "+$((shown + 1))" && echo "$size" >"$step.shown"
case $status in
  '') exit 75 ;;
  0) exit 0 ;;
  143) exit 77 ;;
  *) echo "$HOSTNAME: ${step#*/} ended with status $status." && exit 76 ;;
esac
