import os

import pytest

from nojit import DeviceError
from nojit.cuda import driver

# JAX would otherwise take most of a GPU's memory in each test process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def why_there_is_no_gpu():
    try:
        driver.library()
    except DeviceError as error:
        return str(error)
    return None


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail unless a test that is marked gpu passes")


def pytest_configure(config):
    is_xdist_worker = hasattr(config, "workerinput")
    if config.getoption("--require-gpu") and not is_xdist_worker:
        if reason := why_there_is_no_gpu():
            raise pytest.UsageError(f"--require-gpu: {reason}")
        config.pluginmanager.register(GpuGate())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_there_is_no_gpu()):
        pytest.skip(reason)


def pytest_itemcollected(item):
    # A report has no markers, and its keywords also hold each parameter's id, which may be "gpu".
    if item.get_closest_marker("gpu"):
        item.user_properties.append(("needs", "gpu"))


class GpuGate:
    """Fails a run in which every GPU test was skipped."""

    passed = False

    def pytest_runtest_logreport(self, report):
        self.passed |= report.when == "call" and report.passed and ("needs", "gpu") in report.user_properties

    def pytest_sessionfinish(self, session):
        if not self.passed:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if not self.passed:
            terminalreporter.write_line("--require-gpu: no test that is marked gpu passed", red=True)
