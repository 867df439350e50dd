"""`tpullm run-batch`, mostly on a toy that has a real tokenizer and chat template."""

import base64
import json

import numpy as np
import pytest

from tests.text.chat.families import ASK, speaker, tool
from tests.tools.batch_files.files import PLAIN, openai, results, text_of
from tpullm import Engine, SamplingParams
from tpullm.tools.batch_files import input_file
from tpullm.tools.flags import DEFAULT_MODEL
from tpullm.tools.openai_api.fields import CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES


def test_openais_forms(toy, batch):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    form = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": schema | {"additionalProperties": False}},
    }
    switch = tool("switch", ["on"], on={"type": "boolean"})
    switch["function"]["parameters"]["additionalProperties"] = False
    lines = [
        openai(
            CHAT, messages=ASK, seed=1, n=2, max_completion_tokens=4, logprobs=True, top_logprobs=2, user="u"
        ),
        openai(CHAT, messages=ASK, response_format=form, stop=None),
        openai(CHAT, messages=ASK, tools=[switch], tool_choice=switch, max_tokens=200),
        openai(COMPLETIONS, prompt=["ab", [5, 6]], temperature=0, max_tokens=2, echo=True, logprobs=1),
        {"id": 7, "messages": ASK, "answer": "x", "seed": 1.0, "max_tokens": 4, "top_k": float("nan")},
    ]
    assert batch(lines) == 0
    records = results(batch.output)
    assert [record["error"] for record in records] == [None] * 5
    chat, formed, called, completed, plain = (record["response"]["body"] for record in records)
    (wanted,) = speaker("hermes").chat(ASK, SamplingParams(seed=1, n=2, max_tokens=4, logprobs=2))
    assert [choice["message"] for choice in chat["choices"]] == [sample.message for sample in wanted.outputs]
    first, sample = chat["choices"][0]["logprobs"]["content"][0], wanted.outputs[0]
    assert (
        first["logprob"] == sample.logprobs[0][sample.token_ids[0]].logprob
        and len(first["top_logprobs"]) == 2
    )
    assert chat["usage"]["total_tokens"] == len(wanted.prompt_token_ids) + 8
    assert json.loads(formed["choices"][0]["message"]["content"]).keys() == {"ok"}
    (choice,) = called["choices"]
    assert choice["finish_reason"] == "tool_calls" and choice["message"]["content"] is None
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]).keys() == {"on"}
    assert completed["choices"][0]["text"].startswith("ab") and completed["choices"][1]["index"] == 1
    assert completed["choices"][1]["logprobs"]["token_logprobs"][0] is None
    assert plain["choices"][0]["message"] == sample.message
    assert (records[4]["custom_id"], records[4]["columns"]) == (7, {"id": 7, "answer": "x"})


def test_a_line_of_responses_is_answered_as_its_chat_is(toy, batch):
    chat = openai(CHAT, messages=[{"role": "user", "content": "Hi"}], seed=1, max_tokens=5)
    assert batch([chat, openai(RESPONSES, input="Hi", seed=1, max_output_tokens=5)]) == 0
    as_chat, response = (record["response"]["body"] for record in results(batch.output))
    assert response["output"][0]["content"][0]["text"] == as_chat["choices"][0]["message"]["content"]
    assert response["usage"]["total_tokens"] == as_chat["usage"]["total_tokens"]
    assert (response["object"], response["status"]) == ("response", "incomplete")


def test_embeddings_on_a_real_model(batch, tiny_llama):
    lines = [
        openai(EMBEDDINGS, input=["a b", "c"]),
        openai(EMBEDDINGS, input="c", encoding_format="base64", dimensions=8),
        openai(EMBEDDINGS, input="c", dimensions=9999),
        openai(EMBEDDINGS, input="c", prompt_name="query"),
    ]
    assert batch(lines, "--model", str(tiny_llama), "--max-num-batched-tokens", "8") == 0
    records = results(batch.output)
    floats, packed = (record["response"]["body"]["data"] for record in records[:2])
    assert "dimensions" in records[2]["error"]["message"] and "'query'" in records[3]["error"]["message"]
    wanted = [
        result.outputs.embedding
        for result in Engine(tiny_llama, max_num_batched_tokens=8).embed(["a b", "c"])
    ]
    np.testing.assert_allclose([item["embedding"] for item in floats], wanted, atol=1e-5)
    short = np.frombuffer(base64.b64decode(packed[0]["embedding"]), "<f4")
    np.testing.assert_allclose(short, wanted[1][:8] / np.linalg.norm(wanted[1][:8]), atol=1e-5)


def test_a_bad_line_gets_its_number_and_the_rest_run(toy, batch, monkeypatch, capsys):
    monkeypatch.setattr(input_file, "LONGEST_LINE", 200)
    bad = {
        '{"prompt": "cut': "not valid JSON",
        "3": "not an object",
        '{"text": "a"}': 'one of "prompt" and "messages"',
        '{"prompt": "a", "temprature": 0}': "write it as 'temperature'",
        '{"prompt": "a", "top_p": 2}': "top_p must be",
        '{"prompt": "\udce9"}': "not UTF-8",
        json.dumps({"prompt": "a" * 999}): "longer than 200",
        json.dumps(openai("/v1/images", prompt="a")): "url must be",
        json.dumps(openai(COMPLETIONS, prompt="a", suffix="b")): "does not take 'suffix'",
        json.dumps(openai(COMPLETIONS, prompt="a", stream=True)): "cannot stream",
        json.dumps(openai(COMPLETIONS, prompt="a") | {"max_tokens": 1}): 'settings belong in "body"',
    }
    assert batch(text_of([PLAIN[0], "", *bad, PLAIN[1]]).encode(errors="surrogateescape")) == 0
    first, *errors, last = (record["error"] for record in results(batch.output))
    assert first is last is None and "13 results, 11 of them errors" in capsys.readouterr().err
    for number, (error, cause) in enumerate(zip(errors, bad.values(), strict=True), 3):
        assert error["message"].startswith(f"line {number}: ") and cause in error["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(toy, batch, encoding):
    batch(PLAIN)
    clean = results(batch.output)
    batch.output.unlink()
    batch(text_of(PLAIN).replace("\n", " \r\n").rstrip().encode(encoding))
    assert results(batch.output) == clean


def test_a_setting_in_another_spelling_is_refused_and_data_passes(toy, batch):
    settings = {
        "max_new_tokens": (5, "use max_tokens"),
        "maxOutputTokens": (5, "use max_tokens"),
        "max_new_token": (5, "use max_tokens"),
        "num_predict": (5, "use max_tokens"),
        "topP": (0.5, "write it as 'top_p'"),
        "stpo": ("a", "write it as 'stop'"),
        "do_sample": (False, "temperature=0 is greedy"),
        "guided_regex": ("a", "use structured_outputs"),
        "system": ("Be brief.", "with a system message"),
        "tools": ([tool("a")], 'belongs beside "messages"'),
        "sampling_params": ({"max_tokens": 5}, "move 'max_tokens' out of it"),
    }
    data = {
        **{"id": 1, "prompt_id": 2, "n_tokens": 3, "num_tokens": 4, "speed": 5, "tool": "a", "verbosity": 2},
        **{"options": {"A": "yes"}, "metadata": {"temperature": 1}, "prediction": "a", "input": "b"},
        **{
            "prompt_tokens": 6,
            "step": 7,
            "topic": "c",
            "function": "d",
            "system": "",
            "max_new_tokens": None,
        },
    }
    lines = [{"prompt": "a", key: value} for key, (value, _) in settings.items()]
    assert batch([*lines, {"prompt": "a", **data}]) == 0
    *refused, passed = results(batch.output)
    for record, (key, (_, remedy)) in zip(refused, settings.items(), strict=True):
        assert repr(key) in record["error"]["message"] and remedy in record["error"]["message"]
    assert passed["error"] is None and passed["columns"] == data


@pytest.mark.parametrize("form", [lambda **body: body, lambda **body: openai(COMPLETIONS, **body)])
def test_the_model_that_the_lines_name_answers_them(toy, batch, tiny_llama, capsys, form):
    def answered_by(*models, flags=()):
        batch.output.unlink(missing_ok=True)
        if batch([form(prompt="a", model=model, max_tokens=1) for model in models], *flags):
            assert not batch.output.exists()
            return capsys.readouterr().err
        return {record["response"]["body"]["model"] for record in results(batch.output)}

    llama = str(tiny_llama)
    assert answered_by(None, llama) == {llama} and toy == [tiny_llama]
    assert answered_by(None) == {DEFAULT_MODEL}
    assert "line 3 names 'other/model'. Split the input" in answered_by(llama, None, "other/model")
    assert "line 1 names the model './gpt-4o'; pass --model" in answered_by("./gpt-4o")
    with pytest.warns(UserWarning, match="line 1 names the model 'gpt-4o'"):
        assert answered_by("gpt-4o", flags=["--model", llama]) == {llama}
