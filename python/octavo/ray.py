"""Octavo as a Ray Serve application: `serve run octavo.ray:build_app model=MODEL`."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

try:
    from ray import serve
except ImportError as error:
    raise ImportError(f"{error}; run pip install 'octavo[ray]'") from error

from octavo._cli.config_file import Setting
from octavo._cli.flags import engine_options, json_object
from octavo._cli.parser import FlexibleArgumentParser
from octavo._cli.serve import add_service_flags, server_options
from octavo._options import EngineOptions
from octavo._server.options import ServerOptions
from octavo._server.replica import Replica

__all__ = ["build_app"]


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """An application of one deployment, "Octavo", whose replicas each run an engine.

    `args` has `model`, and any flag of `octavo serve` but `host`, `port` and `ssl_*`, by name: such
    as `{"model": "org/name", "kv_cache_dtype": "fp8"}`. Its `deployment_config` holds options of
    `ray.serve.deployment`, such as `num_replicas` and `autoscaling_config`. Values may be text, as
    they are on a command line. A bad one raises `ValueError` here, before any replica starts.
    """
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--deployment-config", type=json_object, default={})
    add_service_flags(parser)
    flags = parser.parse_args(list(_as_arguments(args, parser)))

    # A replica that Ray has given no GPU must fail, and not fall back on the CPU.
    engine = engine_options(flags)
    engine = dataclasses.replace(engine, device="cpu" if engine.device == "cpu" else "cuda")
    options = server_options(flags, engine)
    config = _deployment_config(engine, options, flags.deployment_config)
    deployment = serve.deployment(Replica).options(**config)
    return deployment.bind(engine, options, has_own_seed=flags.seed is None)


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"build_app: {message}")


def _as_arguments(args: Mapping[str, Any], parser: _Parser) -> Iterator[str]:
    given = {name.replace("-", "_"): value for name, value in args.items() if value is not None}
    if "model" not in given:
        parser.error("model is missing; give a hub name or a folder")
    yield os.fspath(given.pop("model"))
    for name, value in given.items():
        if name in ("host", "port") or name.startswith("ssl_"):
            parser.error(f"Ray Serve owns the {name}; set it in its http_options")
        yield from parser.words_for(Setting(name.replace("_", "-"), _as_text(value), "args"))


def _as_text(value: object) -> str | list[str] | bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, list | tuple):
        return [str(each) for each in value]
    return json.dumps(dict(value)) if isinstance(value, Mapping) else str(value)


def _deployment_config(
    engine: EngineOptions, options: ServerOptions, given: Mapping[str, Any]
) -> dict[str, Any]:
    gpus = 0 if engine.device == "cpu" else engine.tensor_parallel_size
    return {
        "name": "Octavo",
        "max_ongoing_requests": options.max_queue_len,  # Ray's 5 would leave the batch empty.
        "graceful_shutdown_timeout_s": options.shutdown_timeout,
        "health_check_period_s": 2,
        **given,
        "ray_actor_options": {"num_gpus": gpus, **given.get("ray_actor_options", {})},
    }
