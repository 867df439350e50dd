"""The command `tpullm serve`."""

import argparse
import ipaddress
import os
import socket
import sys
from collections.abc import Sequence

from tpullm.base.arguments import config_check as check
from tpullm.base.extras import needing_extra
from tpullm.engine.engine import Engine
from tpullm.errors import ConfigError
from tpullm.tools.flags import engine_options, flags_set, new_parser
from tpullm.tools.openai_api.limits import Limits
from tpullm.tools.openai_api.service import Service

_KEY_VARIABLE = "TPULLM_API_KEY"
_BACKLOG = 2048


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    with needing_extra("serve", "tpullm serve"):
        from tpullm.tools.openai_api.app import Server
    limits = Limits(
        check.integer("--max-body-bytes", args.max_body_bytes, 1),
        check.integer("--max-queued-samples", args.max_queued_samples, 1),
    )
    name, adapters = args.served_model_name or args.model, _adapters(args.lora_modules)
    options = engine_options(args) | flags_set(args, "revision", "tool_call_parser", "max_lora_rank", "seed")
    options["max_loras"] = len(adapters) if args.max_loras is None else args.max_loras

    # The address is taken first, so that a wrong one is refused before the model is loaded.
    with listen(args.host, args.port, args.api_key) as listener, Engine(args.model, **options) as engine:
        for adapter, path in adapters.items():
            engine.add_lora(adapter, path)
        if args.warmup:
            engine.warmup()
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        print(f"Serving {name} at http://{address}:{port}/v1", file=sys.stderr, flush=True)
        Server(Service(engine, name), args.api_key, limits).run([listener])


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """Open the server's socket, or raise ConfigError. Any address but loopback needs a key."""
    check.integer("--port", port, 0, 65535)
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise ConfigError("the API key must be ASCII, with at least one character and no space")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise ConfigError(
                f"other machines can reach {host}, so it needs a key; pass --api-key or set {_KEY_VARIABLE}"
            )
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen at {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def _parser() -> argparse.ArgumentParser:
    parser = new_parser("tpullm serve", "Answer OpenAI's API over HTTP.")
    add = parser.add_argument
    add("model", help="a hub id or a folder")
    add("--host", default="127.0.0.1", help="any but loopback needs a key (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--api-key", default=os.environ.get(_KEY_VARIABLE), help=f"default: ${_KEY_VARIABLE}")
    add("--served-model-name", help="the model's name in requests (default: as it is given here)")
    add(
        "--lora-modules",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=FOLDER",
        help="adapters to serve",
    )
    add("--max-loras", type=int, help="how many adapters can share a step (default: all)")
    add("--max-lora-rank", type=int)
    add("--revision", help="a hub model's branch, tag or commit")
    add("--tool-call-parser", help="default: found from the model's chat template")
    add("--seed", type=int, help="for the requests that give none")
    add("--warmup", action="store_true", help="compile everything before the first request")
    add("--max-body-bytes", type=int, default=Limits.max_body_bytes, help="default: %(default)s")
    add("--max-queued-samples", type=int, default=Limits.max_queued_samples, help="default: %(default)s")
    return parser


def _adapters(pairs: Sequence[str]) -> dict[str, str]:
    adapters = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not name or not path or name in adapters:
            raise check.refuse("each of --lora-modules", pair, "NAME=FOLDER, with a name of its own")
        adapters[name] = path
    return adapters
