"""Will it fit? Compiles an engine's real programs for a TPU that is only described."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

from tpullm.errors import CheckpointError, ConfigError, TpullmError

COMPILE_ONLY_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
"""Without these, libtpu asks the cloud's metadata server which TPU it is on."""

LIBTPU_VARIABLE = "TPULLM_LIBTPU"
GIB = 2**30


@dataclass(frozen=True)
class Collective:
    program: str
    operation: str
    count: int
    largest_bytes: int


@dataclass(frozen=True)
class CompileReport:
    """Sizes are bytes on each device, as the compiler gives them. Nothing was run."""

    tpu: str
    num_devices: int
    memory_bytes: int
    weight_bytes: int
    scratch_bytes: int
    """The most that any of the programs needs while it runs."""
    pool_bytes: int
    num_blocks: int
    pool_tokens: int
    """What the pool holds in requests of full length."""
    programs: list[str]
    collectives: list[Collective]
    pool_copies: int

    def __str__(self) -> str:
        sizes = {
            "memory": self.memory_bytes,
            "weights": self.weight_bytes,
            "scratch": self.scratch_bytes,
            "KV pool": self.pool_bytes,
        }
        lines = [
            f"Compiled for {self.num_devices} of the devices of {self.tpu}; nothing was run. On each device:"
        ]
        lines += [f"  {name:8} {size / GIB:6.2f} GiB" for name, size in sizes.items()]
        lines += [
            f"The pool has {self.num_blocks:,} blocks, for {self.pool_tokens:,} tokens.",
            f"Programs: {', '.join(self.programs)}",
            f"Copies of the pool: {self.pool_copies}",
            "Collectives:" if self.collectives else "Collectives: none",
        ]
        lines += [
            f"  {c.program}: {c.count} x {c.operation}, up to {c.largest_bytes / 2**20:.2f} MiB"
            for c in self.collectives
        ]
        return "\n".join(lines)


def compile_for_tpu(model: str | os.PathLike[str], tpu: str, **engine_options: object) -> CompileReport:
    """Compile `model`'s smallest and largest steps, sampling included, for a topology such as "v6e:2x4".

    It needs config.json alone, and libtpu: installed, or in the folder that TPULLM_LIBTPU names. The
    model is split over all the devices unless `tensor_parallel_size` says otherwise. A model that does
    not fit raises ConfigError.
    """
    try:
        job = json.dumps([os.fspath(model), tpu, engine_options])
    except TypeError as error:
        raise ConfigError(
            f"compile_for_tpu takes a path or hub id, and options that are plain values: {error}"
        ) from None
    # libtpu reads its settings when JAX starts, so it gets a process of its own.
    paths = os.pathsep.join(filter(None, map(os.environ.get, (LIBTPU_VARIABLE, "PYTHONPATH"))))
    environment = {
        **os.environ,
        **COMPILE_ONLY_ENVIRONMENT,
        "PYTHONPATH": paths,
        "JAX_ENABLE_COMPILATION_CACHE": "0",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # no chip is opened, so its lock file guards nothing
    }
    command = [sys.executable, "-P", "-m", "tpullm.runtime.ahead_of_time", job]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise TpullmError(f"the TPU compiler failed:\n{done.stderr[-4000:]}")
    answer = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise (CheckpointError if answer["error"] == "CheckpointError" else ConfigError)(answer["message"])
    return CompileReport(
        **{**answer, "collectives": [Collective(**entry) for entry in answer["collectives"]]}
    )
