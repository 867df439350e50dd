"""The `tpullm` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence

from tpullm import __version__
from tpullm.engine.engine import Engine
from tpullm.errors import RequestError, TpullmError
from tpullm.params import SamplingParams
from tpullm.tools.chat import without_controls
from tpullm.tools.compile.fit import compile_for_gpu, compile_for_tpu
from tpullm.tools.flags import DEFAULT_MODEL, engine_options, new_parser

Command = Callable[[Sequence[str]], object]


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words and words[0] in _COMMANDS:
            _COMMANDS[words[0]](words[1:])
        else:
            _generate(words)
    except TpullmError as error:
        print(without_controls(f"tpullm: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _generate(words: Sequence[str]) -> None:
    others = ", ".join(f"`tpullm {name}`" for name in _COMMANDS)
    parser = new_parser("tpullm", f"Stream a model's answer. See also {others}.")
    parser.add_argument("--version", action="version", version=f"tpullm {__version__}")
    parser.add_argument("prompt", help="or - to read standard input")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id or a folder (default: %(default)s)")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, without the chat template")
    parser.add_argument("--max-tokens", type=int, default=256, help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    parser.add_argument("--seed", type=int, help="default: another answer each time")
    args = parser.parse_args(words)
    seed = int.from_bytes(os.urandom(8)) if args.seed is None else args.seed
    params = SamplingParams(max_tokens=args.max_tokens, temperature=args.temperature, seed=seed)
    prompt = sys.stdin.read().removeprefix("\ufeff").rstrip("\r\n") if args.prompt == "-" else args.prompt
    if not prompt and args.prompt == "-":
        raise RequestError("standard input is empty, so there is no prompt")
    with Engine(args.model, **{"max_num_seqs": 1, **engine_options(args)}) as engine:
        is_chat = not args.raw and engine.tokenizer and engine.tokenizer.has_chat_template
        for piece in engine.stream([{"role": "user", "content": prompt}] if is_chat else prompt, params):
            print(without_controls(piece) if sys.stdout.isatty() else piece, end="", flush=True)
        print()


def _compile(words: Sequence[str]) -> None:
    parser = new_parser(
        "tpullm compile",
        "Report the memory and the traffic of a model's steps on a TPU or a GPU, without one.",
    )
    parser.add_argument("model", help="a hub id or a folder; only config.json is read")
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--tpu", help="a topology, such as v5e:2x2, v6e:2x4 or tpu7x:2x2x1")
    target.add_argument("--gpu", help="t4, a100, l4, 4090, h100 or b200")
    args = parser.parse_args(words)
    if args.gpu is None:
        print(compile_for_tpu(args.model, args.tpu, **engine_options(args)))
    else:
        print(compile_for_gpu(args.model, args.gpu, **engine_options(args)))


def _info(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("tpullm info", description="Print the versions, devices and kernels.")
    parser.parse_args(words)
    from tpullm.tools.doctor.report import print_info  # this imports JAX

    print_info()


def _doctor(words: Sequence[str]) -> None:
    parser = new_parser(
        "tpullm doctor", "Check every kernel on this machine's device, and time the engine there."
    )
    options = engine_options(parser.parse_args(words))
    from tpullm.tools.doctor.report import examine

    examine(options)


def _main_of(module: str) -> Command:
    """Import a command only when it is run, since its imports would hold up another's first token."""
    return lambda words: importlib.import_module(module).main(words)


_COMMANDS: dict[str, Command] = {
    "chat": _main_of("tpullm.tools.chat"),
    "serve": _main_of("tpullm.tools.openai_api.serve"),
    "run-batch": _main_of("tpullm.tools.batch_files.run"),
    "info": _info,
    "doctor": _doctor,
    "compile": _compile,
    "bench": _main_of("tpullm.tools.load_replay"),
}
