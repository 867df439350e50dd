"""`tpullm run-batch`, mostly on a toy that has a real tokenizer and chat template."""

import base64
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chat.families import ASK, speaker, tool
from tpullm import Engine, RequestError, SamplingParams
from tpullm.cli import main, run_batch
from tpullm.jobs import input_file
from tpullm.jobs.bodies import CHAT, COMPLETIONS, EMBEDDINGS, KEYS, BodyReader

HERE = Path(__file__).parent
PLAIN = [{"prompt": f"café {i}", "max_tokens": 3 + i % 4} for i in range(6)]


def openai(url, **body):
    return {"custom_id": url, "method": "POST", "url": url, "body": body}


def text_of(lines):
    return "".join(
        (line if isinstance(line, str) else json.dumps(line, ensure_ascii=False)) + "\n" for line in lines
    )


def results(path):
    records = sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda r: r["tpullm"]["line"])
    for record in records:
        (record["response"]["body"] or {}).pop("created", None)
    return records


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setattr(run_batch, "Engine", lambda model, **options: speaker("hermes", **options))


@pytest.fixture
def batch(tmp_path):
    """Runs the command, and returns its status."""

    def run(lines=None, *flags):
        if lines is not None:
            run.source.write_bytes(lines if isinstance(lines, bytes) else text_of(lines).encode())
        return main(["run-batch", "-i", str(run.source), "-o", str(run.output), "--max-tokens", "60", *flags])

    run.source, run.output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    return run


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


def test_embeddings_on_a_real_model(batch, tiny_llama):
    lines = [
        openai(EMBEDDINGS, input=["a b", "c"]),
        openai(EMBEDDINGS, input="c", encoding_format="base64", dimensions=8),
    ]
    assert batch(lines, "--model", str(tiny_llama), "--max-num-batched-tokens", "8") == 0
    floats, packed = (record["response"]["body"]["data"] for record in results(batch.output))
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
        '{"prompt": "a", "temprature": 0}': "did you mean 'temperature'",
        '{"prompt": "a", "top_p": 2}': "top_p must be",
        '{"prompt": "\udce9"}': "not UTF-8",
        json.dumps({"prompt": "a" * 999}): "longer than 200",
        json.dumps(openai("/v1/images", prompt="a")): "url must be",
        json.dumps(openai(COMPLETIONS, prompt="a", suffix="b")): "does not take 'suffix'",
    }
    assert batch(text_of([PLAIN[0], "", *bad, PLAIN[1]]).encode(errors="surrogateescape")) == 0
    first, *errors, last = (record["error"] for record in results(batch.output))
    assert first is last is None and "11 results, 9 of them errors" in capsys.readouterr().err
    for number, (error, cause) in enumerate(zip(errors, bad.values(), strict=True), 3):
        assert error["message"].startswith(f"line {number}: ") and cause in error["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(toy, batch, encoding):
    batch(PLAIN)
    clean = results(batch.output)
    batch.output.unlink()
    batch(text_of(PLAIN).replace("\n", " \r\n").rstrip().encode(encoding))
    assert results(batch.output) == clean


def test_it_goes_on_from_wherever_the_output_was_cut(toy, batch):
    batch(PLAIN)
    whole, data = results(batch.output), batch.output.read_bytes()
    edge = data.index(b"\n")
    for cut in [
        data[:1],
        data[:40],
        data[:edge],
        data[: edge + 1],
        data[: edge + 9],
        data[:-9] + bytes(9),
        data,
    ]:
        batch.output.write_bytes(cut)
        assert batch(None, "--max-num-seqs", "2") == 0 and results(batch.output) == whole


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda batch: batch(PLAIN[1:]), "another input"),
        (lambda batch: batch(None, "--seed", "1"), "another model, precision, seed"),
        (lambda batch: batch.output.write_text("my notes") and batch(), "not a result"),
        (lambda batch: shutil.copy(batch.source, batch.output) and batch(), "not a result"),
        (lambda batch: batch([json.dumps(PLAIN, indent=1)]), "one JSON value"),
    ],
)
def test_another_output_is_refused_and_left_alone(toy, batch, capsys, change, cause):
    batch(PLAIN)
    before = batch.output.read_bytes()
    assert change(batch) == 1 and cause in capsys.readouterr().err
    assert batch.output.read_bytes() in (before, b"my notes", text_of(PLAIN).encode())


def test_a_stored_output_of_version_1_is_resumed(toy, batch):
    stored = (HERE / "output-v1.jsonl").read_bytes()
    batch.output.write_bytes(stored)
    assert batch(PLAIN) == 0 and batch.output.read_bytes().startswith(stored)
    assert [record["tpullm"]["line"] for record in results(batch.output)] == [1, 2, 3, 4, 5, 6]


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["a", "type", "auto", "text"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "role", "json", "1"]), inner)
    ),
    max_leaves=4,
)


def test_any_value_in_a_body_is_taken_or_refused_by_name():
    engine = speaker("hermes")
    reader = BodyReader(engine._core.model, engine._intake)
    fields = st.sampled_from([(url, key) for url in KEYS for key in KEYS[url]])

    @settings(max_examples=400)
    @given(fields, _VALUES)
    def check(field, value):
        url, key = field
        body = {KEYS[url][0]: ASK if url == CHAT else "a", key: value}
        try:
            assert reader.job(url, body, SamplingParams()).specs
        except RequestError as error:
            assert str(error)

    check()


@pytest.mark.slow
def test_ctrl_c_and_kill_lose_and_double_nothing(batch, tiny_llama, capsys):
    flags = [
        "--model",
        str(tiny_llama),
        "--max-num-seqs",
        "1",
        "--max-num-batched-tokens",
        "1",
        "--max-tokens",
        "60",
    ]
    batch([{"prompt": [3 + i], "ignore_eos": True} for i in range(40)], *flags)
    whole, output = results(batch.output), batch.output
    output.write_bytes(b"")
    # A job in the background inherits a SIGINT that is ignored.
    script = "import signal, tpullm.cli as c; signal.signal(2, signal.default_int_handler); exit(c.main())"
    command = [sys.executable, "-c", script, "run-batch", "-i", batch.source, "-o", output, *flags]
    for stop, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        size = output.stat().st_size
        with subprocess.Popen(command) as child:
            while output.stat().st_size == size and child.poll() is None:
                time.sleep(0.005)
            child.send_signal(signal.SIGSTOP)
            assert batch(None, *flags) == 1 and "another run" in capsys.readouterr().err
            child.send_signal(stop)
            child.send_signal(signal.SIGCONT)
        assert child.returncode == status and output.read_bytes().count(b"\n") < 40
    assert batch(None, *flags) == 0 and results(output) == whole
