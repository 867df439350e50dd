import json
from dataclasses import asdict, replace

import pytest

from tpullm import ConfigError, bench
from tpullm.bench import Request, Simulator
from tpullm.tools.cli import main

pytestmark = pytest.mark.filterwarnings("error")

MOONCAKE = """\
{"timestamp": 0, "input_length": 1100, "output_length": 2, "hash_ids": [0, 1, 2]}
{"timestamp": 3000, "input_length": 1300, "output_length": 3, "hash_ids": [0, 1, 3]}
"""
BAILIAN = """\
{"chat_id": 7, "parent_chat_id": -1, "timestamp": 60.5, "input_length": 20, "output_length": 2, \
"type": "text", "turn": 1, "hash_ids": [4, 5]}
{"chat_id": 8, "parent_chat_id": 7, "timestamp": 63.5, "input_length": 40, "output_length": 3, \
"type": "text", "turn": 2, "hash_ids": [4, 6, 7]}
"""
BURSTGPT = """\
Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type
5,,1.5,ChatGPT,20,2,22,API log
8,1e5-a,4,GPT-4,40,3,43,Conversation log
"""
AZURE = """\
TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 23:59:58.2500000,20,2
2023-11-17 00:00:01.2500000,40,3
"""
VIDUR = "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,20,2\n3.0,40,3\n"


def pair(first, second):
    return [
        Request(**{"input_len": 20, "output_len": 2} | first),
        Request(**{"input_len": 40, "output_len": 3, "arrival_time": 3} | second),
    ]


def turn(hash_ids, chat_id, parent, number):
    metadata = {"chat_id": chat_id, "parent_chat_id": parent, "type": "text", "turn": number}
    return {"hash_ids": hash_ids, "hash_block_size": 16, "metadata": metadata}


def call(seconds, model, total, kind, **others):
    metadata = {"Elapsed time": seconds, "Model": model, "Total tokens": total, "Log Type": kind}
    return {"metadata": metadata | others}


TRACES = {
    MOONCAKE: pair(
        {"input_len": 1100, "hash_ids": [0, 1, 2], "hash_block_size": 512},
        {"input_len": 1300, "hash_ids": [0, 1, 3], "hash_block_size": 512},
    ),
    BAILIAN: pair(turn([4, 5], 7, -1, 1), turn([4, 6, 7], 8, 7, 2)),
    BURSTGPT: pair(
        call(1.5, "ChatGPT", 22, "API log"),
        call(4, "GPT-4", 43, "Conversation log", **{"Session ID": "1e5-a"}),
    ),
    AZURE: pair({}, {}),
    VIDUR: pair({}, {}),
}


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "trace").write_bytes(text.encode())
        return bench.read_workload(tmp_path / "trace", **options)

    return read


def sent_prompts(workload):
    prompts = {}

    def step_time(plan):
        for row in plan.rows:
            prompts.setdefault(int(row.request_id), row.token_ids)
        return 1

    bench.run(Simulator(step_time, enable_prefix_caching=False), workload, max_concurrency=1)
    return list(prompts.values())


@pytest.mark.parametrize("text", TRACES, ids=["mooncake", "bailian", "burstgpt", "azure", "vidur"])
def test_a_trace_is_read_as_published_as_windows_saves_it_and_as_its_requests_are_dumped(text, read):
    expected = TRACES[text]
    assert read(text) == expected
    assert read("\ufeff" + text.replace("\n", "\r\n") + "\r\n") == expected
    assert read("\n".join(json.dumps(asdict(request)) for request in expected)) == expected


def test_a_trace_that_was_converted_to_csv_gives_the_same_requests(read):
    text = "Chat ID;Parent chat ID;Timestamp;Input length;Output length;Type;Turn;Hash IDs\n"
    assert read(text + "7;-1;60,5;20;2;text;1;[4, 5]\n8;7;63,5;40;3;text;2;4 6 7") == TRACES[BAILIAN]


@pytest.mark.parametrize(
    ("text", "hit_rate"), [(MOONCAKE, 1024 / 2400), (BAILIAN, 16 / 60)], ids=["512", "16"]
)
def test_requests_hit_the_blocks_that_their_hash_ids_share(text, hit_rate, read):
    assert bench.run(Simulator(lambda plan: 0.1), read(text)).cache_hit_rate == hit_rate


def test_an_id_has_the_same_tokens_everywhere_and_the_rest_is_a_requests_own():
    def request(length, *ids):
        return Request(input_len=length, output_len=1, hash_ids=ids, hash_block_size=4)

    whole, cut, one, other = sent_prompts([request(8, 0, 1), request(6, 1, 0), request(9, 0), request(9, 0)])
    assert whole[:4] != whole[4:] and cut == whole[4:] + whole[:2]
    assert len(one) == 9 and one[:4] == other[:4] == whole[:4] and one[4] != other[4]


def test_failed_calls_are_skipped_with_one_warning(read):
    failures = "9,,0,GPT-4,0,0,0,API log\n9,,0,GPT-4,12,0,12,API log\n"
    with pytest.warns(UserWarning, match="failed calls.*2 of 4 rows, first line 4") as caught:
        assert read(BURSTGPT + failures) == TRACES[BURSTGPT]
    assert len(caught) == 1
    with pytest.raises(ConfigError, match="only failed calls"):
        read(BURSTGPT.splitlines(keepends=True)[0] + failures)


def test_a_count_in_the_metadata_may_have_separators(read):
    assert read(BURSTGPT.replace(",22,", ',"1,022",'))[0].metadata["Total tokens"] == 1022


def test_a_column_of_another_trace_is_not_metadata(read):
    with pytest.warns(UserWarning, match="not used: 'Model'"):
        assert read(MOONCAKE.replace("{", '{"Model": "a", ')) == TRACES[MOONCAKE]


def test_a_metadata_column(read):
    workload = read('input_len,output_len,metadata\n1,1,"{""user"": 3}"\n1,1,gold\n1,1,')
    assert [request.metadata for request in workload] == [{"user": 3}, "gold", None]
    merged = read(BAILIAN.replace("{", '{"metadata": {"user": 3}, '))
    assert merged[0].metadata == TRACES[BAILIAN][0].metadata | {"user": 3}


def test_ids_of_another_block_size(read, tmp_path):
    text = MOONCAKE.replace("1100", "2100").replace("1300", "2300")
    with pytest.warns(UserWarning, match="only the start.*2 of 2 rows, first line 1.*hash_block_size"):
        read(text)
    assert [request.hash_block_size for request in read(text, hash_block_size=1024)] == [1024, 1024]
    files = ["--workload", str(tmp_path / "trace"), "--json", str(tmp_path / "figures")]
    main(["bench", "--step-time", "1", "--hash-block-size", "1024", *files])
    assert json.loads((tmp_path / "figures").read_text())[0]["cache_hit_rate"] == 2048 / 4400


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (MOONCAKE.replace("1, 3]", "1, 3, 4]"), {}, "line 2: there are 4 hash_ids.*room for 3.*size=512"),
        (MOONCAKE.replace("1, 3]", "1.5]"), {}, "line 2: each of hash_ids must be an integer.*1.5"),
        (MOONCAKE.replace("[0, 1, 3]", "0"), {}, "line 2: hash_ids must be a list"),
        (MOONCAKE.replace("[0, 1, 3]", '"[0 ... 3]"'), {}, "line 2: hash_ids must be a list"),
        (BAILIAN.replace("{", '{"metadata": 3, '), {}, "line 1: metadata must be an object"),
        ("input_len,output_len,metadata\n1,1,{'a': 1}", {}, "line 2: metadata .* is not valid JSON"),
        (VIDUR.replace(",3\n", ",0\n"), {}, "line 3: output_len must be"),
        (VIDUR, {"hash_block_size": 16}, "hash_block_size=16 does nothing"),
    ],
    ids=["many", "fraction", "number", "elided", "unmergeable", "python", "zero", "no-ids"],
)
def test_bad_input_is_refused_with_its_place(text, options, cause, read):
    with pytest.raises(ConfigError, match=f"trace: {cause}"):
        read(text, **options)


def test_hash_ids_need_a_block_size_and_random_tokens():
    with pytest.raises(ConfigError, match="hash_block_size must be"):
        Request(input_len=4, output_len=1, hash_ids=[0])
    with pytest.raises(ConfigError, match="not a prompt"):
        Request(prompt=[1], output_len=1, hash_ids=[0], hash_block_size=4)


def test_metadata_reaches_the_engine(read):
    seen = {}

    class Watched(Simulator):
        def add_request(self, prompt, params, *, request_id, metadata, **options):
            seen[request_id] = metadata
            return super().add_request(prompt, params, request_id=request_id, metadata=metadata, **options)

    bench.run(Watched(lambda plan: 1), read(BAILIAN))
    assert seen == {str(index): request.metadata for index, request in enumerate(TRACES[BAILIAN])}


def test_a_step_of_replicas_takes_as_long_as_the_slowest():
    request = Request(input_len=10, output_len=2)
    workload = [request, replace(request, input_len=30)]

    def duration(count):
        engine = Simulator(lambda plan: plan.num_tokens, data_parallel_size=count, check_invariants=True)
        return bench.run(engine, workload).duration

    assert (duration(1), duration(2)) == (40 + 2, 30 + 1)
