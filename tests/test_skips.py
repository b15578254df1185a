"""Under CI=true only the markers for a card or a kernel backend may skip a test."""

import os
import re
import subprocess
import sys

import pytest

from pallas_kernels.backends import installed_backends
from tests.helpers.serving import ROOT

TESTS = """
import pytest

@pytest.fixture
def browser():
    pytest.skip("needs a browser")

@pytest.mark.gpu
def test_card(): pass

@pytest.mark.gpu
@pytest.mark.skipif(True, reason="needs a package")
def test_card_and_package(): pass

@pytest.mark.xfail
def test_expected_failure(): assert False

@pytest.mark.skipif(True, reason="needs a package")
def test_skipif(): pass

def test_fixture(browser): pass

def test_body(): pytest.skip("needs a compiler")

@pytest.mark.{backend}
def test_backend_that_is_installed(browser): pass
"""
MODULE = "import pytest; pytest.importorskip('a_package_that_is_absent')"
UNEXCUSED = {
    "test_skipif",
    "test_fixture",
    "test_body",
    "test_backend_that_is_installed",
    "test_module",
}


@pytest.mark.parametrize(("ci", "wanted"), [("true", UNEXCUSED), ("", set())])
def test_a_skip_for_a_missing_tool_fails_only_in_ci(tmp_path, ci, wanted):
    (tmp_path / "test_cases.py").write_text(TESTS.format(backend=installed_backends()[0]))
    (tmp_path / "test_module.py").write_text(MODULE)
    flags = ["-p", "tests.helpers.skips", "--continue-on-collection-errors", "-rfE"]
    variables = {"CI": ci, "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *flags],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    failed = re.findall(r"^(?:FAILED|ERROR) (?:\S+::)?(\w+)", done.stdout, re.MULTILINE)
    assert (set(failed), done.returncode) == (wanted, int(bool(wanted))), done.stdout
    assert f"{7 - len(wanted)} skipped, 1 xfailed" in done.stdout
