"""A pytest plugin: with --require-cuda or STILLVOX_REQUIRE_CUDA=1, a skipped CUDA test fails.

A skip counts if the test has "cuda" as a parameter, or if the reason names a GPU or CUDA and the
test is not the CPU's case. require_cuda.cc does the same for the C++ tests.
"""

import os
import re

import pytest

VARIABLE = "STILLVOX_REQUIRE_CUDA"


def pytest_addoption(parser):
    parser.addoption(
        "--require-cuda", action="store_true", help=f"fail on a skipped CUDA test, as {VARIABLE}=1"
    )


def pytest_configure(config):
    # Through the environment it also reaches the programs that tests start.
    if config.getoption("--require-cuda"):
        os.environ[VARIABLE] = "1"


def _fail_if_cuda_was_skipped(report, parameters):
    required = os.environ.get(VARIABLE, "") not in ("", "0")
    if not required or not report.skipped or hasattr(report, "wasxfail"):
        return report
    reason = report.longrepr[2]
    devices = {value.partition(":")[0] for value in parameters if isinstance(value, str)}
    if "cuda" in devices or ("cpu" not in devices and re.search("GPU|CUDA", reason)):
        report.outcome = "failed"
        report.longrepr = f"{VARIABLE} is set, but this CUDA test did not run. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return _fail_if_cuda_was_skipped((yield), parameters)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_cuda_was_skipped((yield), ())
