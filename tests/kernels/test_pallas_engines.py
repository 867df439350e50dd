"""Engines with `kernels="pallas"`, interpreted, against the XLA forms."""

import jax
import numpy as np
import optax
import pytest

from tests.helpers import finals, greedy, run
from tests.models.folders import respelled
from tests.training.trees import assert_close, forest, gradient_of, shares_the_samplers_weights
from tpullm import Engine
from tpullm.training import Trainer

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
MIXTURE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("keys", "quantization", "devices"), [({}, "int8", 2), (MIXTURE, None, 1), (MIXTURE, "int4", 2)], ids=str
)
def test_split_quantized_models_with_adapters(tiny_llama, tmp_path, keys, quantization, devices):
    folder = respelled(tiny_llama, tmp_path / "model", **keys)
    options = {"max_num_batched_tokens": 16, "max_num_seqs": 2, "num_blocks": 8, "max_loras": 2}
    options |= {"load_format": "dummy", "quantization": quantization, "tensor_parallel_size": devices}
    results, gradients = [], []
    for kernels in ("xla", "pallas"):
        engine = Engine(folder, kernels=kernels, **options)
        engine.update_weights(jax.device_get(engine.params))
        rng, targets = np.random.default_rng(0), ["q_proj", "down_proj"]
        lora = jax.tree.map(
            lambda x, rng=rng: rng.normal(0, 0.3, x.shape).astype("f4"),
            engine.model.init_lora(2, targets=targets),
        )
        engine.add_lora("mine", lora)
        ids = [engine.add_request([5, 6, 7], greedy(2, logprobs=0), lora=name) for name in ("mine", None)]
        outputs = map(finals(run(engine)).get, ids)
        results.append([(o.outputs[0].token_ids, o.outputs[0].cumulative_logprob) for o in outputs])
        trainer = Trainer(engine, optax.sgd(1.0), lora="mine")
        gradients.append(gradient_of(trainer, forest(389))[1])
        assert shares_the_samplers_weights(trainer)
    assert_close(*gradients)
    for (tokens, logprob), (expected, its_logprob) in zip(*results, strict=True):
        assert tokens == expected and logprob == pytest.approx(its_logprob, abs=1e-4)
