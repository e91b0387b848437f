"""Runs `tests/test_on_device.py`, and records each test's outcome and the errors it measured."""

import os
import subprocess
import sys
from importlib.util import find_spec
from typing import Any
from xml.etree import ElementTree

from .job import REPOSITORY, Failed, Job, Skipped

_WORKERS = 3


def run(job: Job) -> str:
    if not find_spec("pytest"):
        raise Skipped("pytest is not installed")
    report = job.scratch / "tests.xml"
    # Without conftest.py and the machine's plugins, the tests need nothing but pytest.
    command = [sys.executable, "-m", "pytest", str(REPOSITORY / "tests/test_on_device.py")]
    command += ["--noconftest", "-m", "", "-v", "-ra", "--tb=short", "-p", "no:cacheprovider"]
    command += [f"--junitxml={report}", "-o", "junit_family=xunit1"]
    command += [f"--basetemp={job.scratch / 'pytest'}"]
    if job.side_by_side and find_spec("xdist"):
        command += ["-p", "xdist.plugin", "-n", str(_WORKERS), "--maxschedchunk=1"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    code = subprocess.run(command, env=environment).returncode

    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    tests = {case.attrib["name"]: _described(case) for case in cases}
    job.note(tests=tests)
    passed, skipped, failed = (
        [name for name, test in tests.items() if test["outcome"] == outcome]
        for outcome in ("passed", "skipped", "failed")
    )
    if code or not passed:
        raise Failed(", ".join(failed) or f"pytest passed {len(passed)} and exited with {code}")
    reasons = "; ".join(sorted({tests[name]["reason"] for name in skipped}))
    return f"{len(passed)} passed" + (f", {len(skipped)} skipped ({reasons})" if skipped else "")


def _described(case: ElementTree.Element) -> dict[str, Any]:
    test: dict[str, Any] = {"outcome": "passed", "seconds": float(case.attrib["time"])}
    for tag, outcome in (("skipped", "skipped"), ("failure", "failed"), ("error", "failed")):
        for element in case.iter(tag):
            test |= {"outcome": outcome, "reason": element.get("message", "")[:300]}
    return test | {p.attrib["name"]: float(p.attrib["value"]) for p in case.iter("property")}
