"""Compares an engine with transformers. This needs PyTorch, which nothing else in tpullm imports."""

import os
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from tpullm.engine.engine import Engine
from tpullm.outputs import Logprobs
from tpullm.params import SamplingParams
from tpullm.testing.solo import TOLERANCE

Folder = str | os.PathLike[str]

_NEW_TOKENS = 6
_PARAMS = SamplingParams(
    temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True, logprobs=5, prompt_logprobs=5, detokenize=False
)
_DEFAULTS = {"dtype": "float32", "skip_tokenizer_init": True, "max_num_batched_tokens": 8, "max_num_seqs": 2}


def check_parity(
    folder: Folder,
    *,
    reference: Folder | None = None,
    prompt_lengths: Sequence[int] = (29, 16),
    **engine_options: object,
) -> float:
    """Return the largest difference from transformers' float32 logprobs, or raise AssertionError past 1e-3.

    Random prompts are prefilled together in chunks and then decoded. At each position, the actual token
    and the likeliest five are compared. transformers reads `reference` if that is given, such as a
    dequantized copy. To test a window or a chunk, a prompt must be longer than it is.
    """
    import torch
    from transformers import AutoModelForCausalLM

    oracle = AutoModelForCausalLM.from_pretrained(
        reference or folder, dtype=torch.float32, attn_implementation="eager", use_safetensors=True
    )
    rng, vocab_size = np.random.default_rng(0), oracle.config.get_text_config().vocab_size
    prompts = [rng.integers(vocab_size, size=length).tolist() for length in prompt_lengths]
    options = {**_DEFAULTS, "max_model_len": max(prompt_lengths) + _NEW_TOKENS, **engine_options}
    with Engine(folder, **options) as engine:  # type: ignore[arg-type]
        outputs = engine.generate([{"prompt_token_ids": ids} for ids in prompts], _PARAMS, use_tqdm=False)
    worst = 0.0
    for prompt, output in zip(prompts, outputs, strict=True):
        sample = output.outputs[0]
        if sample.error or output.prompt_logprobs is None or sample.logprobs is None:
            raise AssertionError(f"the engine failed on a prompt of {len(prompt)} tokens: {sample.error}")
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + sample.token_ids]), use_cache=False).logits[0, :-1]
        entries = [*output.prompt_logprobs[1:], *sample.logprobs]
        worst = max(worst, _compare(entries, logits.log_softmax(-1).numpy()))
    return worst


def _compare(entries: Sequence[Logprobs | None], expected: Float[np.ndarray, "positions vocab"]) -> float:
    worst = 0.0
    for position, (entry, row) in enumerate(zip(entries, expected, strict=True), 1):
        assert entry is not None
        for token, ours in entry.items():
            difference = abs(ours.logprob - float(row[token]))
            if not difference <= TOLERANCE:
                raise AssertionError(
                    f"logprobs first differ at position {position}: token {token} has {ours.logprob:.5f} "
                    f"here and {row[token]:.5f} in transformers"
                )
            worst = max(worst, difference)
    return worst
