"""Opens the head that a `speculative_config` names, and weighs any drafter against its model."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

from tpullm.base.files import is_present
from tpullm.batch.executor import DraftCosts
from tpullm.config import CacheGroup, EngineConfig, Limits
from tpullm.errors import CheckpointError, ConfigError
from tpullm.executor.build import ModelSetup
from tpullm.executor.executor import JaxExecutor
from tpullm.executor.head_drafter import BlockDrafter, ChainDrafter
from tpullm.executor.programs import Compiler
from tpullm.executor.sizes import modules_in, weight_costs
from tpullm.layers.decoder import Decoder
from tpullm.layers.heads import BlockHead, DraftHead
from tpullm.layers.moe import MixtureOfExperts
from tpullm.models.draft_heads import HEADS
from tpullm.models.registry import Family
from tpullm.weights.config import ModelConfig
from tpullm.weights.hub import locate
from tpullm.weights.layout import CONFIG_FILES
from tpullm.weights.tensors import RandomTensors, StoredTensors
from tpullm.weights.weight_map import WeightMap, load_recorded

_TOKEN_COST_WITH_EXPERTS = 1 / 3
"""Each further token has more experts read."""
_CALLS = 0.02
"""What a pass of a drafter costs besides its weights."""
_SMALLEST_TO_WEIGH = 2**24
_MASK_EMBEDDING = "mask_embedding.pt"


def draft_options(config: EngineConfig) -> EngineConfig:
    """Return the options that an engine's draft model or head is loaded with."""
    assert config.speculation
    num_drafts = config.speculation.num_speculative_tokens
    if config.speculation.quantization != "auto":
        config = replace(config, quantization=config.speculation.quantization)
    config = replace(config, tokenizer=None, revision=None, hf_overrides=None, max_model_len=None)
    config = replace(config, max_loras=0, mm_processor_kwargs=None, speculation=None)
    # A draft model drafts in the decode loop. Its rounding cannot change an output.
    return replace(config, num_scheduler_steps=num_drafts, deterministic=False)


def draft_limits(limits: Limits) -> Limits:
    """Return a drafter's limits. It has a page for each block of the model's first pool."""
    one_pool = replace(limits, groups=(CacheGroup(),), max_loras=0, max_num_seqs=limits.max_rows)
    return one_pool.with_pools([len(limits.pools[0])])


@dataclass(frozen=True)
class HeadCheckpoint:
    folder: Path | None
    """None for random weights."""
    config: EngineConfig
    setup: ModelSetup

    @classmethod
    def open(
        cls, config: EngineConfig, target: ModelSetup, folder: Path | None, model_config: ModelConfig
    ) -> "HeadCheckpoint":
        """`folder` and `model_config` are the model's, since an MTP head is stored with its model."""
        speculation, is_real = config.speculation, config.load_format != "dummy"
        assert speculation
        if speculation.model is not None:
            folder = locate(speculation.model, weights=is_real, files=(*CONFIG_FILES, _MASK_EMBEDDING))
            if is_present(folder / _MASK_EMBEDDING):
                raise CheckpointError(
                    f"{speculation.model} keeps its mask's embedding in {_MASK_EMBEDDING}, a pickle, which "
                    "tpullm never opens; use a head that embeds its mask_token_id"
                )
            model_config = ModelConfig.read(folder)
        family = partial(HEADS[str(speculation.method)], target.shapes, speculation.num_speculative_tokens)
        options = replace(draft_options(config), dtype=target.dtype.name, num_scheduler_steps=1)
        setup = ModelSetup(model_config, options, target.mesh, cast(Family, family), is_draft=True)
        if isinstance(setup.shapes, BlockHead) and not setup.backend.serves("bidirectional"):
            raise ConfigError("a DFlash head needs an attention_backend with the 'bidirectional' extension")
        return cls(folder if is_real else None, config, setup)

    def load(self, target: JaxExecutor, limits: Limits) -> tuple[BlockDrafter | ChainDrafter, WeightMap]:
        setup, speculation = self.setup, self.config.speculation
        assert speculation
        stored = StoredTensors(self.folder) if self.folder else None
        tensors = stored or RandomTensors(self.config.seed or 0, setup.dtype)
        try:
            head, weight_map = load_recorded(partial(setup.model, packed=True), tensors)
        except CheckpointError as error:
            raise ConfigError(f"the {speculation.method} head cannot be loaded: {error}") from None
        if stored and stored.unread:
            raise CheckpointError(
                f"{self.folder} has tensors that no {speculation.method} head has: {stored.unread[:4]}"
            )
        limits = replace(draft_limits(limits), num_states=0)
        kind = BlockDrafter if isinstance(head, BlockHead) else ChainDrafter
        compiler, count = Compiler(setup.mesh, setup.backend), speculation.num_speculative_tokens
        drafter = kind(cast(DraftHead, head), target, setup.pools(limits), compiler, count)
        drafter.reset_pool()
        return drafter, weight_map


def draft_costs(target: ModelSetup, draft: ModelSetup | None) -> DraftCosts:
    model, token_cost = target.shapes, target.backend.tuning.token_cost
    if modules_in(model, MixtureOfExperts):
        token_cost = max(token_cost, _TOKEN_COST_WITH_EXPERTS)
    if draft is None:
        return DraftCosts(token_cost)
    model_bytes, draft_bytes = _bytes_read(target, model), _bytes_read(draft, model)
    if draft_bytes >= model_bytes or model_bytes < _SMALLEST_TO_WEIGH:
        return DraftCosts(token_cost)  # it could never pay, so it is there to be tested
    share, in_one_pass = draft_bytes / model_bytes + _CALLS, isinstance(draft.shapes, BlockHead)
    return DraftCosts(token_cost, share, in_one_pass, reads_prompt=isinstance(draft.shapes, Decoder))


def _bytes_read(setup: ModelSetup, target: Decoder) -> float:
    """Count the bytes of weights that a pass of one token reads."""
    module = cast(Decoder | DraftHead, setup.shapes)
    is_bfloat16 = setup.dtype.name == "bfloat16" and not setup.is_quantized
    share = setup.backend.tuning.bfloat16_share if is_bfloat16 else 1
    if isinstance(module, Decoder):
        lm_head = module.ends.head or module.ends.embedding
    else:
        lm_head = module.lm_head or target.ends.head or target.ends.embedding
    return share * sum(part.bytes_read(1) for part in weight_costs(module.layers, lm_head))
