"""The real `openai` client on an engine in this process, against the engine's own methods."""

import asyncio
import gc
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.helpers import faulty_engine
from tests.text.chat.families import ASK, TOOLS, calling, saying, speaker, written
from tests.tools.openai_api.servers import Gate, wait_until
from tests.training.adapters import random_lora
from tpullm import ConfigError, Engine, SamplingParams, TpullmError, openai_client
from tpullm.training import Example

MODEL = "tpullm"
FLAT_TOOLS = [{"type": "function", **tool["function"], "strict": False} for tool in TOOLS]
CALLS = calling(
    ("get", {"city": "Rome"}), ("get_time", {}), content="Let me see.", reasoning_content="Hm, so."
)
ENDLESS = {"model": MODEL, "prompt": "a", "max_tokens": 1000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def engine():
    return speaker("hermes", check_invariants=True)


def client_that_says(engine, message):
    return openai_client(engine, sampling_params=saying(engine, written(engine, message)))


def test_a_chat_is_the_engines_and_a_trainer_gets_its_ids_and_logprobs(engine):
    outputs = {}
    client = openai_client(engine, outputs=outputs)
    response = client.chat.completions.create(model=MODEL, messages=ASK, n=2, seed=3, max_tokens=9)
    ChatCompletion.model_validate(response.to_dict())
    (wanted,) = engine.chat(ASK, SamplingParams(n=2, seed=3, max_tokens=9, logprobs=0))
    assert [choice.message.content for choice in response.choices] == [
        sample.message["content"] for sample in wanted.outputs
    ]
    assert response.choices[0].logprobs is None and response.usage.completion_tokens == 18
    (output,) = outputs[response.id]
    assert output.outputs == wanted.outputs
    example = Example.from_output(output, sample_index=1)
    assert example.token_ids.tolist() == wanted.prompt_token_ids + wanted.outputs[1].token_ids
    assert example.logprobs.sum() == pytest.approx(wanted.outputs[1].cumulative_logprob)


def test_a_streamed_chat_adds_up_to_the_whole_one(engine):
    client = client_that_says(engine, CALLS)
    body = {"model": MODEL, "messages": ASK, "tools": TOOLS, "n": 2, "logprobs": True, "top_logprobs": 1}
    whole = client.chat.completions.create(**body)
    chunks = list(client.chat.completions.create(**body, stream=True, stream_options={"include_usage": True}))
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    assert chunks[-1].usage == whole.usage and len({chunk.id for chunk in chunks}) == 1
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        deltas = [part.delta.to_dict() for part in parts]
        for key in ("reasoning_content", "content"):
            pieces = [delta[key] for delta in deltas if key in delta]
            assert len(pieces) > 1 and "".join(pieces) == getattr(choice.message, key) == CALLS[key]
        calls = [call.to_dict() | {"index": i} for i, call in enumerate(choice.message.tool_calls)]
        assert deltas[-1]["tool_calls"] == calls and deltas[0]["role"] == "assistant"
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["tool_calls"]
        assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content


@pytest.mark.parametrize("echo", [False, True])
def test_streamed_completions_add_up_to_the_whole_ones(engine, echo):
    client = openai_client(engine, sampling_params=saying(engine, "A ☃ at the EN, and the END of it"))
    body = {"model": MODEL, "prompt": ["café", "b"], "n": 2, "logprobs": 1, "echo": echo, "stop": "the END"}
    chunks = list(client.completions.create(**body, stream=True))
    for choice in client.completions.create(**body).choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert len(parts) > 3 and "".join(part.text for part in parts) == choice.text
        assert choice.text.endswith("EN, and ") and parts[-1].finish_reason == "stop"
        for name, column in choice.logprobs.to_dict().items():
            assert [value for part in parts for value in part.logprobs.to_dict()[name]] == column


def test_a_completion_has_sixteen_tokens_unless_told(engine):
    response = openai_client(engine).completions.create(
        model=MODEL, prompt="a", extra_body={"ignore_eos": True}
    )
    assert response.usage.completion_tokens == 16


def test_a_tool_loop_in_responses_has_the_prompts_of_the_same_loop_in_a_chat(engine):
    outputs = {}
    params = saying(engine, written(engine, CALLS))
    client = openai_client(engine, sampling_params=params, outputs=outputs)
    first = client.responses.create(model=MODEL, input="Hi", instructions="Be brief.", tools=FLAT_TOOLS)
    Response.model_validate(first.to_dict())
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (first.output_text, first.output[0].content[0].text) == ("Let me see.", "Hm, so.")
    assert json.loads(first.output[2].arguments) == {"city": "Rome"} and first.status == "completed"
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    ids = [item.call_id for item in first.output[2:]]
    results = [{"type": "function_call_output", "call_id": id_, "output": f"r{id_}"} for id_ in ids]
    items = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}, *first.output, *results]
    second = client.responses.create(model=MODEL, input=items, instructions="Be brief.", tools=FLAT_TOOLS)
    messages = [{"role": "system", "content": "Be brief."}, *ASK]
    messages.append(engine.chat(messages, params, tools=TOOLS)[0].outputs[0].message)
    messages += [{"role": "tool", "tool_call_id": id_, "content": f"r{id_}"} for id_ in ids]
    assert outputs[second.id][0].prompt == engine.chat(messages, params, tools=TOOLS)[0].prompt


def test_a_streamed_response_adds_up_to_the_whole_one(engine):
    client, checker = client_that_says(engine, CALLS), pydantic.TypeAdapter(ResponseStreamEvent)
    body = {"model": MODEL, "input": "Hi", "tools": FLAT_TOOLS, "include": ["message.output_text.logprobs"]}
    whole = client.responses.create(**body)
    events = [event.to_dict() for event in client.responses.create(**body, stream=True)]
    for event in events:
        checker.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    with client.responses.stream(**body) as stream:  # This checks each event against the items so far.
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
    assert len(snapshots) > 1 and snapshots[-1] == whole.output_text

    def without_ids(response):
        return [{**item, "id": None} for item in response["output"]]

    assert without_ids(events[-1]["response"]) == without_ids(whole.to_dict())
    assert len(whole.output[1].content[0].logprobs) == whole.usage.output_tokens


def test_both_kinds_of_parse_get_their_schema(engine):
    class Verdict(pydantic.BaseModel):
        is_true: bool

    client = openai_client(engine, sampling_params=SamplingParams(seed=0, max_tokens=200))
    chat = client.chat.completions.parse(model=MODEL, messages=ASK, response_format=Verdict)
    response = client.responses.parse(model=MODEL, input="Hi", text_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)
    assert response.output_parsed == chat.choices[0].message.parsed


def test_a_response_that_is_cut_says_so(engine):
    response = openai_client(engine).responses.create(
        model=MODEL, input="Hi", max_output_tokens=2, temperature=0
    )
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "given whole"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}]}, "input_text"),
        ({"tools": [{"type": "web_search"}]}, "runs no tool"),
        ({"truncation": "auto"}, "drops nothing"),
        ({"reasoning": {"summary": "concise"}}, "can only be 'auto'"),
        ({"include": ["file_search_call.results"]}, "include"),
        ({"extra_body": {"n": 2}}, "one sample"),
    ],
)
def test_what_responses_cannot_do_is_refused_by_name(engine, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        openai_client(engine).responses.create(**{"model": MODEL, "input": "Hi", **fields})


def test_errors_have_openais_types_and_codes(engine):
    client = openai_client(engine)
    with pytest.raises(openai.NotFoundError) as missing:
        client.chat.completions.create(model="gpt-4o", messages=ASK)
    assert missing.value.code == "model_not_found"
    for length in (engine.max_model_len, 1000 * engine.max_model_len):
        with pytest.raises(openai.BadRequestError) as too_long:
            client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": "☃" * length}])
        assert too_long.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="cannot stream"):
        client.completions.create(model=MODEL, prompt="a", best_of=2, stream=True)
    with pytest.raises(openai.NotFoundError, match="there is no GET /v1/files"):
        client.files.list()
    with pytest.raises(ConfigError, match="outputs must be a dict"):
        openai_client(engine, outputs=[])


def test_without_the_extra_it_names_the_extra(engine, monkeypatch):
    monkeypatch.delitem(sys.modules, "tpullm.tools.openai_api.transport", raising=False)
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(TpullmError, match=r"needs openai: install 'tpullm\[serve\]'"):
        openai_client(engine)


@pytest.mark.slow
def test_adapters_go_by_model_name_and_embeddings_are_the_engines(tiny_llama):
    engine = Engine(tiny_llama, max_loras=1, max_num_batched_tokens=8)
    engine.add_lora("mine", random_lora(tiny_llama, 4, 0))
    client, params = openai_client(engine), SamplingParams(temperature=0, max_tokens=4, logprobs=0)
    assert [model.id for model in client.models.list()] == [str(tiny_llama), "mine"]
    assert client.models.retrieve("mine").parent == client.models.retrieve(str(tiny_llama)).id
    scores = []
    for name, lora in ((MODEL, None), ("mine", "mine")):
        response = client.completions.create(
            model=name, prompt="a b", temperature=0, max_tokens=4, logprobs=0
        )
        scores.append(engine.generate("a b", params, lora=lora)[0].outputs[0].cumulative_logprob)
        assert sum(response.choices[0].logprobs.token_logprobs) == pytest.approx(scores[-1], abs=1e-4)
        (vector,) = client.embeddings.create(model=name, input="a b").data
        np.testing.assert_allclose(
            vector.embedding, engine.embed("a b", lora=lora)[0].outputs.embedding, atol=1e-5
        )
    assert abs(scores[0] - scores[1]) > 0.01


def test_calls_from_tasks_and_threads_share_steps():
    engine, gate = speaker("hermes"), Gate()
    defaults = SamplingParams(max_tokens=100, ignore_eos=True, logits_processors=[gate])
    asynchronous = openai_client(engine, asynchronous=True, sampling_params=defaults)
    plain = openai_client(engine, sampling_params=defaults)

    async def ask(seed):
        stream = await asynchronous.completions.create(model=MODEL, prompt="a", seed=seed, stream=True)
        return "".join([chunk.choices[0].text async for chunk in stream])

    def in_thread(seed):
        return plain.completions.create(model=MODEL, prompt="a", seed=seed).choices[0].text

    async def everyone():
        with ThreadPoolExecutor(2) as pool:
            threads = [asyncio.wrap_future(pool.submit(in_thread, seed)) for seed in (6, 7)]
            asked = asyncio.gather(*map(ask, range(6)), *threads)
            arrivals = plain._client._transport._service._stepper._arrivals
            await asyncio.to_thread(wait_until, lambda: len(arrivals) + len(engine.core.ledger.live) == 8)
            gate.opened.set()
            return await asked

    texts = asyncio.run(everyone())
    assert engine.state().num_steps <= 101
    solo = [SamplingParams(max_tokens=100, ignore_eos=True, seed=seed) for seed in range(8)]
    assert texts == [output.outputs[0].text for output in engine.generate(["a"] * 8, solo)]


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_a_stream_runs_only_while_it_is_read_and_is_aborted_when_left(how):
    engine = speaker("hermes")
    stream = openai_client(engine).completions.create(**ENDLESS, stream=True)
    next(stream)
    assert engine.has_unfinished_requests() and engine.state().num_steps < 9
    if how == "closed":
        stream.close()
    else:
        del stream
        gc.collect()
    assert not engine.has_unfinished_requests()


@pytest.mark.parametrize("how", ["timeout", "asynchronous timeout", "cancel"])
def test_a_call_that_is_given_up_is_aborted(how):
    engine, gate = speaker("hermes"), Gate()
    params = SamplingParams(logits_processors=[gate])
    client = openai_client(engine, asynchronous=how != "timeout", sampling_params=params)

    async def cancelled():
        task = asyncio.create_task(client.completions.create(**ENDLESS))
        await asyncio.to_thread(gate.reached.wait)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError if how == "cancel" else openai.APITimeoutError):
        asyncio.run(cancelled() if how == "cancel" else client.completions.create(**ENDLESS, timeout=0.05))
    gate.opened.set()
    assert not engine.has_unfinished_requests() and engine.state().num_steps <= 2


def test_a_failed_step_is_run_again_and_a_failed_request_is_an_error(caplog):
    engine, executor = faulty_engine()
    client, body = openai_client(engine), {"model": MODEL, "prompt": [1, 2], "seed": 0}
    wanted = client.completions.create(**body).choices
    executor.inject("raise_in_forward", 0)
    assert client.completions.create(**body).choices == wanted and "will be run again" in caplog.text
    executor.inject("nan", 0)
    with pytest.raises(openai.InternalServerError, match="the request failed"):
        client.completions.create(**body)
    with engine.released_pool(), pytest.raises(openai.InternalServerError, match="released_pool"):
        client.completions.create(**body)
    assert client.completions.create(**body).choices == wanted
    engine.close()
    with pytest.raises(openai.InternalServerError, match="closed"):
        client.completions.create(**body)


@pytest.mark.parametrize("kind", ["chat", "responses"])
def test_a_failure_in_mid_stream_is_raised_by_the_client(engine, kind):
    def fails_late(output_ids, logits):
        return logits if len(output_ids) < 3 else 1 / 0

    client = openai_client(engine, sampling_params=SamplingParams(seed=0, logits_processors=[fails_late]))
    if kind == "chat":
        stream = client.chat.completions.create(model=MODEL, messages=ASK, stream=True)
    else:
        stream = client.responses.create(model=MODEL, input="Hi", stream=True)
    with pytest.raises(openai.APIError, match="division by zero"):
        list(stream)


def test_a_call_from_a_callback_is_refused_and_does_not_hang(engine):
    def calls_back(output_ids, logits):
        openai_client(engine).completions.create(model=MODEL, prompt="a")

    (output,) = engine.generate("a", SamplingParams(logits_processors=[calls_back]))
    assert "in the middle of another call" in output.outputs[0].error


@pytest.mark.slow
def test_a_forked_child_gets_a_thread_of_its_own():
    script = """
import os, signal, tpullm
client = tpullm.openai_client(tpullm.testing.toy_engine())
def ask():
    return client.completions.create(model="tpullm", prompt=[1], seed=0).choices
wanted = ask()
if os.fork() == 0:
    signal.alarm(30)
    os._exit(7 if ask() == wanted else 1)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout == b"7\n"


def test_its_thread_ends_with_its_last_client():
    before = set(threading.enumerate())
    openai_client(speaker("hermes")).completions.create(model=MODEL, prompt="a")
    wait_until(lambda: gc.collect() >= 0 and set(threading.enumerate()) <= before)
