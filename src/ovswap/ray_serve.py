"""ovswap on Ray Serve: `serve run ovswap.ray_serve:app config=config.yaml replicas=2`"""

from pathlib import Path
from typing import Any

from ray import serve

from ovswap.app.ray_ingress import Ingress
from ovswap.app.ray_replica import Replica
from ovswap.config.formats import read_config
from ovswap.config.values import Section, Value, wrap
from ovswap.errors import ConfigError

__all__ = ["app"]


def app(arguments: dict[str, Any]) -> Any:
    """Takes `config`, a file that every node can read; `replicas`; and `cpus` for each."""
    given = Section(wrap(dict(arguments), Path("the application's arguments")), [])
    file = Path(given.require("config").text()).absolute()
    replicas, cpus = given.read("replicas", Value.count, 1), given.read("cpus", Value.number, 1.0)
    given.warn_of_unknown_keys()
    if given.warnings:
        raise ConfigError(given.warnings[0])
    config = read_config(file)
    # Ray turns to another replica when one is full, so the real queue is left to ovswap.
    capacity = 4 * config.policy.max_queue
    replica = serve.deployment(
        Replica,
        name="replica",
        num_replicas=replicas,
        max_ongoing_requests=capacity,
        ray_actor_options={"num_cpus": cpus},
    )
    ingress = serve.deployment(
        Ingress,
        name="ingress",
        max_ongoing_requests=capacity * replicas,
        ray_actor_options={"num_cpus": 0},
    )
    return ingress.bind(replica.bind(str(file)), str(file))
