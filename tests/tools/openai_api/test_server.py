"""`tpullm serve` over loopback: who may call, its limits, and clients that misbehave."""

import asyncio
import json
import random
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.text.chat.families import ASK, FAMILIES, Speaker, speaker, tool
from tests.tools.openai_api.servers import Gate, serving, wait_until
from tests.training.adapters import random_lora, write_peft
from tpullm import Engine, SamplingParams, StructuredOutputsParams
from tpullm.testing.faults import ERRORS, FAULTS, FaultyModel
from tpullm.tools.cli import main
from tpullm.tools.openai_api.fields import CHAT, COMPLETIONS, KEYS, RESPONSES

SHORT = {"prompt": "a", "max_tokens": 2, "seed": 0}
ENDLESS = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine():
    return speaker("hermes", check_invariants=True)


@pytest.fixture(scope="module")
def server(engine):
    with serving(engine, SamplingParams(max_tokens=3), max_body_bytes=20_000, body_seconds=0.5) as server:
        yield server


def error_of(response, status):
    error = response.json()["error"]
    assert response.status_code == status and set(error) == {"message", "type", "param", "code"}
    return error["message"]


def begin_post(port, body, length=None):
    """Returns a connection on which a request has been sent, and nothing read."""
    data = json.dumps(body).encode()
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
    return connection


def test_it_gives_what_the_engine_does(engine, server):
    (wanted,) = engine.chat(ASK, SamplingParams(seed=1, max_tokens=20))[0].outputs
    body = {"model": "toy", "messages": ASK, "seed": 1, "max_tokens": 20}
    assert server.client.chat.completions.create(**body).choices[0].message.content == wanted.text
    with server.client.chat.completions.stream(**body) as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == wanted.text
    assert server.http.post("/chat/completions", json={**body, "stream": True}).text.endswith("[DONE]\n\n")
    assert [model.id for model in server.client.models.list()] == ["toy"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://example.com"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "rebound.example.com:8000"}, 403),
        ({"host": "localhost.example.com"}, 403),
        ({"host": "127.0.0.1.example.com"}, 403),
        ({"content-type": "text/plain"}, 415),
        ({"content-type": "application/x-www-form-urlencoded"}, 415),
    ],
)
def test_a_web_page_cannot_drive_it(engine, server, headers, status):
    before = engine.state().num_steps
    response = server.http.post("/completions", json=SHORT, headers=headers)
    assert error_of(response, status) and engine.state().num_steps == before
    assert not any(name.startswith("access-control") for name in response.headers)


def test_a_key_is_needed_if_it_has_one_and_then_any_host_name_will_do(engine):
    with serving(engine, api_key="secret") as server:
        for value in (b"", b"Bearer", b"Bearer secre", b"Basic secret", b"Bearer \xff"):
            assert "key" in error_of(server.http.get("/models", headers={"authorization": value}), 401)
        assert server.client.models.list(extra_headers={"host": "gpu-box:8000"}).data


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "needs a key"),
        (["--host", "::"], "needs a key"),
        (["--api-key", ""], "at least one character"),
        (["--port", "70000"], "--port must be"),
        (["--lora-modules", "a"], "NAME=FOLDER"),
        (["--max-queued-samples", "0"], "at least 1"),
    ],
)
def test_the_command_refuses_before_it_listens_or_loads(flags, cause, capsys, monkeypatch):
    monkeypatch.setattr(socket, "create_server", None)
    assert main(["serve", "no-such-model", *flags]) == 1
    assert cause in capsys.readouterr().err


def test_a_port_that_is_taken_is_named(server, capsys):
    assert main(["serve", "no-such-model", "--port", str(server.port)]) == 1
    assert f"port {server.port}" in capsys.readouterr().err


def test_it_reads_no_file_and_fetches_no_url_that_a_request_names(server, tmp_path):
    Image.new("RGB", (4, 4)).save(picture := tmp_path / "a.png")
    (schema := tmp_path / "a.json").write_text('{"type": "boolean"}')
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/a"
        bodies = [(COMPLETIONS, {"prompt": {"prompt": "a", "multi_modal_data": {"image": str(picture)}}})]
        for place in (str(picture), picture.as_uri(), url):
            for part in (
                {"type": "image", "image": place},
                {"type": "image_url", "image_url": {"url": place}},
            ):
                bodies.append((CHAT, {"messages": [{"role": "user", "content": [part]}]}))
            part = {"type": "input_image", "image_url": place}
            bodies.append((RESPONSES, {"input": [{"role": "user", "content": [part]}]}))
        for place in (schema.as_uri(), url):
            bodies.append((CHAT, {"messages": ASK, "structured_outputs": {"json": {"$ref": place}}}))
            bodies.append((CHAT, {"messages": ASK, "tools": [tool("a", ["b"], b={"$ref": place})]}))
        bodies.append((CHAT, {"messages": ASK, "chat_template": "{{ messages }}"}))
        for path, body in bodies:
            message = error_of(server.http.post(path.removeprefix("/v1"), json=body), 400)
            assert re.search(r"data URL|\$ref|reference|token ids|is a program", message), message
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_a_body_past_the_limit_is_refused_before_it_is_read(server):
    with begin_post(server.port, SHORT, length=10**12) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 413")
    unannounced = iter([b" " * 15_000] * 2)
    response = server.http.post(
        "/completions", content=unannounced, headers={"content-type": "application/json"}
    )
    assert "20,000 bytes" in error_of(response, 413)
    many = {"prompt": ["a"] * 100, "n": 100}
    assert "10,000 samples" in error_of(server.http.post("/completions", json=many), 413)
    assert "stop has" in error_of(server.http.post("/completions", json={**SHORT, "stop": ["a"] * 1025}), 413)


@pytest.mark.slow
def test_a_body_that_never_comes_is_given_up(server):
    with begin_post(server.port, SHORT, length=999) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_as_editors_save_it(server, encoding):
    body = {**SHORT, "prompt": "café"}
    data = json.dumps(body, ensure_ascii=False, indent=1).replace("\n", "\r\n").encode(encoding)
    response = server.http.post(
        "/completions", content=data, headers={"content-type": "Application/JSON; a=b"}
    )
    assert response.json()["choices"] == server.http.post("/completions", json=body).json()["choices"]


def test_a_full_queue_answers_at_once_and_has_room_again_later():
    engine, gate = speaker("hermes"), Gate()
    defaults = SamplingParams(logits_processors=[gate])
    with serving(engine, defaults, max_queued_samples=3) as server, ThreadPoolExecutor(1) as pool:
        held = pool.submit(server.http.post, "/completions", json={**SHORT, "n": 2})
        gate.reached.wait()  # The engine is now stuck in a step.
        response = server.http.post("/completions", json={**SHORT, "n": 2})
        assert "3 samples" in error_of(response, 429) and response.headers["retry-after"]
        assert server.http.get("/models").status_code == 200
        gate.opened.set()
        assert held.result().status_code == 200
        wait_until(lambda: server.http.post("/completions", json={**SHORT, "n": 3}).status_code == 200)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_aborts_its_request(stream):
    engine, gate = speaker("hermes"), Gate(free=3)
    with serving(engine, SamplingParams(logits_processors=[gate]), max_queued_samples=1) as server:
        with begin_post(server.port, {**ENDLESS, "stream": stream}):
            gate.reached.wait()
        wait_until(lambda: server.http.post("/completions", json={}).status_code == 400)  # Its place is free.
        gate.opened.set()
        assert not engine.has_unfinished_requests() and engine.state().num_steps < 9


@pytest.mark.slow
def test_shutting_down_ends_a_stream_with_an_error():
    engine, gate = speaker("hermes"), Gate(free=3)
    with serving(engine, SamplingParams(logits_processors=[gate])) as server:
        stream = server.client.completions.create(model="toy", prompt="a", stream=True, extra_body=ENDLESS)
        gate.reached.wait()
        server.uvicorn.should_exit = True
        wait_until(lambda: not server.uvicorn.servers[0].is_serving())
        gate.opened.set()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 3)
    | st.floats()
    | st.sampled_from(["", "a", "\ud800", "auto", 2**70]),
    lambda values: (
        st.lists(values, max_size=2)
        | st.dictionaries(
            st.sampled_from(["type", "role", "content", "function", "name", "format", "1"]), values
        )
    ),
    max_leaves=4,
)
VALID = {"messages": ASK, "prompt": "a", "input": "a"}


@settings(max_examples=100)
@given(st.data())
def test_any_body_gets_an_answer_or_a_refusal_in_openais_form(server, data):
    url = data.draw(st.sampled_from([CHAT, COMPLETIONS, RESPONSES]))
    names = st.sampled_from([*KEYS[url], "model", "stream", "stream_options", "metadata"])
    body = {KEYS[url][0]: VALID[KEYS[url][0]], **data.draw(st.dictionaries(names, JSON_VALUES, max_size=2))}
    body = {key: value for key, value in body.items() if "tokens" not in key or value != 2**70}
    headers = {"content-type": "application/json"}
    response = server.http.post(url.removeprefix("/v1"), content=json.dumps(body), headers=headers)
    if response.status_code != 200:
        assert response.status_code in (400, 404, 413) and error_of(response, response.status_code)


@pytest.mark.parametrize(
    "data", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 9999, b'{"prompt": "a", "n": 1e999}']
)
def test_a_body_that_is_no_request(server, data):
    assert error_of(
        server.http.post("/completions", content=data, headers={"content-type": "application/json"}), 400
    )


@pytest.mark.parametrize(
    "count",
    [
        5,
        pytest.param(25, marks=pytest.mark.slow),
        *(pytest.param(n, marks=pytest.mark.thorough) for n in (100, 500)),
    ],
)
def test_a_crowd_that_streams_uses_grammars_and_drops_out_loses_nothing(count):
    """Equal prompts are chunked, preempted and evicted, constrained ones sit steps out, and steps fail."""
    tight = {"block_size": 4, "num_blocks": 40, "max_num_seqs": 8, "max_num_batched_tokens": 16}
    model, rng = FaultyModel(Speaker(FAMILIES["hermes"])), random.Random(count)
    drafts = {"method": "ngram", "num_speculative_tokens": 2}
    engine = Engine(model, check_invariants=True, speculative_config=drafts, **tight)
    step, injected = engine.step, []

    def step_that_may_fail(**options):
        if engine.core.num_steps % 5 == 4:
            injected.append(FAULTS[len(injected) % len(FAULTS)])
            model.executor.inject(injected[-1], len(injected))
        return step(**options)

    engine.step = step_that_may_fail
    prompts = ["the same beginning " * rng.randint(1, 4) + rng.choice("ab") for _ in range(count)]
    forms = [rng.choice([None, {"regex": "[a-z]{9,30}"}]) for _ in range(count)]

    async def ask(http, index):
        body = {"prompt": prompts[index], "seed": index, "max_tokens": 12, "stream": True}
        body |= {"structured_outputs": forms[index], "top_p": 2 if index % 7 == 6 else 1}
        async with http.stream("POST", "/completions", json=body) as response:
            if response.status_code != 200:
                return response.status_code
            text = ""
            async for line in response.aiter_lines():
                if index % 4 == 3:
                    return "left"
                if line.startswith('data: {"error"'):
                    return 500
                text += json.loads(line[6:])["choices"][0]["text"] if line.startswith("data: {") else ""
            return text

    async def everyone(url):
        options = {"trust_env": False, "verify": False, "timeout": 300}
        async with httpx2.AsyncClient(
            base_url=url, limits=httpx2.Limits(max_connections=None), **options
        ) as http:
            return await asyncio.gather(*(ask(http, index) for index in range(count)))

    with serving(engine) as server:
        answers = asyncio.run(everyone(server.url))
        wait_until(lambda: not engine.has_unfinished_requests())
    assert not engine.core.ledger.outbox.events
    solo = speaker("hermes", enable_prefix_caching=False)
    assert injected and answers.count(500) <= sum(fault not in ERRORS for fault in injected)
    for index, answer in enumerate(answers):
        if answer == 500:  # Its own row was poisoned.
            continue
        form = forms[index] and StructuredOutputsParams(**forms[index])
        (output,) = solo.generate(
            prompts[index], SamplingParams(seed=index, max_tokens=12, structured_outputs=form)
        )
        assert answer == (400 if index % 7 == 6 else "left" if index % 4 == 3 else output.outputs[0].text)


@pytest.mark.slow
def test_the_command_serves_adapters_and_ends_at_ctrl_c(tiny_llama, tmp_path):
    write_peft(tmp_path, random_lora(tiny_llama, 2, 0))
    flags = [
        "--port",
        "0",
        "--served-model-name",
        "tiny",
        "--lora-modules",
        f"mine={tmp_path}",
        "--api-key",
        "k",
    ]
    command = [sys.executable, "-m", "tpullm", "serve", str(tiny_llama), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving tiny")).split()[-1]
            client = openai.OpenAI(base_url=url, api_key="k", http_client=httpx2.Client(trust_env=False))
            body = {"prompt": "a b", "temperature": 0, "max_tokens": 1, "logprobs": 0}
            plain, adapted = (client.completions.create(model=name, **body) for name in ("tiny", "mine"))
            assert plain.choices[0].logprobs != adapted.choices[0].logprobs
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait() == 130 and "Traceback" not in process.stderr.read()
