"""A pytest plugin that skips what this machine cannot run, and under CI=true fails any other skip.

A test that is skipped for a missing browser or package would otherwise go unnoticed for ever.
"""

import os

import jax
import pytest

from pallas_kernels.backends import BACKENDS, installed_backends


def reason_to_skip(item):
    """Why the test's `gpu`, `triton` or `mosaic` marker rules it out here, or None."""
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        return "needs an NVIDIA card"
    for backend in BACKENDS:
        if item.get_closest_marker(backend) and backend not in installed_backends():
            return f"jax {jax.__version__} cannot run the {backend} kernels"
    return None


def pytest_runtest_setup(item):
    if reason := reason_to_skip(item):
        pytest.skip(reason)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and not reason_to_skip(item):
        _fail_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """For a whole module that is skipped, as `pytest.importorskip` does."""
    report = yield
    if report.skipped:
        _fail_in_ci(report)
    return report


def _fail_in_ci(report):
    if os.environ.get("CI") == "true":
        *_, reason = report.longrepr
        report.outcome, report.longrepr = "failed", f"CI=true allows no such skip. {reason}"
