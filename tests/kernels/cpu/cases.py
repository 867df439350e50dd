"""Random operands for the kernels, with what they mean in NumPy."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from tests.layers.devices import mesh_of
from tpullm.kernels.cpu.library import Library
from tpullm.kernels.operands import DeviceMatrix, Normalization, WeightFormat

FLOAT32, BFLOAT16, FP8 = map(jnp.dtype, ("float32", "bfloat16", "float8_e4m3fn"))
KINDS = ["float", "int8", "channel", "block", "int4", "uint4", "uint8", "mxfp4"]
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
ACTIVATIONS = {
    None: lambda x: x,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_new": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}
seeds = st.integers(0, 2**16)
dtypes = st.sampled_from([FLOAT32, BFLOAT16])


def examples(kernels, count):
    """Every call of the installed library is compiled, and a remote one's is not."""
    return settings(max_examples=count if isinstance(kernels.library, Library) else 3 * count)


@dataclass(frozen=True)
class MatrixCase:
    kind: str
    outputs: int
    groups: int
    group_size: int
    dtype: np.dtype = FLOAT32
    experts: int = 0
    gated: bool = False
    bias: bool = False
    seed: int = 0

    @property
    def inputs(self):
        return self.groups * self.group_size

    def make(self):
        """The matrix, and its values. Each is a bfloat16, so that no instruction set has to round it."""
        rng = np.random.default_rng(self.seed)
        out = (*([self.experts] if self.experts else []), *([2] if self.gated else []), self.outputs)
        shape, zero = (*out, self.inputs), None
        powers = rng.integers(-6, -3, (*out, self.groups))
        if self.kind == "float":
            weight, scale = rng.normal(0, 0.2, shape).astype(self.dtype), None
            values = weight.astype(float)
        elif self.kind == "int8":
            weight, scale = rng.integers(-128, 128, shape, np.int8), rng.uniform(1e-3, 3e-3, out).astype("f4")
            values = weight * scale[..., None].astype(float)
        elif self.kind in ("channel", "block"):
            weight = (rng.normal(0, 1, shape) * 2.0 ** rng.integers(-9, 5, shape)).astype(FP8)
            scale = (2.0**powers if self.kind == "block" else rng.uniform(0.02, 0.1, out)).astype("f4")
            spread = scale.repeat(self.group_size, -1) if self.kind == "block" else scale[..., None]
            values = weight.astype(float) * spread
        elif self.kind == "uint8":
            weight, scale = rng.integers(0, 256, shape, np.uint8), (2.0 ** (powers - 4)).astype("f4")
            zero = None if self.seed % 2 else rng.integers(0, 256, powers.shape, np.uint8)
            middle = 128.0 if zero is None else zero.astype(float).repeat(self.group_size, -1)
            values = (weight - middle) * scale.repeat(self.group_size, -1)
        else:
            codes = rng.integers(0, 16, shape, np.uint8)
            weight, scale = (
                codes[..., 0::2] | codes[..., 1::2] << 4,
                2.0**powers * rng.choice([-1, 3], powers.shape),
            )
            if self.kind == "mxfp4":
                values, scale = (
                    E2M1[codes] * (2.0**powers).repeat(self.group_size, -1),
                    (powers + 127).astype("u1"),
                )
            else:
                zero = rng.integers(0, 16, powers.shape, np.uint8) if self.kind == "uint4" else None
                middle = 8.0 if zero is None else zero.astype(float).repeat(self.group_size, -1)
                values = (codes - middle) * scale.repeat(self.group_size, -1)
                scale = scale.astype(BFLOAT16 if zero is None else FLOAT32)
        bias = rng.normal(0, 1, out).astype(self.dtype) if self.bias else None
        whole = jax.NamedSharding(mesh_of(1), jax.P())
        arrays = jax.device_put((weight, scale, zero), whole)
        types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=whole), arrays)
        bits = None if self.kind == "float" else 4 if self.kind.endswith("4") else 8
        rounds = self.kind in ("int8", "int4")
        form = WeightFormat(self.dtype, *types, bits, rounds, stacked=bool(self.experts), gated=self.gated)
        return DeviceMatrix(form, *arrays, bias), values


def matrices(**fixed):
    free = {
        "kind": st.sampled_from(KINDS),
        "outputs": st.integers(1, 70) | st.sampled_from([32, 64, 200]),
        "groups": st.integers(1, 5) | st.sampled_from([9, 18]),
        "group_size": st.sampled_from([32, 32, 2, 6, 8, 64, 22]),
        "dtype": dtypes,
        "gated": st.booleans(),
        "bias": st.booleans(),
        "seed": seeds,
    }
    return st.builds(MatrixCase, **free | fixed)


def exact_rows(rng, rows, width):
    """Activations that neither bfloat16 nor int8 in groups of 32 would round."""
    x = rng.integers(-127, 128, (rows, width)).astype("f4")
    x[:, ::32] = rng.choice([-127, 127], x[:, ::32].shape)
    return x * (2.0 ** rng.integers(-9, -6, x[:, ::32].shape)).repeat(32, 1)[:, :width].astype("f4")


def random_norm(rng, kind, width, dtype=FLOAT32):
    gain, bias = rng.normal(1, 0.3, (2, width)).astype(dtype)
    return {
        None: None,
        "weightless": Normalization(1e-2),
        "rms": Normalization(1e-5, gain),
        "from one": Normalization(1e-6, gain, offset=1.0),
        "layer": Normalization(1e-3, gain, bias, centred=True),
    }[kind]


norm_kinds = st.sampled_from([None, "weightless", "rms", "from one", "layer"])


def normalized(x, norm):
    x = x.astype(float)
    if norm is None:
        return x
    x = x - norm.centred * x.mean(-1, keepdims=True)
    x = x / np.sqrt((x**2).mean(-1, keepdims=True) + norm.eps)
    x = x if norm.gain is None else x * (norm.gain.astype(float) + norm.offset)
    return x if norm.bias is None else x + norm.bias.astype(float)


def packed(kernels, matrix):
    """In NumPy, so that a remote call compiles nothing."""
    form, *arrays = kernels.pack(matrix)
    return DeviceMatrix(form, *jax.tree.map(np.asarray, arrays))
