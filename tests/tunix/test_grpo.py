"""Tunix's own learner, on the engine's rollouts."""

import runpy

import numpy as np
import pytest

from tests.helpers.serving import ROOT, few_programs

pytest.importorskip("tunix", reason="`make test-tunix` installs it")


def test_the_reward_rises():
    main = runpy.run_path(str(ROOT / "examples" / "tunix_grpo.py"))["main"]
    with few_programs():
        curve = main(["--steps", "25"])
    assert curve[0] < 0.03
    assert np.mean(curve[-10:]) > 0.09  # which it earns once it answers with a digit
