"""Replicas on a Ray cluster of one node, which is started as the docs say, and kept to loopback."""

import contextlib
import json
import os
import secrets
import tempfile
from pathlib import Path

import pytest
import replicas
from running import one_line_error
from serving import (
    COMPLETIONS,
    ENDLESS,
    HELLO,
    MESSAGES,
    RESPONSES,
    ROOMY,
    Client,
    conversing,
    prometheus,
    serve,
    wait_for,
)

import octavo

pytest.importorskip("ray")

from octavo.ray import build_app

HERE = Path(__file__).parent


def private_environment(home):
    # Even with its statistics off, Ray asks metadata servers which cloud it is in, unless this file
    # tells it, and then reports that they are off, unless it has no address to report to.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too: the node's address is loopback.
        "RAY_preload_python_modules": "ray_on_loopback",
        "PYTHONPATH": os.pathsep.join(map(str, [Path(octavo.__file__).parents[1], HERE])),
        "RAY_worker_niceness": "0",
        "RAY_memory_monitor_refresh_ms": "0",
        "VLLM_API_KEY": "",
        "no_proxy": "*",
    }


def application(name, model, deployment, **args):
    usual = {
        "model": str(model),
        "served_model_name": "tiny",
        "device": "cpu",
        "hf_overrides": json.loads(ROOMY[1]),
        "num_gpu_blocks_override": ROOMY[3],
        "deployment_config": deployment | {"ray_actor_options": {"num_cpus": 0}},
    }
    return {
        "name": name,
        "route_prefix": f"/{name}",
        "import_path": "octavo.ray:build_app",
        "args": usual | args,
    }


@pytest.fixture(scope="module")
def cluster(tiny_model):
    """Its head process, and its HTTP port."""
    gcs_port, client_port, http_port = replicas.free_ports(3)
    scaling = {
        "min_replicas": 1,
        "max_replicas": 2,
        "target_ongoing_requests": 2,
        "upscale_delay_s": 0,
        "downscale_delay_s": 1,
        "look_back_period_s": 2,
        "metrics_interval_s": 0.5,
    }
    config = {
        "http_options": {"host": "127.0.0.1", "port": http_port},
        "applications": [
            application("pair", tiny_model, {"num_replicas": 2}, max_body_bytes="10K"),
            application("keyed", tiny_model, {}, api_key="one"),
            application(
                "elastic",
                tiny_model,
                {"autoscaling_config": scaling},
                max_num_batched_tokens="300k",
                step_timeout=5,
            ),
        ],
    }
    # The path of a Unix socket must be short, and pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        home = Path(folder)
        (home / "serve.yaml").write_text(json.dumps(config))
        environment = private_environment(home)

        def start(name, *arguments):
            process = replicas.background(home / name, "-m", *arguments, **environment)
            return running.enter_context(process)

        head = start(
            "head.log",
            *("ray.scripts.scripts", "start", "--head", "--block", "--port", gcs_port),
            *("--node-ip-address", "127.0.0.1", "--include-dashboard", "false"),
            *("--ray-client-server-port", client_port, "--dashboard-agent-listen-port", 0),
            *("--num-cpus", 1, "--num-gpus", 0, "--resources", '{"TPU": 0}'),
            *("--object-store-memory", 10**8, "--no-monitor"),
            *("--min-worker-port", 0, "--max-worker-port", 0),
        )
        wait_for(lambda: "runtime started" in (home / "head.log").read_text() or head.poll())
        assert head.poll() is None, (home / "head.log").read_text()
        start(
            "serve.log",
            *("ray.scripts.scripts", "serve", "run", home / "serve.yaml"),
            *("--address", f"127.0.0.1:{gcs_port}"),
        )
        try:
            for name in ("pair", "keyed", "elastic"):
                wait_for(lambda name=name: replicas.is_up(Client(http_port, f"/{name}")))
            yield head, http_port
            assert replicas.addresses(head) == {"127.0.0.1"}
        finally:
            print((home / "serve.log").read_text()[-20_000:])


@pytest.fixture(scope="module")
def pair(cluster):
    return Client(cluster[1], "/pair")


@pytest.fixture(scope="module")
def elastic(cluster):
    return Client(cluster[1], "/elastic")


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve(tiny_model, *ROOMY) as running:
        yield running


def loads(client):
    """The requests that each replica runs. Nothing, if the one that was asked died meanwhile."""
    status, text = client.fetch("/metrics")
    families = prometheus.text_string_to_metric_families(text.decode() if status == 200 else "")
    running = [each for each in families if each.name == "vllm:num_requests_running"]
    return {sample.labels["replica"]: sample.value for each in running for sample in each.samples}


def loads_of(client, count):
    """Once there are so many replicas."""
    return wait_for(lambda: found if len(found := loads(client)) == count else None)


def processes(head, name):
    title = f"ray::ServeReplica:{name}:Octavo"
    found = []
    for member in replicas.family(head):
        with contextlib.suppress(replicas.psutil.NoSuchProcess):
            found += [member] * "".join(member.cmdline()).startswith(title)
    return found


def test_the_answers_are_the_servers(pair, server):
    replicas.check_same_answers(pair, server)
    for path, body in (("/tokenize", {"prompt": "the cat"}), ("/version", None), ("/what", None)):
        assert pair.fetch(path, body) == server.fetch(path, body)
    assert pair.refusal(COMPLETIONS, {"prompt": "a" * 11_000})[0] == 413


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_responses_and_messages_are_the_servers(pair, server, path):
    def text(client):
        events = client.ask(path, conversing(path, seed=1, ignore_eos=True, stream=True))
        deltas = [each["delta"] for each in events if "delta" in each]
        return "".join(each if path == RESPONSES else each.get("text", "") for each in deltas)

    before = pair.metrics()["generation_tokens_total"]
    assert text(pair) == text(server) != ""
    assert pair.metrics()["generation_tokens_total"] == before + 8
    bad = conversing(path, top_p=7)
    assert pair.refusal(path, bad) == server.refusal(path, bad)
    assert pair.refusal(path, conversing(path, user="a" * 11_000))[0] == 413


def test_any_replica_goes_on_from_a_stored_response(pair):
    first = pair.ask(RESPONSES, conversing(RESPONSES, seed=1))
    whole = conversing(RESPONSES, [*HELLO, *first["output"], *HELLO])
    tokens = len(pair.ask(f"{RESPONSES}/render", whole)["token_ids"])
    linked = conversing(RESPONSES, previous_response_id=first["id"])
    assert pair.ask(RESPONSES, linked)["usage"]["input_tokens"] == tokens
    endless = linked | {"max_output_tokens": 390_000, "ignore_eos": True, "stream": True}
    with contextlib.ExitStack() as held:
        for _ in range(30):
            connection = held.enter_context(contextlib.closing(pair.start(RESPONSES, endless)))
            response = held.enter_context(connection.getresponse())
            assert response.readline() == b"event: response.created\n"
            if all(loads_of(pair, 2).values()):
                break
        assert all(loads_of(pair, 2).values())
    wait_for(lambda: sum(loads_of(pair, 2).values()) == 0)
    assert pair.refusal(RESPONSES, linked | {"previous_response_id": "resp_0"})[0] == 400


def test_a_replica_checks_keys(cluster):
    keyed = Client(cluster[1], "/keyed")
    for path in (RESPONSES, MESSAGES):
        assert keyed.refusal(path, conversing(path))[0] == 401
        for header in ({"x-api-key": "one"}, {"Authorization": "Bearer one"}):
            assert keyed.fetch(path, conversing(path), header)[0] == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [COMPLETIONS, RESPONSES, MESSAGES])
def test_a_disconnect_aborts(pair, path, stream):
    endless = conversing(path, max_tokens=390_000, ignore_eos=True)
    body = ENDLESS if path == COMPLETIONS else endless
    with contextlib.closing(pair.start(path, body | {"stream": stream})):
        wait_for(lambda: sum(loads_of(pair, 2).values()) == 1)
    wait_for(lambda: sum(loads_of(pair, 2).values()) == 0)


def test_killing_a_replica_fails_only_its_own_requests(cluster, pair, server):
    expected = replicas.short_answers(server)
    with replicas.load_on_both(pair, lambda: loads_of(pair, 2).values()) as streams:
        before = loads_of(pair, 2)
        victim = processes(cluster[0], "pair")[0]
        victim.kill()
        wait_for(lambda: any(stream.is_broken() for stream in streams))
        (survivor,) = wait_for(
            lambda: left if len(left := before.keys() & loads(pair)) == 1 else None
        )
        replicas.check_survival(pair, streams, len(streams) - before[survivor], expected)
    assert set(loads_of(pair, 2)) & set(before) == {survivor}
    assert replicas.short_answers(pair) == expected


def test_replicas_follow_the_load(cluster, elastic):
    assert len(processes(cluster[0], "elastic")) == 1
    with contextlib.ExitStack() as held:
        for _ in range(4):
            held.enter_context(contextlib.closing(replicas.Stream(elastic, "the")))
        assert sorted(loads_of(elastic, 2).values()) == [0, 4]
    wait_for(lambda: len(processes(cluster[0], "elastic")) == 1)


def test_a_replica_whose_engine_hangs_is_replaced(elastic):
    before = loads_of(elastic, 1)
    status, message = elastic.refusal(COMPLETIONS, {"prompt": [5] * 300_000, "max_tokens": 1})
    assert status == 500 and "--step-timeout" in message
    wait_for(lambda: loads_of(elastic, 1).keys() != before.keys())
    assert elastic.ask(COMPLETIONS, replicas.SHORT)["usage"]["completion_tokens"] == 8


def built(**args):
    return build_app({"model": "org/name"} | args)._bound_deployment


def test_arguments_may_be_text_or_typed():
    text = built(enable_prefix_caching="false", max_model_len="2K", hf_overrides='{"a": 1}')
    typed = built(enable_prefix_caching=False, max_model_len=2048, hf_overrides={"a": 1})
    assert text.init_args == typed.init_args
    engine = typed.init_args[0]
    assert (engine.enable_prefix_caching, engine.max_model_len) == (False, 2048)
    options = built(api_key=["a", "b"], enable_auto_tool_choice=False).init_args[1]
    assert options.api_keys == ["a", "b"]


def test_a_replica_asks_for_a_gpu_unless_it_is_for_the_cpu():
    on_gpu = built(deployment_config={"ray_actor_options": {"num_cpus": 4}})
    assert on_gpu.init_args[0].device == "cuda"
    assert (on_gpu.ray_actor_options["num_gpus"], on_gpu.ray_actor_options["num_cpus"]) == (1, 4)
    assert built(tensor_parallel_size=4).ray_actor_options["num_gpus"] == 4
    assert built(device="cpu").ray_actor_options["num_gpus"] == 0


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"model": None}, "model is missing"),
        ({"port": 1}, "http_options"),
        ({"kv_cache_dtype": "int4"}, "int4"),
        ({"swap_space": 4}, "--swap-space"),
        ({"api_key": False}, "api-key needs a value"),
        ({"max_n": 0}, "--max-n"),
    ],
)
def test_bad_arguments_are_refused_before_any_replica_starts(args, cause):
    with one_line_error(ValueError, cause):
        built(**args)
