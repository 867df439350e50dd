"""Describes tpullm's public surface. At a release, store it:

python tests/released/surface.py > tests/released/COMMIT.json
"""

import contextlib
import importlib
import inspect
import io
import json
import re

PACKAGES = ["tpullm", "tpullm.bench", "tpullm.testing", "tpullm.viz"]
SHOWN = {
    "tpullm.evaluation": ["HarnessModel"],
    "tpullm.kernels.contract": ["AttentionBackend", "AttentionParams", "AttentionSpec", "Paging"],
    "tpullm.kernels.pallas": ["PallasAttention", "Tile", "Tiles"],
    "tpullm.kernels.pallas.autotune": ["autotune"],
    "tpullm.kernels.xla.attention": ["XlaAttention"],
    "tpullm.layers.decoder": ["Decoder", "Ends", "FeedForward", "Layer", "Mixer"],
    "tpullm.models.llama": ["Llama"],
    "tpullm.sched.blocks": ["BlockPool"],
    "tpullm.testing": ["check_attention_backend", "check_engine", "check_parity", "engine_machine"],
    "tpullm.testing.attention": ["attention_cases", "check_attention_case", "ragged_batches"],
}
"""What the docs, notebooks and examples import, besides the packages' `__all__`."""


def parameters(thing):
    """Each one's name, kind and default, or None for what is not a function."""
    if not inspect.isfunction(thing) and not inspect.ismethod(thing):
        return None
    return [
        f"{p.name} {p.kind.name} {'required' if p.default is p.empty else repr(p.default)}"
        for p in inspect.signature(thing).parameters.values()
    ]


def members(cls):
    """Those that tpullm defines, fields included."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("tpullm")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if name == "__init__" or not name.startswith("_"))


def of_module(name):
    module, found = importlib.import_module(name), {}
    for public in [*(module.__all__ if name in PACKAGES else ()), *SHOWN.get(name, ())]:
        thing = getattr(module, public)
        found[public] = parameters(thing)
        for member in members(thing) if inspect.isclass(thing) else ():
            found[f"{public}.{member}"] = parameters(getattr(thing, member, None))
    return found


def flags(command):
    from tpullm.tools.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        main([*command.split()[1:], "--help"])
    return sorted(set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", shown.getvalue(), re.MULTILINE)))


if __name__ == "__main__":
    modules = {name: of_module(name) for name in sorted({*PACKAGES, *SHOWN})}
    commands = {command: flags(command) for command in ("tpullm", "tpullm bench", "tpullm compile")}
    print(
        json.dumps({"modules": modules, "commands": commands}, separators=(",", ":")).replace('],"', '],\n"')
    )
