"""Join the hosts of one model through `jax.distributed`, and check that they are alike."""

import dataclasses
import functools
import hashlib
import itertools
import logging
import socket
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax
from jax.extend.backend import register_backend_factory

import pallas_kernels
from jaxserve.checkpoint.fingerprint import sampled_fingerprint
from jaxserve.checkpoint.source import Source, read_config
from jaxserve.config import VERSION, EngineConfig
from jaxserve.core.loading.devices import choose_devices
from jaxserve.core.loading.draft_source import MTP, NGRAM
from jaxserve.core.runtime.hosts import broadcast
from jaxserve.errors import StartError
from jaxserve.ops.jax_settings import default_jax_settings

logger = logging.getLogger(__name__)

JOIN_SECONDS = 3600  # another host may still be downloading
SILENT_SECONDS = 20  # after which JAX ends every process of the cluster
_barriers = itertools.count()

# The flags that may differ. Weights are compared by their contents, and only the leader reads most.
_OWN_FLAGS = {
    *("model", "revision", "draft", "node_rank", "master_addr", "devices", "parallel_startup"),
    *("tokenizer", "served_model_name", "other_model_names", "chat_template", "lora_modules"),
    *("kv_cache_dir", "kv_cache_dir_size", "kv_offloading_size"),
}


def spans_hosts(config: EngineConfig) -> bool:
    """Whether the model lies on several hosts: by the flags, or on those of a trainer."""
    if config.nnodes > 1 or not jax.distributed.is_initialized():
        return config.nnodes > 1
    return len({device.process_index for device in choose_devices(config)}) > 1


@default_jax_settings()
def join(config: EngineConfig, takes_updates: bool) -> tuple[EngineConfig, bool]:
    """Wait for all hosts. Returns what this one is to start with, and the leader's `takes_updates`.

    If the hosts differ, each raises a StartError that says how.
    """
    facts = _facts(config)
    if config.nnodes > 1:
        _connect(config)
    else:  # a first collective gives the others only half a minute to come
        _client().wait_at_barrier(f"jaxserve {next(_barriers)}", 1000 * JOIN_SECONDS)
    facts["devices"] = choose_devices(config)[0].client.platform, jax.local_devices()[0].device_kind
    leader, *others = broadcast.gather({name: str(value) for name, value in facts.items()})
    differences = [
        f"{name} is {value} on host 0 and {other.get(name)} on host {rank}"
        for rank, other in enumerate(others, 1)
        for name, value in leader.items()
        if other.get(name) != value
    ]
    takes_updates = broadcast.gather(takes_updates)[0]
    if differences:
        if config.nnodes > 1:
            jax.distributed.shutdown()
        raise StartError(f"the hosts differ: {'; '.join(differences[:8])}")
    config = dataclasses.replace(config, parallel_startup=False)  # all must launch in one order
    if jax.process_index():  # it gets adapters and stored KV from the leader, in its records
        config = dataclasses.replace(
            config,
            lora_modules=(),
            kv_cache_dir=None,
            kv_cache_dir_size=EngineConfig.kv_cache_dir_size,
            kv_offloading_size=1 if config.offloads_kv else None,
        )
    return config, takes_updates


def _connect(config: EngineConfig) -> None:
    host, port = config.master_addr, config.master_port
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if config.node_rank == 0:
        try:  # JAX would crash without naming the cause
            socket.create_server((host, port), family=family).close()
        except OSError as error:
            raise StartError(f"host 0 cannot listen at {address}: {error.strerror}") from error
    logger.info("Waiting for %d hosts at %s", config.nnodes, address)
    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
    jax.distributed.initialize(
        address,
        config.nnodes,
        config.node_rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=JOIN_SECONDS,
        heartbeat_timeout_seconds=SILENT_SECONDS,
        shutdown_timeout_seconds=SILENT_SECONDS // 2,
    )
    # Gloo would listen at the address of this host's name, which may be loopback or a public one.
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # it sends nothing, and only chooses the route
        gloo = _jax.make_gloo_tcp_collectives(_client(), hostname=probe.getsockname()[0])
    make_client = functools.partial(xla_bridge.make_cpu_client, gloo)
    register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def _client() -> Any:
    return distributed.global_state.client


def _facts(config: EngineConfig) -> dict[str, Any]:
    """All that must be the same on every host, by the words that name it in an error."""

    def weights(source: Source) -> str:
        if config.load_format != "dummy":
            return sampled_fingerprint(source)
        return _digest(repr(read_config(source.folder_with(["config.json"]))).encode())

    folders = Path(__file__).parents[2], Path(pallas_kernels.__file__).parent
    code = (path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))
    names = (field.name for field in dataclasses.fields(config) if field.name not in _OWN_FLAGS)
    draft = config.draft
    return {
        "jaxserve's version": f"{VERSION}+{_digest(b''.join(code))}",
        "JAX's version": f"{jax.__version__} with jaxlib {jaxlib.__version__}",
        "the weights' digest": weights(Source(config.model, config.revision)),
        "--draft": weights(Source(draft)) if draft and draft not in (NGRAM, MTP) else draft,
        "the offloading of KV": config.offloads_kv,
        **{f"--{name.replace('_', '-')}": getattr(config, name) for name in names},
    }


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=4).hexdigest()
