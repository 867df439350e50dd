"""The XLA forms on a CPU, which is what runs where the native kernels were not compiled."""

from dataclasses import dataclass, field, replace

from tpullm.batch.drafts import TOKEN_COST_ON_CPU
from tpullm.kernels.backend import Backend, Tuning
from tpullm.kernels.xla.attention import TokenwiseAttention, XlaAttention

CPU_COMPILER_OPTIONS: dict[str, object] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_backend_optimization_level": 1,
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
}
CPU_TUNING = Tuning(
    max_num_seqs=32,
    max_num_batched_tokens=512,
    token_sizes=(2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512),  # XLA multiplies one row far more slowly
    logits_sizes=(2, 4, 8, 16, 32),
    max_one_program_tokens=2,
    compiler_options=CPU_COMPILER_OPTIONS,
    token_cost=TOKEN_COST_ON_CPU,
)
_ONE_SHAPE = replace(
    CPU_TUNING,
    token_sizes=(32,),
    logits_sizes=(32,),
    max_one_program_tokens=0,
    fixed_shapes=True,
)
INVARIANT_AT_ONE_SHAPE = frozenset({"matmul", "lookup", "norm", "split_heads", "attention", "sample"})


@dataclass(frozen=True, kw_only=True)
class CpuBackend(Backend):
    tuning: Tuning = field(default=CPU_TUNING, compare=False)

    @property
    def deterministic(self) -> Backend:
        """XLA's sums depend on the shapes, so every token goes through the same programs, at one shape."""
        if self.attention != XlaAttention():
            return self
        return replace(
            self, attention=TokenwiseAttention(), tuning=_ONE_SHAPE, batch_invariant=INVARIANT_AT_ONE_SHAPE
        )
