"""Opens a model by its hub id or folder. Importing this imports JAX."""

import os
import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from tpullm.checkpoints.config import ModelConfig
from tpullm.checkpoints.hub import locate
from tpullm.checkpoints.saved import check_save, is_saved
from tpullm.checkpoints.tensors import RandomTensors, StoredTensors
from tpullm.config import EngineConfig, Limits, ModelShape, ModelVocabulary, Resume
from tpullm.errors import CheckpointError, ConfigError, RequestError
from tpullm.inputs.image_processors import load_image_processor
from tpullm.inputs.tokenizer import Tokenizer, load_tokenizer
from tpullm.layers.decoder import Decoder, VisionDecoder
from tpullm.live_weights import LiveWeights
from tpullm.lockstep import Lockstep
from tpullm.media import ImageProcessor
from tpullm.model_source import LoadedModel
from tpullm.params import SamplingParams
from tpullm.progress import progress
from tpullm.runtime.build import Blueprint
from tpullm.runtime.instruments import JaxInstruments
from tpullm.runtime.platform import choose_devices, free_bytes
from tpullm.sampling.grammar import GrammarCompiler
from tpullm.training.saving import Saver

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def load_model(model: str | os.PathLike[str], config: EngineConfig) -> LoadedModel:
    target = _Checkpoint.open(model, config)
    draft = None
    if config.speculation and config.speculation.model is not None:
        own = replace(config, tokenizer=None, revision=None, hf_overrides=None, max_model_len=None)
        own = replace(own, max_loras=0, mm_processor_kwargs=None)
        draft = _Checkpoint.open(config.speculation.model, own)
        _check_same_vocabulary(target, draft)
    hosts = Lockstep() if target.blueprint.mesh.is_multi_process else None
    free = free_bytes(target.blueprint.mesh.local_devices)
    limits = target.blueprint.fit_pool(
        hosts.smallest(free) if hosts else free, draft.blueprint if draft else None
    )
    loaded = replace(target.load(limits), observers=(hosts,) if hosts else ())
    if draft is None:
        return loaded
    # Catching up takes a row's tokens and the one sampled after them.
    draft_limits = replace(
        limits,
        max_model_len=min(limits.max_model_len, draft.blueprint.limits.max_model_len),
        max_num_batched_tokens=limits.max_num_batched_tokens + limits.max_rows,
        max_num_seqs=limits.max_rows,
        max_loras=0,
    )
    return replace(loaded, draft=draft.load(draft_limits))


@dataclass(frozen=True)
class _Checkpoint:
    """A checkpoint whose small files have been read and checked."""

    folder: Path
    tokenizer_folder: Path
    resume: Resume
    config: EngineConfig
    model_config: ModelConfig
    blueprint: Blueprint
    tokenizer: Tokenizer | None
    images: ImageProcessor | None

    @classmethod
    def open(cls, model: str | os.PathLike[str], config: EngineConfig) -> "_Checkpoint":
        folder = locate(model, config.revision, weights=False)
        resume = check_save(folder) if is_saved(folder) else Resume()
        model_config = ModelConfig.read(folder, config.hf_overrides)
        blueprint = Blueprint(model_config, config, choose_devices(config.tensor_parallel_size))
        if config.load_format != "dummy":
            folder = locate(model, config.revision)
        tokenizer_folder, tokenizer = folder, None
        if not config.skip_tokenizer_init:
            if config.tokenizer is not None:
                tokenizer_folder = locate(config.tokenizer, weights=False)
            tokenizer = load_tokenizer(tokenizer_folder)
        images = None
        if isinstance(blueprint.shapes, VisionDecoder):
            images = load_image_processor(folder, model_config, tokenizer, config.mm_processor_kwargs)
        if config.mm_processor_kwargs and images is None:
            raise ConfigError("mm_processor_kwargs was given, and this model reads text only")
        return cls(folder, tokenizer_folder, resume, config, model_config, blueprint, tokenizer, images)

    def load(self, limits: Limits) -> LoadedModel:
        generation = ModelConfig.read_generation(self.folder)
        vocabulary, defaults = self._vocabulary(generation), _default_params(generation)
        if self.images:
            limits = limits.with_room_to_encode(self.images.max_tokens)
        model, names = self._weights()
        executor = self.blueprint.executor(model, limits, vocabulary.num_tokens)
        executor.reset_pool()
        grammars = None
        if self.tokenizer and vocabulary.eos_token_ids:
            grammars = GrammarCompiler(self.tokenizer, vocabulary.size, vocabulary.eos_token_ids).compile
        return LoadedModel(
            executor,
            replace(limits, token_sizes=tuple(executor.token_sizes)),
            vocabulary,
            self.tokenizer,
            grammars,
            defaults,
            shape=ModelShape(len(executor.model.layers), executor.model.hidden_size),
            images=self.images,
            weights=LiveWeights(executor, self.blueprint.mesh),
            saver=Saver(self.folder, self.tokenizer_folder, self.config, self.blueprint, names),
            resume=self.resume,
            instruments=JaxInstruments(),
        )

    def _weights(self) -> tuple[Decoder, Collection[str]]:
        """The model, and the names of the stored tensors."""
        if self.config.load_format == "dummy":
            return self.blueprint.model(RandomTensors(self.config.seed or 0, self.blueprint.dtype)), ()
        tensors = StoredTensors(self.folder)
        with progress("Loading", len(tensors.unread), "tensor") as bar:
            tensors.on_read = bar.update
            model = self.blueprint.model(tensors)
        if unread := tensors.unread:
            problem = f"{self.folder} has {len(unread)} tensors that its config does not use: {unread[:4]}"
            if not self.config.hf_overrides:
                raise CheckpointError(problem)
            warnings.warn(f"With these hf_overrides, {problem}", stacklevel=2)
        return model, tensors.names

    def _vocabulary(self, generation: ModelConfig) -> ModelVocabulary:
        size, tokenizer = self.blueprint.shapes.vocab_size, self.tokenizer
        num_tokens = min(size, tokenizer.vocab_size) if tokenizer else size
        main = [tokenizer.eos_token_id] if tokenizer and tokenizer.eos_token_id is not None else []
        eos_ids = dict.fromkeys(
            [*main, *generation.token_ids("eos_token_id"), *self.model_config.token_ids("eos_token_id")]
        )
        return ModelVocabulary(size, num_tokens, tuple(id_ for id_ in eos_ids if id_ < num_tokens))


def _default_params(generation: ModelConfig) -> SamplingParams:
    settings = {name: generation.values[name] for name in _SAMPLING_DEFAULTS if name in generation}
    if not generation.flag("do_sample", True):
        settings["temperature"] = 0
    try:
        return SamplingParams(max_tokens=None, **settings)  # type: ignore[arg-type]
    except RequestError as error:
        raise CheckpointError(f"in generation_config.json, {error}") from None


def _check_same_vocabulary(target: _Checkpoint, draft: _Checkpoint) -> None:
    ours, theirs = target.blueprint.shapes.vocab_size, draft.blueprint.shapes.vocab_size
    difference = None
    if ours != theirs:
        difference = f"it has {theirs} tokens, not {ours}"
    elif target.tokenizer and draft.tokenizer:
        spell, draft_spell = target.tokenizer.token_bytes, draft.tokenizer.token_bytes
        differing = (i for i in range(ours) if spell(i) != draft_spell(i))
        difference = next((f"its token {i} is {draft_spell(i)!r}, not {spell(i)!r}" for i in differing), None)
    if difference:
        raise ConfigError(f"the draft model must have the same vocabulary as the model, but {difference}")
