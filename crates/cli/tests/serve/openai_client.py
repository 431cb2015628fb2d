"""Drives two servers of SmolLM2 with OpenAI's client, and holds all they send to OpenAI's schemas.

python openai_client.py PLAIN_URL TOOLS_URL    # the second one's template has tools and reasoning
"""

import base64
import json
import math
import os
import struct
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Literal

import openai
from jsonschema import Draft202012Validator
from pydantic import BaseModel

QUESTION: Any = [{"role": "user", "content": "What is the capital of France?"}]
SCHEMA_OF = {
    "chat.completion": "CreateChatCompletionResponse",
    "chat.completion.chunk": "CreateChatCompletionStreamResponse",
    "text_completion": "CreateCompletionResponse",
    "model": "Model",
}
checked: set[str] = set()


class Place(BaseModel):
    """A schema with few enough values that a small model ends soon."""

    city: Literal["Paris", "Rome"]
    capital: bool


def with_nulls(schema: object) -> object:
    """Spells OpenAPI 3.0's `nullable`, which the schemas still use, as JSON Schema does."""
    if isinstance(schema, list):
        return [with_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rest = {key: with_nulls(value) for key, value in schema.items() if key != "nullable"}
    return {"anyOf": [rest, {"type": "null"}]} if schema.get("nullable") else rest


@cache
def validator(name: str) -> Draft202012Validator:
    """The validator of one of OpenAI's schemas."""
    path = Path(os.environ["HEADSPAN_OPENAI_SCHEMAS"]) / "schemas.json"
    components = with_nulls(json.loads(path.read_text(encoding="utf-8"))["components"])
    return Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components})


def validate(body: dict[str, Any], streamed: bool) -> None:
    """Checks a body or a chunk, less the three things that clients need and the schemas forbid."""
    if "error" in body:
        name = "ErrorResponse"
    elif body["object"] == "list":
        name = "CreateEmbeddingResponse" if "usage" in body else "ListModelsResponse"
    else:
        name = SCHEMA_OF[body["object"]]
    for item in body["data"] if name == "CreateEmbeddingResponse" else []:
        if isinstance(item["embedding"], str):
            packed = base64.b64decode(item["embedding"], validate=True)
            item["embedding"] = [value for (value,) in struct.iter_unpack("<f", packed)]
    for choice in body["choices"] if name == "CreateCompletionResponse" else []:
        if streamed and choice["finish_reason"] is None:
            choice["finish_reason"] = "length"
        if choice["logprobs"] and choice["logprobs"]["token_logprobs"][:1] == [None]:
            del choice["logprobs"]["token_logprobs"][0], choice["logprobs"]["top_logprobs"][0]
    validator(name).validate(body)
    checked.add(name)


def connect(url: str, key: str, received: list[str]) -> openai.OpenAI:
    """A client that keeps the text of every response."""
    hooks = {"response": [lambda response: received.append(response.read().decode())]}
    http = openai.DefaultHttpxClient(event_hooks=hooks)
    return openai.OpenAI(base_url=url, api_key=key, http_client=http, max_retries=0)


def refusal(kind: type[openai.APIStatusError], call: Callable[[], object]) -> openai.APIStatusError:
    """The error that a call must raise."""
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def chat(client: openai.OpenAI) -> None:
    """Whole and streamed replies, choices, seeds, stop strings, and structure."""
    asked: dict[str, Any] = {"model": "m", "messages": QUESTION, "max_completion_tokens": 8}
    greedy: dict[str, Any] = {**asked, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**greedy).choices[0]
    assert "Paris" in whole.message.content, whole
    tokens = whole.logprobs.content
    assert (
        b"".join(bytes(token.bytes) for token in tokens).decode().startswith(whole.message.content)
    )
    assert all(token.top_logprobs[0].logprob == token.logprob for token in tokens)
    with client.chat.completions.stream(**greedy, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert streamed.choices[0].message.content == whole.message.content
    assert streamed.usage and streamed.usage.completion_tokens == len(tokens)

    stopped = client.chat.completions.create(**greedy, stop=[" of"]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("The capital", "stop"), stopped
    sampled = [client.chat.completions.create(**asked, n=2, seed=5, temperature=2) for _ in "ab"]
    assert sampled[0].choices == sampled[1].choices
    assert sampled[0].choices[0].message != sampled[0].choices[1].message

    parsed = client.chat.completions.parse(model="m", messages=QUESTION, response_format=Place)
    assert isinstance(parsed.choices[0].message.parsed, Place)
    anything = client.chat.completions.create(**asked, response_format={"type": "json_object"})
    assert (anything.choices[0].message.content or "").lstrip().startswith("{")


def completions(client: openai.OpenAI) -> None:
    """Text and token ids, `echo`, the cache, and the routes beside OpenAI's."""
    root = str(client.base_url).removesuffix("v1/")
    text = "One, two, three, four, " * 10 + "naïve 🌍"
    ids: Any = client.post(f"{root}tokenize", body={"prompt": text}, cast_to=object)
    spelt = client.post(f"{root}detokenize", body={"tokens": ids["tokens"]}, cast_to=object)
    assert spelt == {"prompt": text}

    asked: dict[str, Any] = {"model": "m", "max_tokens": 2, "temperature": 0}
    first = client.completions.create(**asked, prompt=text)
    again = client.completions.create(**asked, prompt=[ids["tokens"]])
    assert again.choices == first.choices and again.usage
    assert again.usage.prompt_tokens_details and again.usage.prompt_tokens_details.cached_tokens
    chunks = client.completions.create(**asked, prompt=text, stream=True, logprobs=1)
    assert "".join(chunk.choices[0].text for chunk in chunks) == first.choices[0].text
    echoed = client.completions.create(**asked, prompt=text, echo=True, logprobs=1).choices[0]
    assert echoed.text == text + first.choices[0].text and echoed.logprobs
    assert len(echoed.logprobs.token_logprobs or []) == ids["count"] + 2


def embeddings(client: openai.OpenAI) -> None:
    """Base64, which the client asks for by itself, and floats."""
    packed = client.embeddings.create(model="m", input=["a cat", "a dog"]).data
    plain = client.embeddings.create(model="m", input=["a cat", "a dog"], encoding_format="float")
    assert math.isclose(math.hypot(*packed[1].embedding), 1, abs_tol=1e-5)
    assert math.dist(packed[1].embedding, plain.data[1].embedding) < 1e-6
    assert math.dist(packed[0].embedding, packed[1].embedding) > 1e-2


def tools_and_reasoning(client: openai.OpenAI) -> None:
    """A streamed call, its result in the history, and reasoning."""
    asked: dict[str, Any] = {"model": "m", "temperature": 0}
    tools = [openai.pydantic_function_tool(Place, description="Looks up.")]
    named: Any = {"type": "function", "function": {"name": "Place"}}
    with client.chat.completions.stream(
        **asked, messages=QUESTION, tools=tools, tool_choice=named
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls or []
    assert choice.finish_reason == "tool_calls" and isinstance(
        call.function.parsed_arguments, Place
    )
    history: Any = [
        *QUESTION,
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": "Yes"},
    ]
    more = client.chat.completions.create(
        **asked, messages=history, tools=tools, tool_choice="required", parallel_tool_calls=False
    )
    assert more.choices[0].finish_reason == "tool_calls"

    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    asked |= {"messages": QUESTION, "max_tokens": 4, "extra_body": thinking}
    thought = client.chat.completions.create(**asked).choices[0].message.to_dict()
    deltas = [
        chunk.choices[0].delta for chunk in client.chat.completions.create(**asked, stream=True)
    ]
    pieces = [str(delta.to_dict().get("reasoning_content", "")) for delta in deltas]
    assert thought["reasoning_content"] == "".join(pieces) and not thought["content"]


def main() -> None:
    """Runs everything, and then checks what came over the wire."""
    received: list[str] = []
    plain, with_tools = (connect(url, "sesame", received) for url in sys.argv[1:])
    assert plain.models.list().data == [plain.models.retrieve("m")]
    chat(plain)
    completions(plain)
    embeddings(plain)
    tools_and_reasoning(with_tools)

    refusal(openai.AuthenticationError, connect(sys.argv[1], "wrong", received).models.list)
    refusal(openai.NotFoundError, lambda: plain.completions.create(model="other", prompt="a"))
    long = refusal(
        openai.BadRequestError, lambda: plain.completions.create(model="m", prompt=[1] * 2000)
    )
    assert long.code == "context_length_exceeded"
    assert refusal(openai.BadRequestError, lambda: tools_and_reasoning(plain)).param == "tools"

    for text in received:
        if text.startswith("{"):
            # OpenAI has no schemas for /tokenize and /detokenize.
            if not json.loads(text).keys() & {"tokens", "prompt"}:
                validate(json.loads(text), streamed=False)
            continue
        *events, done = (line[6:] for line in text.split("\n") if line.startswith("data: "))
        assert done == "[DONE]"
        for event in events:
            validate(json.loads(event), streamed=True)
    assert len(checked) == 7, checked


if __name__ == "__main__":
    main()
