"""Will it fit? Compiles an engine's real programs for a TPU that is only described."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

from tpullm.config import GIB
from tpullm.errors import CheckpointError, ConfigError, TpullmError

COMPILE_ONLY_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
"""Without these, libtpu asks the cloud's metadata server which TPU it is on."""

LIBTPU_VARIABLE = "TPULLM_LIBTPU"

_MIB = 2**20
_WITHOUT_COMPILER = (
    "Scratch is an estimate. To compile, and to check for copies of the pool, put the libtpu that jax[tpu]\n"
    f"pins in a folder of its own and set {LIBTPU_VARIABLE} to it."
)
_STEPS = """\
Steps, ESTIMATED from the kernels' copies, a model of XLA's fusion and the chip's published peaks:
  step    tokens  context  moved MiB  least MiB   ratio  scratch MiB  collectives  sent MiB  estimate ms"""
_NO_STEPS = "Steps' bytes are counted only for Pallas attention, in a model without recurrent layers."


@dataclass(frozen=True)
class Collective:
    program: str
    operation: str
    count: int
    largest_bytes: int

    def __str__(self) -> str:
        return f"  {self.program}: {self.count} x {self.operation}, up to {self.largest_bytes / _MIB:.2f} MiB"


@dataclass(frozen=True)
class StepCost:
    """A forward pass, the head and the sampling on one device, counted from the traced programs."""

    kind: str
    """A "decode" has rows of one token, and a "prefill" has one row."""
    num_tokens: int
    context: int
    moved_bytes: int
    least_bytes: int
    """The weights that the step needs, and the KV that it reads."""
    scratch_bytes: int
    num_collectives: int
    sent_bytes: int
    estimated_seconds: float
    """The time that these bytes take at the chip's published peaks."""

    def __str__(self) -> str:
        return (
            f"  {self.kind:8}{self.num_tokens:6}{self.context:9}{self.moved_bytes / _MIB:11,.0f}"
            f"{self.least_bytes / _MIB:11,.0f}{self.moved_bytes / self.least_bytes:7.2f}x"
            f"{self.scratch_bytes / _MIB:13.0f}{self.num_collectives:13}{self.sent_bytes / _MIB:10.0f}"
            f"{1e3 * self.estimated_seconds:13.2f}"
        )


@dataclass(frozen=True)
class CompileReport:
    """Sizes are bytes on each device. Nothing was run."""

    tpu: str
    num_devices: int
    memory_bytes: int
    weight_bytes: int
    scratch_bytes: int
    """The most memory that any of the programs needs while it runs."""
    pool_bytes: int
    num_blocks: int
    pool_tokens: int
    """The tokens that the pool holds, in requests of full length."""
    programs: list[str]
    collectives: list[Collective]
    pool_copies: int | None
    """Only the compiler can count these, so it is None without one."""
    kernels: str
    steps: list[StepCost]

    @property
    def compiled(self) -> bool:
        """Without libtpu this is false, and the figures come from shapes and lowered programs."""
        return self.pool_copies is not None

    def __str__(self) -> str:
        sizes = {
            "memory": self.memory_bytes,
            "weights": self.weight_bytes,
            "scratch": self.scratch_bytes,
            "KV pool": self.pool_bytes,
        }
        done = "Compiled" if self.compiled else "Lowered, and NOT COMPILED as there is no libtpu,"
        lines = [
            f"{done} for {self.num_devices} of the devices of {self.tpu}; nothing was run. On each device:",
            *(f"  {name:8} {_in_units(size)}" for name, size in sizes.items()),
            f"The pool has {self.num_blocks:,} blocks, for {self.pool_tokens:,} tokens.",
            f"Programs: {', '.join(self.programs)}",
            f"Kernels: {self.kernels}",
            f"Copies of the pool: {self.pool_copies}" if self.compiled else _WITHOUT_COMPILER,
            "Collectives:" if self.collectives else "Collectives: none",
            *map(str, self.collectives),
        ]
        lines += [_STEPS, *map(str, self.steps)] if self.steps else [_NO_STEPS]
        return "\n".join(lines)


def _in_units(size: int) -> str:
    return f"{size / GIB:6.2f} GiB" if size >= GIB // 10 else f"{size / _MIB:6.2f} MiB"


def compile_for_tpu(model: str | os.PathLike[str], tpu: str, **engine_options: object) -> CompileReport:
    """Compile `model`'s smallest and largest steps, sampling included, for a topology such as "v6e:2x4".

    It needs config.json alone. Without libtpu, installed or in the folder that TPULLM_LIBTPU names, the
    programs are only lowered, and the report's `compiled` is false. The model is split over all the
    devices unless `tensor_parallel_size` says otherwise. A model that does not fit raises ConfigError.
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
    command = [sys.executable, "-P", "-m", "tpullm.tools.compile.job", job]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise TpullmError(f"lowering or compiling for {tpu} failed:\n{done.stderr[-4000:]}")
    answer = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise (CheckpointError if answer["error"] == "CheckpointError" else ConfigError)(answer["message"])
    answer["collectives"] = [Collective(**entry) for entry in answer["collectives"]]
    answer["steps"] = [StepCost(**entry) for entry in answer["steps"]]
    return CompileReport(**answer)
