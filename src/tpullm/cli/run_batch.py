"""`tpullm run-batch`."""

import hashlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tpullm.cli.options import DEFAULT_MODEL, chosen, engine_options, new_parser
from tpullm.display.parts import counted
from tpullm.engine import Engine
from tpullm.jobs.batch import Batch
from tpullm.jobs.input_file import InputFile
from tpullm.jobs.output_file import OutputFile
from tpullm.params import SamplingParams

# The others, such as the batch's size, may change between a run and the one that resumes it.
_DECIDE_RESULTS = ("dtype", "load_format", "quantization", "kv_cache_dtype", "tool_call_parser")


def main(words: Sequence[str]) -> None:
    parser = new_parser(
        "tpullm run-batch", "Answer a JSON Lines file of requests. Run it again to go on where it stopped."
    )
    parser.add_argument("-i", "--input-file", required=True, type=Path)
    parser.add_argument("-o", "--output-file", required=True, type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id or a folder (default: %(default)s)")
    parser.add_argument("--tool-call-parser", help="default: found from the model's chat template")
    parser.add_argument("--max-tokens", type=int, help="for the lines that give none")
    parser.add_argument("--temperature", type=float, help="for the lines that give none")
    parser.add_argument("--seed", type=int, help="with a line's number, it seeds a line that has no seed")
    given = parser.parse_args(words)
    flags = chosen(given, "max_tokens", "temperature", "seed")
    SamplingParams(**flags)  # a wrong one is refused before the model is loaded
    model = os.path.realpath(given.model) if os.path.isdir(given.model) else given.model
    settings = hashlib.sha256(json.dumps([model, flags, chosen(given, *_DECIDE_RESULTS)]).encode())

    source = InputFile(given.input_file.expanduser())
    with OutputFile(given.output_file.expanduser(), source, settings.hexdigest()[:16]) as results:
        if results.num_done < source.num_lines:
            with Engine(given.model, **engine_options(given), **chosen(given, "tool_call_parser")) as engine:
                Batch(engine, given.model, source, results, flags).run()
    summary = (
        f"{results.path} has {counted(results.num_done, 'result')}, {results.num_failed:,} of them errors"
    )
    print(summary, file=sys.stderr)
