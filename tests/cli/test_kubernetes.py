"""The examples for Kubernetes fit its schemas, and the server's flags and routes."""

import kubernetes_validate
import pytest
import yaml

from jaxserve.cli.model_set import model_set
from jaxserve.frontend.server.app import PROBES
from tests.cli.test_vllm_flags import parsed
from tests.helpers.serving import ROOT


@pytest.mark.parametrize("name", ["replicas", "hosts"])
def test_an_example(name):
    text = (ROOT / "examples" / "kubernetes" / f"{name}.yaml").read_text()
    documents = [*yaml.safe_load_all(text.replace("$(RANK)", "1"))]
    for document in documents:
        kubernetes_validate.validate(document, kubernetes_validate.latest_version(), strict=True)
    pods = [x["spec"]["template"]["spec"] for x in documents if "template" in x["spec"]]
    assert pods
    for pod in pods:
        (container,) = pod["containers"]
        (config,) = model_set(args := parsed(" ".join(container["args"]))).configs
        cards = config.tensor_parallel_size * config.data_parallel_size // config.nnodes
        assert container["resources"]["limits"]["nvidia.com/gpu"] == cards
        pause = container["lifecycle"]["preStop"]["sleep"]["seconds"]
        assert pod["terminationGracePeriodSeconds"] > pause + args.drain_seconds + 15
        paths = [container[key]["httpGet"]["path"] for key in container if key.endswith("Probe")]
        assert (len(paths), {*paths} <= {*PROBES}) == (0 if args.headless else 3, True)
