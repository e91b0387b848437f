# What the launchers share. Each is called as: LAUNCHER [--dry-run] [its options] -- the job's flags

refuse() {
  printf 'error: %s\n' "$1" >&2
  exit 2
}

# Sets dry_run, workdir, and the arrays options and flags.
read_arguments() {
  dry_run='' workdir='' options=() flags=()
  while [[ $# -gt 0 && $1 != -- ]]; do
    case $1 in
      -h | --help) sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" && exit ;;
      --dry-run) dry_run=1 ;;
      *) options+=("$1") ;;
    esac
    shift
  done
  [[ $# -gt 1 ]] || refuse "Put the job's flags after --. See $0 --help."
  shift
  flags=("$@")
  local flag previous=''
  for flag in "$@"; do
    [[ $flag != --workdir=* ]] || workdir=${flag#*=}
    [[ $previous != --workdir ]] || workdir=$flag
    previous=$flag
  done
  [[ -n $workdir ]] || refuse 'Add --workdir=FOLDER after --, or a restarted job would begin again.'
}

# Its arguments as one line, which a shell reads back as the same words.
quoted() {
  local line
  printf -v line '%q ' "$@"
  printf '%s\n' "${line% }"
}

run() {
  if [[ -n $dry_run ]]; then quoted "$@"; else "$@"; fi
}
