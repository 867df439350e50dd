"""What `tpullm compile` finds."""

from dataclasses import dataclass

from tpullm.config import GIB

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
class Fit:
    """Sizes are bytes on each device. Nothing was run."""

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
    kernels: str

    def _lines(self) -> list[str]:
        sizes = {
            "memory": self.memory_bytes,
            "weights": self.weight_bytes,
            "scratch": self.scratch_bytes,
            "KV pool": self.pool_bytes,
        }
        return [
            *(f"  {name:8} {_in_units(size)}" for name, size in sizes.items()),
            f"The pool has {self.num_blocks:,} blocks, for {self.pool_tokens:,} tokens.",
            f"Programs: {', '.join(self.programs)}",
            f"Kernels: {self.kernels}",
        ]


@dataclass(frozen=True)
class CompileReport(Fit):
    tpu: str
    collectives: list[Collective]
    pool_copies: int | None
    """Only the compiler can count these, so it is None without one."""
    steps: list[StepCost]

    @property
    def compiled(self) -> bool:
        """Without libtpu this is false, and the figures come from shapes and lowered programs."""
        return self.pool_copies is not None

    def __str__(self) -> str:
        done = "Compiled" if self.compiled else "Lowered, and NOT COMPILED as there is no libtpu,"
        lines = [
            f"{done} for {self.num_devices} of the devices of {self.tpu}; nothing was run. On each device:",
            *self._lines(),
            f"Copies of the pool: {self.pool_copies}" if self.compiled else _WITHOUT_COMPILER,
            "Collectives:" if self.collectives else "Collectives: none",
            *map(str, self.collectives),
        ]
        lines += [_STEPS, *map(str, self.steps)] if self.steps else [_NO_STEPS]
        return "\n".join(lines)


@dataclass(frozen=True)
class KernelUse:
    """The most that any compiled form of one CUDA kernel takes, by ptxas."""

    name: str
    registers: int
    local_bytes: int
    """Spilled registers, and arrays that could not be held in registers."""
    shared_bytes: int

    def __str__(self) -> str:
        return f"  {self.name:16}{self.registers:10}{self.local_bytes:15}{self.shared_bytes / 1024:12.1f}"


@dataclass(frozen=True)
class DecodeStep:
    """A forward pass, the head and the sampling on one card, counted from the compiler's output."""

    rows: int
    context: int
    launches: int
    num_layers: int
    host_waits: int
    """The loops and branches whose conditions are copied to the host."""
    pool_copies: int
    widened_matrices: int
    """The weights that are written to memory again, in a wider type or another layout."""
    moved_bytes: int
    least_bytes: int

    def __str__(self) -> str:
        moved = f"{self.moved_bytes / _MIB:,.0f} MiB, {self.moved_bytes / self.least_bytes:.2f}x the least"
        figures = {
            "launches": f"{self.launches}, or {self.launches / self.num_layers:.1f} a layer",
            "waits for the host": self.host_waits,
            "copies of the pool": self.pool_copies,
            "widened matrices": self.widened_matrices,
            "bytes moved": moved,
        }
        title = f"A decode step of {self.rows} rows of {self.context:,} tokens, with its sampling:"
        return "\n".join([title, *(f"  {name:20}{value}" for name, value in figures.items())])


@dataclass(frozen=True)
class GpuReport(Fit):
    gpu: str
    dtype: str
    decode: DecodeStep
    kernel_uses: list[KernelUse]
    most_shared_bytes: int
    """What the card lets a thread block have."""

    def __str__(self) -> str:
        lines = [
            f"Compiled in {self.dtype} for {self.num_devices} x {self.gpu}; nothing was run. On each card:",
            *self._lines(),
            str(self.decode),
        ]
        if self.kernel_uses:
            limit = f"of {self.most_shared_bytes / 1024:.0f}"
            lines += [
                f"CUDA kernels:      registers  spilled bytes  shared KiB {limit}",
                *map(str, self.kernel_uses),
            ]
        return "\n".join(lines)


def _in_units(size: int) -> str:
    return f"{size / GIB:6.2f} GiB" if size >= GIB // 10 else f"{size / _MIB:6.2f} MiB"
