import json
from dataclasses import replace

import numpy as np
import pytest

from tests.models.published import PUBLISHED
from tpullm import ConfigError, bench
from tpullm.bench import Request, Simulator
from tpullm.tools.cli import main


def test_the_figures_of_a_run_worked_out_by_hand():
    """Steps take 1 s. The second arrives in the first step, and the third when the engine is idle."""
    workload = [Request(input_len=4, output_len=n, arrival_time=t) for n, t in ((3, 0), (2, 0.5), (1, 9))]
    report = bench.run(Simulator(lambda plan: 1), workload, goodput={"ttft": 1200})
    assert [(t.ttft, t.e2el) for t in report.timings] == [(1, 3), (1.5, 2.5), (1, 1)]
    expected = {
        "duration": 10,
        "output_throughput": 0.6,
        "total_token_throughput": 1.8,
        "request_goodput": 0.2,
    }
    expected |= {"median_ttft_ms": 1000, "p90_ttft_ms": 1400, "mean_tpot_ms": 1000, "p99_itl_ms": 1000}
    assert {name: json.loads(report.to_json())[name] for name in expected} == pytest.approx(expected)
    assert "Simulated" in str(report)


def test_concurrency_shared_prefixes_and_refused_requests():
    rows = []
    engine = Simulator(lambda plan: rows.append(len(plan.rows)) or 1, max_model_len=100)
    workload = [*bench.synthetic(8, 32, 4, prefix_len=32), Request(input_len=100, output_len=1)]
    report = bench.run(engine, workload, max_concurrency=3)
    assert max(rows) == 3 and report.cache_hit_rate == 7 / 16
    assert report.metrics["failed"] == 1 and "max_model_len=100" in str(report)


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2), (float("inf"), 0)])
def test_arrivals_and_lengths_follow_their_distributions(burstiness, variation):
    workload = bench.synthetic(4000, "lognormal:100:0.5", "3-5", request_rate=8, burstiness=burstiness)
    gaps = np.diff([request.arrival_time for request in workload])
    assert (gaps.mean(), gaps.std() / gaps.mean()) == pytest.approx((1 / 8, variation), rel=0.1, abs=1e-9)
    assert np.median([request.input_len for request in workload]) == pytest.approx(100, rel=0.05)
    assert {request.output_len for request in workload} == {3, 4, 5}


def test_a_fitted_step_time_predicts_another_load():
    def truth(plan):
        return 0.02 + 4e-4 * plan.num_tokens + 1e-6 * sum(row.end for row in plan.rows)

    recorded = Simulator(truth, max_num_batched_tokens=256, record=True)
    bench.run(recorded, bench.synthetic(20, "10-600", "5-40", request_rate=3))
    other = bench.synthetic(30, 900, 50, seed=1)
    predicted = bench.run(Simulator(bench.fit_step_time(recorded)), other, max_concurrency=8)
    assert predicted.duration == pytest.approx(
        bench.run(recorded, other, max_concurrency=8).duration, rel=0.01
    )


def test_the_roofline_of_a_lone_decode_is_the_time_to_read_the_weights(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED["Llama-3-8B"]))
    report = bench.run(Simulator(bench.roofline(tmp_path, "v6e:1")), bench.synthetic(1, 8, 4))
    assert report.timings[0].tpot == pytest.approx(2 * (8.03e9 - 128_256 * 4096) / 1640e9, rel=0.01)
    assert str(report).startswith("ESTIMATE")
    with pytest.raises(ConfigError, match="no room for KV"):
        bench.roofline(tmp_path, "v5e:1")


@pytest.mark.parametrize(
    "data",
    [
        b"arrival_time,input_len,output_len\n0,1024,7\n1.5,3,8\n",
        b'\xef\xbb\xbf"Arrival time (ms)","Input tokens",Max tokens\r\n0,"1,024",7\r\n"1,500",3,8\r\n,,\r\n',
        b"sep=;\rtime;input_len;output_len\r2,25;1.024;7\r3,75;3;8,0",
        (
            "TIMESTAMP\tContextTokens\tGeneratedTokens\n"
            "2025-01-31 23:59:59\t1024\t7\n2025-02-01 00:00:00.5\t3\t8"
        ).encode("utf-16"),
        b'\xef\xbb\xbf{"time": 1, "input_len": 1024, "output_len": 7}\r\n\r\n'
        b'{"time": 2.5, "input_len": 3, "output_len": 8}',
        b"time_ns,input_len,output_len\n1738368000000000000,1024,7\n1738368001500000000,3,8",
    ],
    ids=["plain", "excel", "european", "utf-16", "jsonl", "nanoseconds"],
)
def test_files_as_people_save_them(data, tmp_path):
    (tmp_path / "load").write_bytes(data)
    expected = [Request(input_len=1024, output_len=7), Request(input_len=3, output_len=8, arrival_time=1.5)]
    assert bench.read_workload(tmp_path / "load") == expected


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        ('output_len,prompt\n4, "Hi, there"', "Hi, there"),
        ('"prompt" , output_len\n\t"a, ""b"" ,\n ""c""" , 4', 'a, "b" ,\n "c"'),
        ("output_len, prompt\n4, Hi", "Hi"),
        ("output_len,prompt\n4, Hi", " Hi"),
        ('output_len,prompt\n4,"[1, 20]"', "[1, 20]"),
        *(
            (f"output_len,prompt_token_ids\n4,{cell}", (1, 20))
            for cell in ('"[1, 20]"', "[ 1 20]", "1 20", '"1,20"', '"(1, 20)"')
        ),
        ('{"output_len": 4, "prompt": "Hi", "prompt_token_ids": [1, 20]}', (1, 20)),
    ],
)
def test_a_prompts_cell(text, prompt, tmp_path):
    (tmp_path / "load").write_text(text)
    assert bench.read_workload(tmp_path / "load") == [Request(prompt=prompt, output_len=4)]


@pytest.mark.parametrize(("zeros", "unit"), [("", "milli"), ("000", "micro"), ("000000", "nano")])
def test_the_unit_of_a_time_since_1970_follows_from_its_size(zeros, unit, tmp_path):
    (tmp_path / "load").write_text(f"timestamp,input_len\n1738368000250{zeros},1\n1738368001750{zeros},1")
    with pytest.warns(UserWarning, match=f"{unit}seconds since 1970"):
        workload = bench.read_workload(tmp_path / "load", output_len=1)
    assert [request.arrival_time for request in workload] == [0, 1.5]


@pytest.mark.parametrize(
    ("text", "gap"),
    [
        ("timestamp,input_length,output_length,hash_ids\n0,600,7,[]\n3,600,7,[]", 0.003),
        ("chat_id,timestamp,input_length,output_length,hash_ids\n1,60,600,7,[]\n2,95,600,7,[]", 35),
        ("Timestamp,Model,Request tokens,Response tokens,Log Type\n5,a,600,7,b\n2045,a,600,7,b", 2040),
        ("arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,600,7\n40.25,600,7", 40.25),
        ("Time (minutes),input_len,output_len\n1,600,7\n2.5,600,7", 90),
        ("time,input_len,output_len\n1738368000,600,7\n1738368100,600,7", 100),
    ],
    ids=["mooncake", "bailian", "burstgpt", "vidur", "named", "since-1970"],
)
def test_a_unit_that_the_file_settles(text, gap, tmp_path):
    (tmp_path / "load").write_text(text)
    expected = [Request(input_len=600, output_len=7, arrival_time=time) for time in (0, gap)]
    assert [replace(request, metadata=None) for request in bench.read_workload(tmp_path / "load")] == expected


@pytest.mark.parametrize(
    ("header", "times", "unit", "seconds"),
    [
        ("timestamp", [0, 250, 500], "ms", [0, 0.25, 0.5]),
        ("arrival_time", [0.5, 1500.5], "ms", [0, 1.5]),
        ("time", [0, 3, 7, 12, 1000], "ms", [0, 0.003, 0.007, 0.012, 1]),
        ("timestamp,hash_ids", [0, 1.5], "ms", [0, 0.0015]),
        ("timestamp", [45688.5, 45688.500017361111, 45688.75], "days", [0, 1.5, 21600]),
        ("time", [0.5, 0.500017361111], "days", [0, 1.5]),
    ],
)
def test_a_unit_in_doubt_is_refused_until_it_is_given(header, times, unit, seconds, tmp_path):
    def arrivals(**options):
        return [request.arrival_time for request in bench.read_workload(path, output_len=1, **options)]

    path = tmp_path / "load"
    path.write_text(f"input_len,{header}\n" + "".join(f"1,{time},\n" for time in times))
    with pytest.raises(ConfigError, match=rf"could be seconds or .*\(--time-unit\) as s or {unit}"):
        arrivals()
    assert arrivals(time_unit=unit) == pytest.approx(seconds, abs=2e-6)
    assert arrivals(time_unit="s") == pytest.approx([time - times[0] for time in times], abs=2e-6)
    assert arrivals(time_scale=0) == [0] * len(times)


def test_the_command_takes_a_unit_unless_the_column_has_another(tmp_path, capsys):
    path, report = tmp_path / "load.csv", tmp_path / "report.json"
    command = ["bench", "--step-time", "100", "--workload", str(path), "--json", str(report)]
    path.write_text("time,input_len,output_len\n0,1,1\n2500,1,1")
    assert main([*command, "--time-unit", "ms"]) == 0
    assert json.loads(report.read_text())[0]["duration"] == pytest.approx(2.6)
    path.write_text("time_s,input_len,output_len\n0,1,1\n2500,1,1")
    assert main([*command, "--time-unit", "ms"]) == 1 and "name says seconds" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no header"),
        (b"PK\x03\x04", "save it as CSV"),
        (b"input_len,output_len\n", "no requests"),
        (b"input_len,output_len\n1,2\n1,2.5", "line 3: output_len must be a whole number"),
        (b"prompt,output_len\nyes, no,2", "line 2 has 3 cells.*needs quotes"),
        (b'prompt,output_len\n"open,2', "line 2: a quotation mark"),
        (b'{"time": NaN, "input_len": 1, "output_len": 1}', "line 1: arrival_time must be a number"),
        (b"prompt,output_len\ncaf\xe9,2", "line 2: byte 0xe9 is not valid UTF-8. Save the file as UTF-8"),
        (b"prompt_token_ids,output_len\n[1 2 ... 9],2", "line 2: prompt_token_ids must be a list"),
        (b"time_s,input_len,output_len\n1738368000250,1,1", "line 2: .*a thousand years in seconds"),
        (b"time,input_len,output_len\n1738368000,1,1\n1738368000250,1,1", "line 3: .*the one before"),
        (b"time,input_len,output_len\n1.73837E+12,1,1", "line 2: .*lost its last digits"),
        (b"time,input_len,output_len\n0,1,1\n1500000000,1,1", "line 3: .*one unit, pass time_unit"),
        (b"start_time,input_len,output_len\n0,1,1", "'start_time' may hold them. Rename it arrival_time"),
        (b"input_len\n1", "line 2: it has no output_len"),
        (b'{"input_len": 1, "output_len": 1}\n{"input', "line 2: not valid JSON"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(data, message, tmp_path):
    (tmp_path / "load").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        bench.read_workload(tmp_path / "load")


@pytest.mark.slow
def test_the_command_sweeps_records_and_fits(tiny_llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "load.csv").write_text('prompt\n"one, two"\nthree\n')
    load = ["bench", "--model", str(tiny_llama), "--workload", "load.csv", "--output-len", "12"]
    assert main([*load, "--max-num-batched-tokens", "2", "--record", "run.jsonl"]) == 0
    assert main([*load, "--fitted-to", "run.jsonl", "--max-concurrency", "1", "2", "--json", "out.json"]) == 0
    printed = capsys.readouterr().out
    assert "Measured on the wall clock" in printed and "fitted to" in printed and "2 at once" in printed
    assert [run["total_output_tokens"] for run in json.loads((tmp_path / "out.json").read_text())] == [24, 24]
    for flags, message in (
        (["--json", "load.csv"], "would overwrite"),
        (["--seed", "1"], "for a random load"),
    ):
        assert main([*load, *flags]) == 1 and message in capsys.readouterr().err
