"""The engine as the sampler of Tunix's RL learners. It needs `pip install jaxserve[tunix]`."""

from jaxserve.tunix.rollout import Rollout

__all__ = ["Rollout"]
