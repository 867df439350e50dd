"""`tpullm info`: what an engine would run on here."""

import argparse
import platform
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version


def main(words: Sequence[str]) -> None:
    argparse.ArgumentParser("tpullm info", description="Print the versions, devices and kernels.").parse_args(
        words
    )
    from tpullm.executor.devices import devices_and_kernels  # this imports JAX

    devices, kernels = devices_and_kernels()
    lines = {name: version(name) for name in ("tpullm", "jax", "jaxlib", "flax")}
    lines["python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    lines["devices"] = ", ".join(f"{count} x {kind}" for kind, count in Counter(devices).items())
    lines["kernels"] = kernels
    for name, value in lines.items():
        print(f"{name:8} {value}")
