"""Two servers behind vllm-router, with its cache-aware policy."""

import contextlib

import pytest
import replicas
from serving import CHAT, COMPLETIONS, ENDLESS, HELLO, ROOMY, Client, serve, wait_for

pytest.importorskip("vllm_router")


@pytest.fixture(scope="module")
def servers(tiny_model):
    with serve(tiny_model, *ROOMY) as first, serve(tiny_model, *ROOMY) as second:
        yield [first, second]


@pytest.fixture(scope="module")
def router(servers, tmp_path_factory):
    port, metrics_port = replicas.free_ports(2)
    with replicas.background(
        tmp_path_factory.mktemp("router") / "log",
        *("-m", "vllm_router.launch_router", "--policy", "cache_aware"),
        *("--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port),
        *("--worker-urls", *(server.url for server in servers)),
        *("--health-check-interval-secs", 1, "--cb-failure-threshold", 1),
        *("--cb-timeout-duration-secs", 1),
        no_proxy="*",
        NO_PROXY="*",
    ) as process:
        client = Client(port)
        wait_for(lambda: replicas.is_up(client))
        yield client
        assert replicas.addresses(process) == {"127.0.0.1"}


def loads(servers):
    return [server.metrics()["num_requests_running"] for server in servers]


def test_the_answers_are_a_servers(router, servers):
    replicas.check_same_answers(router, servers[0])


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_a_prefix_returns_to_the_replica_that_holds_it(router, servers, path):
    def body(text):
        turn = {"messages": [{"role": "user", "content": text}]}
        return (turn if path == CHAT else {"prompt": text}) | {"max_tokens": 1}

    def replica_for(text):
        before = servers[0].metrics()["prompt_tokens_total"]
        router.ask(path, body(text))
        return int(servers[0].metrics()["prompt_tokens_total"] == before)

    # A new prompt goes to the less busy replica, and a known one where it has been.
    first, second = f"1 {path} " * 20, f"2 {path} " * 20
    counted = [server.metrics()["prompt_tokens_total"] for server in servers]
    endless = body(first) | {"max_tokens": ENDLESS["max_tokens"], "ignore_eos": True}
    with contextlib.closing(router.start(path, endless)):
        wait_for(lambda: sum(loads(servers)) == 1)
        home = loads(servers).index(1)
        wait_for(lambda: servers[home].metrics()["prompt_tokens_total"] > counted[home])
        assert replica_for(second) == 1 - home
    wait_for(lambda: sum(loads(servers)) == 0)
    for ending in "abcd":
        assert (replica_for(first + ending), replica_for(second + ending)) == (home, 1 - home)


def test_render_gives_the_tokens_of_the_prompt(servers):
    ask, wanted = servers[0].ask, {"max_tokens": 1, "return_token_ids": True}
    for path, body in ((COMPLETIONS, {"prompt": ["a cat", "a dog"]}), (CHAT, {"messages": HELLO})):
        choices = ask(path, body | wanted)["choices"]
        tokens = [{"token_ids": choice["prompt_token_ids"]} for choice in choices]
        assert ask(f"{path}/render", body) == (tokens[0] if path == CHAT else tokens)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts(router, servers, stream):
    with contextlib.closing(router.start(COMPLETIONS, ENDLESS | {"stream": stream})):
        wait_for(lambda: sum(loads(servers)) == 1)
    wait_for(lambda: sum(loads(servers)) == 0)


def test_killing_a_replica_fails_only_its_own_requests(router, servers, tiny_model):
    expected = replicas.short_answers(servers[0])
    with replicas.load_on_both(router, lambda: loads(servers)) as streams:
        lost = loads(servers)[1]
        servers[1].process.kill()
        replicas.check_survival(router, streams, lost, expected)

        with serve(tiny_model, *ROOMY, "--port", servers[1].port) as restarted:
            prompts = (f"{number}" * 30 for number in range(10**6))

            def is_used():
                router.ask(COMPLETIONS, replicas.SHORT | {"prompt": next(prompts)})
                return restarted.metrics()["generation_tokens_total"]

            wait_for(is_used)
