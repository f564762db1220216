"""Agent frameworks, with their default settings, complete a tool loop."""

import asyncio

import pytest
from scripted import call, serve_scripted, think


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    """A server without parser flags, which the usual variables lead every client to."""
    with (
        serve_scripted(tiny_model, tmp_path_factory.mktemp("frameworks")) as scripted,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in {
            "OPENAI_BASE_URL": f"{scripted.server.url}/v1",
            "OPENAI_API_KEY": "none",
            "ANTHROPIC_BASE_URL": scripted.server.url,
            "ANTHROPIC_API_KEY": "none",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            "no_proxy": "*",
        }.items():
            patch.setenv(name, value)
        # The last cue is in the prompt only if the thought, the call and its result all came back.
        turn = f"<think>Look it up.</think>{call('weather', city='Oslo')}</s><s>tool snow in Oslo"
        first = think("Look it up.") + call("weather", city="Oslo")
        scripted.says({"How is Oslo?": first, turn: "It snows."})
        yield scripted


def weather(city: str) -> str:
    """Tells the weather."""
    return f"snow in {city}"


def test_openai_agents(model):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    tools = [agents.function_tool(weather)]
    agent = agents.Agent(name="A", model="tiny", instructions="Be brief.", tools=tools)

    async def run():  # In one event loop, since the library keeps its connections.
        whole = await agents.Runner.run(agent, "How is Oslo?")
        streamed = agents.Runner.run_streamed(agent, "How is Oslo?")
        async for _ in streamed.stream_events():
            pass
        return whole, streamed

    for result in asyncio.run(run()):
        assert (result.final_output, len(result.raw_responses)) == ("It snows.", 2)
    model.server.logged("POST /v1/responses 200")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("provider", "route"), [("openai", "responses"), ("anthropic", "messages")]
)
def test_pydantic_ai(model, provider, route, stream):
    pydantic_ai = pytest.importorskip("pydantic_ai")

    async def run():
        async with pydantic_ai.Agent(f"{provider}:tiny", tools=[weather]) as agent:
            if not stream:
                return (await agent.run("How is Oslo?")).output
            async with agent.run_stream("How is Oslo?") as result:
                return await result.get_output()

    assert asyncio.run(run()) == "It snows."
    model.server.logged(f"POST /v1/{route} 200")
    assert "chat/completions 200" not in "".join(model.server.log)
