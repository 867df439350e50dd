"""The backend for NVIDIA cards."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tpullm.batch.sampling import SamplingSettings
from tpullm.kernels.backend import GPU_TUNING, Backend, Heads, Tuning
from tpullm.kernels.cpu.backend import CPU_TUNING
from tpullm.kernels.cuda import emulator, rowwise
from tpullm.kernels.cuda.attention import CudaAttention
from tpullm.kernels.cuda.cards import GPUS, Card
from tpullm.kernels.cuda.delta_net import delta_net
from tpullm.kernels.cuda.gradients import CudaGradients
from tpullm.kernels.cuda.launch import WARP, Launcher, floats
from tpullm.kernels.cuda.matmul import is_for_cublas, matmul, through_cublas, written_bytes
from tpullm.kernels.operands import DeviceMatrix, Normalization, WeightFormat
from tpullm.kernels.states import (
    DeltaParams,
    DeltaSpec,
    Mixed,
    Projected,
    Rates,
    RecurrentParams,
    RecurrentSpec,
    RecurrentState,
    StateTable,
)
from tpullm.kernels.xla import grouped
from tpullm.kernels.xla.matmul import epilogue, reorder_inputs
from tpullm.kernels.xla.recurrent_forms import gated_norm
from tpullm.kernels.xla.sampling_ops import GROUP, Logits, TokenIds

_KERNELS = "attention, quantized matmuls, experts, norms, sampling, delta nets"
# cuBLAS adds the residual inside a product, and XLA need not time dozens of its own kernels for each shape.
_TUNING = Tuning(
    compiler_options={**GPU_TUNING.compiler_options, "xla_gpu_enable_triton_gemm": False},
    least_training_stream=2**24,
)
# Each size compiles kernels of its own.
_EMULATED_TUNING = replace(CPU_TUNING, token_sizes=(8, 32, 128, 512), logits_sizes=(8, 32))


@dataclass(frozen=True, kw_only=True)
class CudaBackend(Backend):
    launch: Launcher
    kernels: frozenset[str] = frozenset(
        {"attention", "matmul", "split_heads", "sample", "delta_net", "dense_attention"}
    )
    rounds_activations: bool = False
    samples_on_shards = False
    grouped_matmuls = True

    @classmethod
    def of(cls, card: Card) -> "CudaBackend":
        launch = Launcher(card)
        return cls(
            name=f"cuda ({_KERNELS}) and xla", attention=CudaAttention(launch), tuning=_TUNING, launch=launch
        )

    @classmethod
    def emulated(cls, card: Card = GPUS["a100"].card) -> "CudaBackend":
        emulator.open_emulator()
        launch, name = Launcher(card, emulated=True), f"cuda, emulated ({_KERNELS}) and xla"
        backend = cls(name=name, attention=CudaAttention(launch), tuning=_EMULATED_TUNING, launch=launch)
        return backend.splitting_finely()

    def splitting_finely(self) -> "CudaBackend":
        """Return the backend of a card so small that even a tiny model's work is split, for checking."""
        launch = replace(self.launch, card=replace(self.launch.card, num_sms=4))
        return replace(self, launch=launch, attention=CudaAttention(launch, keys_per_query=0))

    @property
    def is_emulated(self) -> bool:
        return self.launch.emulated

    @property
    def unpacked(self) -> Backend:
        return Backend(rounds_activations=False)

    def differentiable(self, *, frozen: bool) -> Backend:
        return CudaGradients(launch=self.launch)

    def matmul(
        self,
        x: Float[Array, "tokens in"],
        matrix: DeviceMatrix,
        expert: Int[Array, "..."] | None = None,
        norm: Normalization | None = None,
        activation: str | None = None,
        residual: Float[Array, "tokens *out"] | None = None,
        num_live_rows: Int[Array, ""] | None = None,
    ) -> Float[Array, "tokens *out"]:
        form, order = matrix.form, matrix.order
        if norm is not None:
            x = rowwise.norm_rows(self.launch, x, norm, form.dtype)
        if order is not None and expert is not None:
            order = order[grouped.owners(expert, len(x))]
        x = reorder_inputs(x, order, form.in_shards)
        if is_for_cublas(self.launch.card, form, len(x)):
            y, bias = through_cublas(self.launch, x, matrix), matrix.bias
        else:
            y, bias = matmul(self.launch, x, matrix, expert), None
        return epilogue(y, bias, form.gated, activation, residual)

    def matmul_bytes(self, form: WeightFormat, rows: int) -> int:
        return written_bytes(self.launch.card, form, rows)

    def low_rank(
        self,
        x: Float[Array, "tokens in"],
        down: Float[Array, "*experts slots rank in"],
        up: Float[Array, "*experts slots rank out"],
        slots: Int[Array, "tokens"],
        expert: Int[Array, "..."] | None = None,
    ) -> Float[Array, "tokens out"]:
        if expert is None:
            return super().low_rank(x, down, up, slots)
        # Written as sums, since XLA gathers inside those, and would store a matmul's operand first.
        own = grouped.owners(expert, len(x)), slots
        low = (down[own] * x[:, None].astype(jnp.float32)).sum(axis=2)
        return jnp.where(slots[:, None] >= 0, (up[own] * low[..., None]).sum(axis=1), 0)

    def split_heads(
        self,
        qkv: Float[Array, "tokens kv_heads group+2 head_dim"],
        dtype: np.dtype,
        q_norm: Normalization | None = None,
        k_norm: Normalization | None = None,
        cos_sin: Float[Array, "2 tokens pairs"] | None = None,
    ) -> tuple[Heads, Heads, Heads]:
        """With no norms, XLA needs no more launches than the kernel would."""
        if q_norm and k_norm and cos_sin is not None and rowwise.are_twin_rms_norms(q_norm, k_norm):
            return rowwise.split_heads(self.launch, qkv, dtype, q_norm, k_norm, cos_sin)
        return super().split_heads(qkv, dtype, q_norm, k_norm, cos_sin)

    def recur(
        self,
        state: RecurrentState,
        projected: Projected,
        rates: Rates | None,
        table: StateTable,
        params: RecurrentParams,
        spec: RecurrentSpec,
    ) -> tuple[Mixed, RecurrentState]:
        if spec.operation not in self.kernels:
            return super().recur(state, projected, rates, table, params, spec)
        assert isinstance(spec, DeltaSpec) and isinstance(params, DeltaParams) and rates is not None
        out, state = delta_net(self.launch, state, projected, rates, table, params, spec)
        return gated_norm(out, projected, params, spec), state

    def sample(self, logits: Logits, num_valid_ids: int, settings: SamplingSettings[Array]) -> TokenIds:
        tokens = jax.ShapeDtypeStruct((len(logits),), np.int32)
        return self._on_each_row("sample", logits, num_valid_ids, settings._asdict(), tokens)

    def truncated(
        self, logits: Logits, num_valid_ids: int, chosen: TokenIds, settings: SamplingSettings[Array]
    ) -> Float[Array, "logits_rows num_valid_ids"]:
        inputs = {name: getattr(settings, name) for name in ("temperature", "top_p", "min_p", "top_k")}
        inputs["chosen"] = chosen.astype(jnp.int32)
        return self._on_each_row(
            "truncated", logits, num_valid_ids, inputs, floats(len(logits), num_valid_ids)
        )

    def _on_each_row(
        self, kernel: str, logits: Logits, num_valid_ids: int, inputs: dict, result: jax.ShapeDtypeStruct
    ) -> Array:
        num_groups = -(-num_valid_ids // GROUP)
        warps = min(num_groups, 32)
        return self.launch(
            kernel,
            {"logits": logits.astype(jnp.float32), **inputs},
            {"result": result},
            {"VOCAB": logits.shape[1], "VALID_IDS": num_valid_ids},
            grid=[len(logits)],
            threads=WARP * warps,
            shared_bytes=2 * 4 * (num_groups + warps),
        )[0]
