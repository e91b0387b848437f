"""The launchers, against stand-ins for Python, Slurm and gcloud. Nothing leaves this machine."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import REPOSITORY

FLAGS = ["--workdir=gs://b/run", '--config.data.root=it\'s $(touch hit); `a` "b" *\nJOB\né']
JOB = ["-m", "comem_jax.main", *FLAGS]
POD = ["--name=pod", "--zone=z", "--accelerator-type=v5p-16", "--spot"]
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
        for name in ("python3", "sbatch", "srun", "scontrol", "gcloud", "git", "sleep"):
            self.install(name)

    def install(self, name, body=""):
        program = self.folder / name
        program.parent.mkdir(parents=True, exist_ok=True)
        values = {"python": sys.executable, "log": str(self.log), "name": name, "body": body}
        program.write_text(STAND_IN.format(**values))
        program.chmod(0o755)

    def run(self, *command):
        environment = {"PATH": f"{self.folder}:{os.defpath}"}
        options = {"capture_output": True, "text": True, "timeout": 60}
        return subprocess.run(command, cwd=self.folder, env=environment, **options)

    def launch(self, name, *options, flags=FLAGS):
        return self.run(REPOSITORY / f"launch/{name}.sh", *options, "--", *flags)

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
environment = os.environ | {"SLURM_" + key: value for key, value in job.items()}
sys.exit(subprocess.run(["bash", "-c", sys.stdin.read()], env=environment).returncode)
"""
SRUN = """
codes = [subprocess.run(arguments, env=os.environ | {"SLURM_PROCID": n}).returncode for n in "01"]
if CANCELLED:
    os.kill(os.getppid(), signal.SIGTERM)
sys.exit(max(codes))
"""


@pytest.mark.parametrize(
    ("code", "cancelled", "requeued"),
    [(0, False, False), (1, False, False), (143, False, True), (143, True, False)],
)
def test_slurm_runs_a_host_on_each_node_and_requeues(machine, code, cancelled, requeued):
    machine.install("sbatch", SBATCH)
    machine.install("srun", SRUN.replace("CANCELLED", str(cancelled)))
    machine.install("scontrol", "print('n1', 'n2', sep='\\n')")
    machine.install("python3", f"sys.exit({code})")
    assert machine.launch("slurm", "--nodes=2").returncode == code
    assert {"--requeue", "--nodes=2"} < set(machine.calls("sbatch")[0][0])
    assert machine.calls("python3") == [(JOB, ["n1:22345", "2", host]) for host in "01"]
    assert (machine.calls("scontrol")[-1][0] == ["requeue", "12345"]) == requeued


GCLOUD = """
verb, command = arguments[3], "".join(a[10:] for a in arguments if a.startswith("--command="))
if verb == "describe":
    print(STATES[earlier.count("describe")])
if verb == "create":
    sys.exit(not STATES)
if "comem_jax.main" in command:
    sys.exit(subprocess.run(["bash", "-c", command]).returncode)
"""
ATTEMPT = "create scp ssh ssh ssh delete "


@pytest.mark.parametrize(
    ("states", "codes", "verbs", "status"),
    [
        ("PROVISIONING ACTIVE", [0], ATTEMPT, 0),
        ("ACTIVE SUSPENDED ACTIVE", [255, 0], 2 * ATTEMPT, 0),
        ("ACTIVE ACTIVE", [1], ATTEMPT, 1),
        ("FAILED", [], "create delete", 2),
        ("", [], "create", 1),  # the name is taken
    ],
)
def test_a_pod_is_replaced_if_preempted_and_never_left(machine, states, codes, verbs, status):
    python = "comem/.venv/bin/python"
    machine.install("gcloud", GCLOUD.replace("STATES", str(states.split())))
    machine.install(python, f"sys.exit({codes}[earlier.count({json.dumps(python)!r})])")
    assert machine.launch("tpu_pod", *POD).returncode == status
    calls = [arguments for arguments, _ in machine.calls("gcloud")]
    assert [call[3] for call in calls if call[3] != "describe"] == verbs.split()
    assert all("--zone=z" in call for call in calls) and "--spot" in calls[0]
    assert machine.calls(python) == [(JOB, ["auto", None, None])] * len(codes)
