"""LangChain's ChatOpenAI, over chat completions and over responses."""

import functools
import operator
from typing import Literal

import pydantic
import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAI

QUESTION = "What is the capital of France?"


class Capital(pydantic.BaseModel):
    """Names a capital."""

    city: Literal["Berlin", "Paris", "Rome"]
    in_europe: bool


@tool
def weather(city: Literal["Berlin", "Paris", "Rome"]) -> str:
    """Gives the weather in a city."""
    return f"It is snowing in {city}."


def settings(server):
    return {
        "base_url": f"{server.url}/v1",
        "api_key": "any",
        "model": "real",
        "temperature": 0,
        "max_tokens": 48,
        "max_retries": 0,
    }


@pytest.fixture(params=["chat", "responses"])
def model(server, request):
    return ChatOpenAI(**settings(server), stream_usage=True, use_responses_api=request.param == "responses")


def join(chunks):
    return functools.reduce(operator.add, chunks)


def test_a_stream_equals_the_whole_answer(model):
    whole, chunks = model.invoke(QUESTION), list(model.stream(QUESTION))
    assert "Paris" in whole.text
    assert (join(chunks).text, len(chunks) > 2) == (whole.text, True)
    assert join(chunks).usage_metadata["total_tokens"] == whole.usage_metadata["total_tokens"]
    assert "Rome" in model.invoke([HumanMessage(QUESTION), join(chunks), HumanMessage("And of Italy?")]).text


def test_a_call_and_its_result(model):
    messages = [HumanMessage("What is the weather in Paris?")]
    forced = model.bind_tools([weather], tool_choice="any", parallel_tool_calls=False)
    for reply in [forced.invoke(messages), join(forced.stream(messages))]:
        (call,) = reply.tool_calls
        assert (call["name"], call["args"]) == ("weather", {"city": "Paris"})
    messages += [reply, weather.invoke(call)]
    last = model.bind_tools([weather]).invoke(messages, max_tokens=8)
    assert last.text
    assert last.usage_metadata["input_tokens"] > reply.usage_metadata["total_tokens"]


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(model, method):
    typed = model.with_structured_output(Capital, method=method)
    whole = typed.invoke(f"{QUESTION} Answer in JSON.")
    assert isinstance(whole, Capital)
    assert list(typed.stream(f"{QUESTION} Answer in JSON."))[-1] == whole


def test_an_agent_gives_a_typed_answer(model):
    agent = create_agent(model, response_format=ProviderStrategy(Capital))
    state = agent.invoke({"messages": [HumanMessage(f"{QUESTION} Answer in JSON.")]})
    assert state["structured_response"].city == "Paris"


def test_too_long_a_prompt_is_recognised(model):
    with pytest.raises(ContextOverflowError):
        model.invoke("word " * 20_000)


def test_completions(server):
    model = OpenAI(**settings(server) | {"max_tokens": 6})
    first, second = model.batch(["The capital of France is", "The capital of Italy is"])
    assert ("Paris" in first, "Rome" in second) == (True, True)
    assert "".join(model.stream("The capital of France is")) == first
