"""Two processes on loopback, with two devices each, against one process."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from comem_jax import UserError
from comem_jax.devices import hosts
from comem_jax.main import main
from tests.support import REPOSITORY, assert_same_state, cached_rows, last_checkpoint, quick_flags

SETTINGS = {
    "data__tasks": "a,b",
    "tune": "full",
    "trunk__learning_rate": 1e-4,
    "checkpoint__every_steps": 2,
    "data__max_skipped_share": 0.1,
    **{f"loss__{term}": 0 for term in ("generator", "hull", "edge")},  # slow to compile
}


def on_two_hosts(folder, script, *arguments):
    """Each host's exit code and output. They share the data, but no cache."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = {"COMEM_COORDINATOR": address, "COMEM_HOSTS": "2", "JAX_NUM_CPU_DEVICES": "2"}
    processes, logs = [], [folder / f"host-{host}.log" for host in (0, 1)]
    for host, log in enumerate(logs):
        own = {"COMEM_HOST": str(host), "COMEM_CACHE": str(folder / f"cache-{host}")}
        environment = os.environ | shared | own | {"JAX_PLATFORMS": "cpu"}
        with log.open("w") as output:
            command = [sys.executable, "-c", script, *map(str, arguments)]
            options = {"stdout": output, "stderr": output, "cwd": REPOSITORY, "env": environment}
            processes.append(subprocess.Popen(command, **options))
    try:
        return [process.wait(900) for process in processes], [log.read_text() for log in logs]
    finally:
        for process in processes:
            process.kill()


EXCHANGES = """
import jax, numpy as np, pytest
from comem_jax import UserError
from comem_jax.devices import hosts
from comem_jax.data.images import BadImage
from comem_jax.devices.mesh import assembled, data_mesh, shard
from comem_jax.features.rows import HostRows
from comem_jax.runs.interrupts import Signals
from jax.experimental.multihost_utils import process_allgather

hosts.join()
me = jax.process_index()
for size in (0, 220, 300, 70_000, 2**24 + 5):
    sent = [np.random.default_rng(host).bytes(size // (host + 1)) for host in (0, 1)]
    assert hosts.from_each(lambda: sent[me]) == sent
    assert hosts.from_lead(lambda: sent[me])() == sent[0]
assert hosts.in_shares(list, range(5)) == [[0, 1, 2], [3, 4]]
assert hosts.in_shares(list, range(1)) == [[0], []]

whole, rows, mesh = np.arange(14.0).reshape(7, 2), np.array([6, 0, 3, 4, 4, 1, 5, 2]), data_mesh()
column = HostRows(whole[hosts.own_share(7)], 7)
np.testing.assert_array_equal(column[rows], whole[rows])
gathered = jax.jit(lambda batch: assembled(batch, mesh))(shard(column.held(rows), mesh))
np.testing.assert_array_equal(process_allgather(gathered, tiled=True), whole[rows])

signals, exchange, hosts._exchanged = Signals(), hosts._exchanged, None  # it needs no pickle
seen = []
for step in range(5):
    signals.received = [15] * (me == 1 and step >= 1)
    seen.append(signals.lately(mesh, 2))
assert seen == [False, False, False, True, True]
hosts._exchanged = exchange
assert (hosts.count(), hosts.from_lead(hosts.count)()) == (2, 1)

def fail_on(host):
    if me == host:
        raise BadImage("a: b.png", "cut short")

message = "^a: b.png: cut short. Replace the image, or leave it out.$"
for call in (lambda: hosts.from_each(lambda: fail_on(1)), lambda: hosts.from_lead(fail_on)(0)):
    with pytest.raises(BadImage, match=message):
        call()
"""


def test_values_and_errors_reach_every_host(tmp_path):
    codes, logs = on_two_hosts(tmp_path, EXCHANGES)
    assert codes == [0, 0], logs


SCORING = """
import numpy as np
from comem_jax.devices import hosts

hosts.join()
from comem_jax.tasks import ranking
from tests.tasks.test_retrieval import assert_as_naive, awkward_set

starts, count_tiles = set(), ranking._count_tiles

def noting(rows, columns):
    starts.add(int(columns.first))
    return count_tiles(rows, columns)

ranking._count_tiles = noting
found = assert_as_naive(*awkward_set(1, 300))
first, second = hosts.from_each(lambda: found)
assert first == second
first, second = hosts.from_each(lambda: starts)
assert first - second and second - first
one = np.ones((1, 4), "f")  # which leaves the second host nothing to do
assert assert_as_naive(one, one, np.arange(1), np.arange(1), awkward_set(0, 1)[-1])[1] == [100]
"""


@pytest.mark.slow
def test_hosts_share_the_scoring_and_agree_on_it(tmp_path):
    codes, logs = on_two_hosts(tmp_path, SCORING)
    assert codes == [0, 0], logs


# The second host is late for its first exchange, and again in compiling a program for all devices.
LATE = """
import time, jax, numpy as np
from comem_jax.devices import hosts
from comem_jax.devices.mesh import data_mesh, shard

def dawdle():
    time.sleep(35 * jax.process_index())

def total(numbers):
    dawdle()
    return numbers.sum()

hosts.join()
dawdle()
assert hosts.from_lead(jax.process_index)() == 0
assert hosts.from_each(jax.process_index) == [0, 1]
assert hosts.started_together(jax.jit(total))(shard(np.arange(8), data_mesh())) == 28
"""


@pytest.mark.slow
def test_a_host_may_be_later_than_a_new_connection_waits(tmp_path):
    codes, logs = on_two_hosts(tmp_path, LATE)
    assert codes == [0, 0], logs


@pytest.mark.parametrize(
    ("address", "total", "index", "message"),
    [
        ("127.0.0.1", "2", "0", "NAME:PORT"),
        ("127.0.0.1:70000", "2", "0", "NAME:PORT"),
        ("127.0.0.1:1234", "", "0", "number of hosts"),
        ("127.0.0.1:1234", "2", "2", "from 0"),
        ("127.0.0.1:1234", "2", "-1", "from 0"),
    ],
)
def test_a_cluster_that_cannot_be_is_refused(address, total, index, message, monkeypatch):
    for name, value in {"COORDINATOR": address, "HOSTS": total, "HOST": index}.items():
        monkeypatch.setenv(f"COMEM_{name}", value)
    with pytest.raises(UserError, match=message):
        hosts.join()


# The main job. The second host sends itself a signal after one step, and lists what it decodes.
JOB = """
import os, signal, sys
from comem_jax.data import workers
from comem_jax.main import main
from comem_jax.report.logs import SilentLog

number, step, *flags = sys.argv[1:]
write, decode = SilentLog.write, workers.opened_image

def signalling(log, now, *arguments):
    write(log, now, *arguments)
    if now == int(step):
        signal.raise_signal(int(number))

def listing(content, source, **options):
    os.write(1, f"\\nopened {source}\\n".encode())
    return decode(content, source, **options)

SilentLog.write, workers.opened_image = signalling, listing
sys.exit(main(flags))
"""


@pytest.fixture(scope="module")
def data(stream, tmp_path_factory):
    """One test image is bad, so 15 are left to share between the hosts."""
    root = shutil.copytree(stream, tmp_path_factory.mktemp("data") / "stream")
    (root / "a/images/test-1.png").write_bytes(b"not an image")
    return root


def flags(data, folder):
    return quick_flags(data, folder / "run", **SETTINGS, mesh__fsdp=4)


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    codes, logs = on_two_hosts(folder, JOB, 0, 0, *flags(data, folder))
    assert codes == [0, 0], [log[-3000:] for log in logs]
    return folder / "run", logs


@pytest.mark.slow
def test_two_hosts_end_where_one_does(unbroken, data, tmp_path):
    workdir, logs = unbroken
    assert main(quick_flags(data, tmp_path, **SETTINGS)) == 0
    one, two = (json.loads((w / "results.json").read_text()) for w in (tmp_path, workdir))
    np.testing.assert_allclose(two["scores"], one["scores"])
    assert two["memory"] == one["memory"]
    for expected, found in zip(one["statistics"], two["statistics"], strict=True):
        assert found == pytest.approx(expected, rel=2e-3, abs=1e-4)

    assert "a/images/test-1.png" in logs[0]
    assert "skipped 1" in logs[0] and "zero-shot" in logs[0]
    assert "skipped" not in logs[1] and "zero-shot" not in logs[1]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_they_resume_after_one_is_stopped(number, unbroken, data, tmp_path):
    codes, logs = on_two_hosts(tmp_path, JOB, int(number), 9, *flags(data, tmp_path))
    assert codes == [143, 143] if number == signal.SIGTERM else all(codes), logs
    assert last_checkpoint(tmp_path / "run").facts["run"]["stages"][-1]["name"] == "a"

    codes, logs = on_two_hosts(tmp_path, JOB, 0, 0, *flags(data, tmp_path))
    assert codes == [0, 0], logs
    assert number == signal.SIGKILL or "Resuming 'b' at step 4" in logs[0]
    assert_same_state(last_checkpoint(tmp_path / "run"), last_checkpoint(unbroken[0]))


@pytest.mark.slow
def test_with_frozen_trunks_each_host_reads_and_holds_its_own_half(data, tmp_path):
    settings = {"data__tasks": "a,b", "data__max_skipped_share": 0.1, "checkpoint__every_steps": 2}
    assert main(quick_flags(data, tmp_path / "one", **settings)) == 0
    for name in ("whole", "killed"):
        (tmp_path / name).mkdir()
    whole, killed = (
        quick_flags(data, tmp_path / n / "run", **settings) for n in ("whole", "killed")
    )
    codes, logs = on_two_hosts(tmp_path / "whole", JOB, 0, 0, *whole)
    assert codes == [0, 0], logs
    one, two = (
        json.loads((tmp_path / w / "results.json").read_text()) for w in ("one", "whole/run")
    )
    np.testing.assert_allclose(two["scores"], one["scores"])
    opened = [[line for line in log.splitlines() if line.startswith("opened")] for log in logs]
    assert len(opened[0]) == pytest.approx(76, abs=1) == len(opened[1])
    assert len({*opened[0], *opened[1]}) == 2 * 76
    held = [cached_rows(tmp_path / f"whole/cache-{host}")["cut.image"] for host in (0, 1)]
    assert held == [76, 75]

    assert all(on_two_hosts(tmp_path / "killed", JOB, int(signal.SIGKILL), 9, *killed)[0])
    assert on_two_hosts(tmp_path / "killed", JOB, 0, 0, *killed)[0] == [0, 0]
    assert_same_state(*(last_checkpoint(tmp_path / name / "run") for name in ("whole", "killed")))
