"""The launchers, against stand-ins for Python, Slurm and gcloud. Nothing leaves this machine."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import REPOSITORY, blocks

FLAGS = ["--workdir=gs://b/run", '--config.data.root=it\'s $(touch hit); `a` "b" *\nJOB\né']
JOB = ["-m", "comem_jax.main", *FLAGS]
POD = ["--name=pod", "--zone=z", "--accelerator-type=v5p-16", "--spot"]
PROGRAMS = "python3 sbatch srun scontrol gcloud git sleep ssh-add ssh-keygen loginctl"
STAND_IN = """#!{python} -S
import json, os, signal, subprocess, sys, time
arguments, earlier = sys.argv[1:], open({log!r}).read()
place = [os.environ.get("COMEM_" + name) for name in ("COORDINATOR", "HOSTS", "HOST")]
with open({log!r}, "a") as log:
    print(json.dumps([{name!r}, arguments, place]), file=log)
{body}
"""


class Machine:
    """A folder of programs that come first on the path, and record how they are called."""

    def __init__(self, folder):
        self.folder, self.log = folder, folder / "calls"
        self.log.touch()
        self.checkout = REPOSITORY
        self.environment = {"PATH": f"{folder}:{os.defpath}", "HOME": str(folder)}
        for name in PROGRAMS.split():
            self.install(name)

    def install(self, name, body=""):
        program = self.folder / name
        program.parent.mkdir(parents=True, exist_ok=True)
        values = {"python": sys.executable, "log": str(self.log), "name": name, "body": body}
        program.write_text(STAND_IN.format(**values))
        program.chmod(0o755)

    def run(self, *command):
        options = {"capture_output": True, "text": True, "timeout": 60, "start_new_session": True}
        return subprocess.run(command, cwd=self.folder, env=self.environment, **options)

    def launch(self, name, *options, flags=FLAGS):
        return self.run(self.checkout / f"launch/{name}.sh", *options, "--", *flags)

    def calls(self, name):
        calls = map(json.loads, self.log.read_text().splitlines())
        return [(arguments, place) for called, arguments, place in calls if called == name]


@pytest.fixture
def machine(tmp_path):
    yield Machine(tmp_path)
    assert not list(tmp_path.rglob("hit"))


@pytest.mark.parametrize(
    ("name", "options", "program"),
    [("local", [], "python3"), ("slurm", ["--nodes=2"], "sbatch"), ("tpu_pod", POD, "gcloud")],
)
def test_a_dry_run_calls_nothing_and_prints_commands_that_do(machine, name, options, program):
    dry = machine.launch(name, "--dry-run", *options)
    assert dry.returncode == 0 and not machine.log.read_text()
    assert machine.run("bash", "-ec", dry.stdout).returncode == 0 and machine.calls(program)
    assert f"launch/{name}.sh [--dry-run]" in machine.launch(name, "--help").stdout


def test_the_manuals_commands_run(machine):
    (machine.folder / "launch").symlink_to(REPOSITORY / "launch")
    printed = [machine.run("bash", "-ec", block) for block in blocks("docs/launchers.md", "sh")]
    assert [each.returncode for each in printed] == [0] * 4
    assert all("comem_jax.main" in each.stdout for each in printed[:3])
    [(deleting, _)] = machine.calls("gcloud")
    assert "delete" in deleting


@pytest.mark.parametrize(
    ("name", "options", "flags", "message"),
    [
        ("local", [], [], "after --"),
        ("slurm", [], ["--config=a.py"], "Add --workdir"),
        ("local", ["--restarts=many"], FLAGS, "--restarts=NUMBER"),
        ("tpu_pod", [], FLAGS, "--name=NAME"),
        ("tpu_pod", POD, ["--workdir", "runs/a"], "gs://"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(machine, name, options, flags, message):
    refused = machine.launch(name, *options, flags=flags)
    assert refused.returncode == 2 and message in refused.stderr and not machine.log.read_text()


@pytest.mark.parametrize(
    ("codes", "runs"), [([143, 137, 0], 3), ([1, 0], 1), ([143, 143, 143, 0], 3)]
)
def test_a_local_job_is_resumed_only_after_a_signal(machine, codes, runs):
    machine.install("python3", f"sys.exit({codes}[earlier.count('python3')])")
    assert machine.launch("local", "--restarts=2").returncode == codes[runs - 1]
    assert [arguments for arguments, _ in machine.calls("python3")] == [JOB] * runs


SAVES_SLOWLY = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
time.sleep(0.2)
os.kill(os.getppid(), signal.SIGTERM)
signal.sigwait([signal.SIGTERM])
time.sleep(0.2)
sys.exit(7)
"""


def test_a_signal_to_the_launcher_reaches_the_job_which_is_waited_for(machine):
    machine.install("python3", SAVES_SLOWLY)
    assert machine.launch("local").returncode == 7


SBATCH = """
job = {"JOB_ID": "12345", "JOB_NUM_NODES": "2", "JOB_NODELIST": "n[1-2]"}
job |= {"CPUS_PER_TASK": a[16:] for a in arguments if a.startswith("--cpus-per-task=")}
environment = os.environ | {"SLURM_" + key: value for key, value in job.items()}
sys.exit(subprocess.run(["bash", "-c", sys.stdin.read()], env=environment).returncode)
"""
# A signalled step goes on until the batch shell has asked why, as one that saves slowly would.
SRUN = """
task = arguments[1:]
codes = [subprocess.run(task, env=os.environ | {"SLURM_PROCID": n}).returncode for n in "01"]
if SIGNALLED:
    shell = os.getppid()
    os.kill(shell, signal.SIGTERM)
    while '"show", "job"' not in open("calls").read():
        os.kill(shell, 0)
        time.sleep(0.01)
sys.exit(max(codes))
"""
SCONTROL = "print('n1\\nn2' if 'hostnames' in arguments else 'JobId=12345\\n   RECORD')"
RUNNING = "JobState=RUNNING Reason=None"
CANCELLED = "JobState=COMPLETING Reason=None"
TIMED_OUT = "JobState=COMPLETING Reason=TimeLimit"
PREEMPTED = CANCELLED + " PreemptTime=2030-01-01T00:00:00"


def submit(machine, *options, code=0, signalled=False, record=RUNNING):
    machine.install("sbatch", SBATCH)
    machine.install("srun", SRUN.replace("SIGNALLED", str(signalled)))
    machine.install("scontrol", SCONTROL.replace("RECORD", record))
    machine.install("python3", f"sys.exit({code})")
    return machine.launch("slurm", "--nodes=2", *options)


@pytest.mark.parametrize(
    ("code", "signalled", "record", "requeued"),
    [
        (0, False, RUNNING, False),
        (1, False, RUNNING, False),
        (143, False, RUNNING, True),  # the warning before the limit
        (143, True, TIMED_OUT, True),
        (137, True, TIMED_OUT, True),
        (143, True, PREEMPTED, True),
        (143, True, CANCELLED + " PreemptTime=None", False),
        (143, False, CANCELLED, False),  # the step ended before the shell had its signal
        (143, True, RUNNING, False),  # scancel --full --signal=TERM
    ],
)
def test_slurm_runs_a_host_on_each_node_and_requeues(machine, code, signalled, record, requeued):
    assert submit(machine, code=code, signalled=signalled, record=record).returncode == code
    assert {"--requeue", "--nodes=2"} < set(machine.calls("sbatch")[0][0])
    assert machine.calls("python3") == [(JOB, ["n1:22345", "2", host]) for host in "01"]
    assert [call for call, _ in machine.calls("scontrol")].count(["requeue", "12345"]) == requeued


@pytest.mark.parametrize(
    ("options", "variables", "whole"),
    [
        (["--exclude=n3", "--constraint=a100"], {}, True),
        (["--cpus-per-task=8"], {}, False),
        (["-c", "8"], {}, False),
        (["--cpus-per-gpu=4"], {}, False),
        (["--exclusive=user"], {}, False),
        (["--oversubscribe"], {}, False),
        ([], {"SBATCH_CPUS_PER_GPU": "4"}, False),
    ],
)
def test_slurm_takes_whole_nodes_unless_told_otherwise(machine, options, variables, whole):
    machine.environment |= variables
    assert submit(machine, *options).returncode == 0
    assert ("--exclusive" in machine.calls("sbatch")[0][0]) == whole
    named = options == ["--cpus-per-task=8"]
    assert machine.calls("srun")[0][0][0] == (options[0] if named else "--cpu-bind=none")


# The TPU is the folder `tpu`, with a home for each of two workers. A file of each of these names
# makes something happen: `offline`, `unreachable` (by SSH), `drop` (a worker's command runs twice).
NETWORK = """#!/bin/bash
[[ -e offline || -e unreachable && $3 == tpu-vm ]] || exec cloud "$@"
echo 'ERROR: Network is unreachable' >&2 && exit 1
"""
GCLOUD = """
import pathlib, shutil
verb, tpu, happens = arguments[3], pathlib.Path("tpu").absolute(), os.path.exists
option = dict(a.split("=", 1) for a in arguments if "=" in a)
if happens(tpu) == (verb == "create"):
    sys.exit("ERROR: ALREADY_EXISTS" if happens(tpu) else "ERROR: NOT_FOUND")
if verb == "create":
    for worker in "01":
        (tpu / worker).mkdir(parents=True)
    (tpu / "state").write_text("PROVISIONING")
    (tpu / "mark").write_text(dict(x.split("=") for x in option["--labels"].split(","))["comem"])
elif verb == "describe":
    print((tpu / "state").read_text(), (tpu / "mark").read_text(), sep="\\t")
elif verb == "delete":
    shutil.rmtree(tpu)
elif (tpu / "state").read_text() != "ACTIVE":
    sys.exit("ERROR: This TPU has terminated")
elif verb == "scp":
    for worker in "01":
        for file in arguments[4 : arguments.index("pod:")]:
            shutil.copy(file, tpu / worker)
else:
    def connect(worker):
        command = ["bash", "-c", option["--command"]]
        ssh = subprocess.Popen(command, cwd=tpu / worker, stdout=-1, start_new_session=True)
        sys.stdout.buffer.write(ssh.communicate()[0])
        try:
            os.killpg(ssh.pid, signal.SIGHUP)  # whatever still depends on the connection
        except ProcessLookupError:
            pass
        return ssh.returncode
    if happens("drop"):
        connect("1")
    sys.exit(next(filter(None, [connect(worker) for worker in "01"]), 0))
"""
# Time passes only here. Once both workers' jobs have begun, each sleep brings the next event.
SLEEP = """#!/bin/bash
[[ $(cat tpu/state) != PROVISIONING ]] || printf %s "${GRANTED:-ACTIVE}" >tpu/state
if [[ -e tpu/after_failure ]]; then
  [[ $1 != 120 ]] || eval "$(cat tpu/after_failure && rm tpu/after_failure)"
elif [[ -e tpu/0/comem/began && -e tpu/1/comem/began && $(cat tpu/state) == ACTIVE ]]; then
  event=$(head -n 1 events) && tail -n +2 events >later && mv later events
  eval "$event"
fi
[[ -e offline || -e unreachable ]] || exec /bin/sleep 0.02
"""
UV = """
if "uv" in arguments[:2] and "install" in arguments:
    open(arguments[arguments.index("-c") + 1])
    os.makedirs(".venv/bin")
    os.symlink(os.environ["HOME"] + "/job", ".venv/bin/python")
"""
# It runs until it is told its exit status, or until its TPU is gone.
TRAINS = """
tpu = os.path.abspath("../..")
assert os.path.exists(tpu + "/0/data") and os.path.exists(tpu + "/1/data")
print("training on", os.getcwd()[-7], file=sys.stderr)
open("began", "w")
for _ in range(6000):
    if os.path.exists("../../end") or not os.path.exists("began"):
        break
    time.sleep(0.01)
print("last words")
sys.exit(int(open("../../end").read().split()[int(os.getcwd()[-7])]))
"""
SETUP = "--setup=[[ $PWD == */0 ]] || /bin/sleep 0.2; echo 'a  b' >>data"
INTERRUPT = "kill -INT $PPID"


def ends(first, second, then=""):
    """The jobs exit with these. `then` happens once the launcher has seen a failure."""
    event = f"echo {first} {second} >end && mv end tpu"
    return f"{event} && echo '{then}' >tpu/after_failure" if then else event


class Pod(Machine):
    """A checkout of the launchers, and a cloud that runs their commands in local folders."""

    def __init__(self, folder):
        super().__init__(folder)
        self.checkout = folder / "a checkout"
        shutil.copytree(REPOSITORY / "launch", self.checkout / "launch")
        (self.checkout / "constraints.txt").touch()
        (folder / "git").unlink()
        git = ["git", "-C", self.checkout, "-c", "user.name=a", "-c", "user.email=a@b"]
        for command in (["init"], ["add", "."], ["commit", "-m", "a"]):
            self.run(*git, *command).check_returncode()
        for name, body in (("cloud", GCLOUD), ("python3", UV), ("job", TRAINS)):
            self.install(name, body)
        (folder / "gcloud").write_text(NETWORK)
        (folder / "sleep").write_text(SLEEP)

    def follow(self, *events, options=(SETUP,), flags=FLAGS):
        (self.folder / "events").write_text("".join(f"{event}\n" for event in events))
        return self.launch("tpu_pod", *POD, *options, flags=flags)

    def lifetime(self):
        verbs = (arguments[3] for arguments, _ in self.calls("cloud"))
        return " ".join(verb for verb in verbs if verb in ("create", "delete"))


@pytest.fixture
def pod(machine):
    if not (shutil.which("setsid") and shutil.which("flock")):
        pytest.skip("a TPU's hosts run Linux")
    yield Pod(machine.folder)
    shutil.rmtree(machine.folder / "tpu", ignore_errors=True)  # which ends its jobs


def test_a_pod_runs_each_step_once_however_often_gcloud_repeats_it(pod):
    (pod.folder / "drop").touch()
    options = [SETUP, "--labels=team=a", "--labels", "cost=b"]
    result = pod.follow("cat tpu/?/data >seen", ends(0, 0), options=options)
    assert result.returncode == 0 and pod.lifetime() == "create delete", result.stderr
    assert pod.calls("job") == [(JOB, ["auto", None, None])] * 2
    assert (pod.folder / "seen").read_text() == "a  b\n" * 2
    log = ["last words", "last words", "training on 0", "training on 1"]
    assert sorted(result.stdout.splitlines()) == log and "not deleted" not in result.stderr
    calls = [arguments for arguments, _ in pod.calls("cloud")]
    [create] = (call for call in calls if call[3] == "create")
    assert all("--zone=z" in call for call in calls) and "--spot" in create
    assert any(argument.endswith(",team=a,cost=b") for argument in create)


@pytest.mark.parametrize(
    "preemption",
    [
        "printf SUSPENDED >tpu/state",
        ends(137, 137, then="printf SUSPENDING >tpu/state"),
        ends(143, 143),
    ],
    ids=["at once", "the state lags", "a host restarts"],
)
def test_a_preempted_pod_is_replaced(pod, preemption):
    result = pod.follow(preemption, ends(0, 0))
    assert result.returncode == 0 and pod.lifetime() == "create delete create delete"
    assert pod.calls("job") == [(JOB, ["auto", None, None])] * 4


@pytest.mark.parametrize(
    ("setup", "jobs", "message"),
    [(SETUP, 2, "job ended with status 3"), ("--setup=exit 255", 0, "setup ended with status 255")],
)
def test_a_failure_on_any_host_is_shown_and_deletes_the_pod(pod, setup, jobs, message):
    result = pod.follow(ends(0, 3), options=[setup])
    assert result.returncode == 1 and message in result.stdout
    assert pod.lifetime() == "create delete" and len(pod.calls("job")) == jobs


def test_a_failed_request_is_deleted(pod):
    pod.environment["GRANTED"] = "FAILED"
    assert pod.follow().returncode == 2 and pod.lifetime() == "create delete"


def test_a_failure_that_may_be_a_preemption_deletes_nothing(pod):
    result = pod.follow(ends(137, 137, then="touch offline"))
    assert result.returncode == 1 and "not deleted" in result.stderr
    assert "cannot be reached" in result.stderr and pod.lifetime() == "create"


@pytest.mark.parametrize("outage", ["offline", "unreachable"])
def test_a_job_outlasts_a_short_outage(pod, outage):
    result = pod.follow(f"touch {outage}", ends(0, 0), f"rm {outage}")
    assert result.returncode == 0 and "Cannot reach pod" in result.stderr
    assert pod.lifetime() == "create delete" and len(pod.calls("job")) == 2


@pytest.mark.parametrize(
    ("event", "status"),
    [(INTERRUPT, 130), ("kill -HUP $PPID", -1), ("touch offline", 1)],
)
def test_a_launcher_that_is_cut_off_leaves_the_job_and_reattaches(pod, event, status):
    left = pod.follow(event)
    assert left.returncode == status and pod.lifetime() == "create"
    assert "Repeat this command" in left.stderr
    assert "gcloud compute tpus queued-resources delete pod --zone=z" in left.stderr

    pod.run("rm", "-f", "offline")
    back = pod.follow(ends(0, 0))
    assert back.returncode == 0 and back.stdout.count("last words") == 2
    assert pod.lifetime() == "create delete" and len(pod.calls("job")) == 2


def test_another_commands_pod_is_left_alone(pod):
    pod.follow(INTERRUPT)
    pod.log.write_text("")
    other = pod.follow(flags=["--workdir=gs://b/other"])
    assert other.returncode == 1 and "another command" in other.stderr
    assert [arguments[3] for arguments, _ in pod.calls("cloud")] == ["describe"]


def test_a_pod_deleted_from_elsewhere_is_not_asked_for_again(pod):
    result = pod.follow("mv tpu gone && rm gone/?/comem/began")
    assert result.returncode == 1 and "deleted from elsewhere" in result.stderr
    assert pod.lifetime() == "create" and "billed" not in result.stderr


@pytest.mark.parametrize(
    ("agent", "passphrase", "addable", "added"),
    [
        ("SHA256:ours", True, False, False),
        ("SHA256:other", False, True, True),
        ("SHA256:other", False, False, True),
        (None, False, False, False),
        (None, True, False, True),
    ],
)
def test_the_key_is_ready_before_a_pod_is_asked_for(machine, agent, passphrase, addable, added):
    machine.install("gcloud", "sys.exit(1)")
    keygen = f"print('3072 SHA256:ours me (RSA)'); sys.exit('-y' in arguments and {passphrase})"
    machine.install("ssh-keygen", keygen)
    listing = f"print({agent!r}); sys.exit(not ({bool(agent)} if '-l' in arguments else {addable}))"
    machine.install("ssh-add", listing)
    result = machine.launch("tpu_pod", *POD)
    key = str(machine.folder / ".ssh/google_compute_engine")
    assert ([key] in [arguments for arguments, _ in machine.calls("ssh-add")]) == added
    refused = added and not addable
    assert (f"ssh-add {key}" in result.stderr) == refused == (not machine.calls("gcloud"))
