"""Opens a model by its hub id or folder. Importing this imports JAX."""

import math
import os
import re
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

from jax.sharding import Mesh

from tpullm.base.files import read_json
from tpullm.base.progress import progress
from tpullm.batch.media import ImageProcessor
from tpullm.config import EngineConfig, Limits, ModelShape, ModelVocabulary, Resume
from tpullm.engine.loading.drafts import HeadCheckpoint, draft_costs, draft_limits, draft_options
from tpullm.engine.loading.live_weights import LiveWeights, Origin
from tpullm.engine.loading.lockstep import Lockstep
from tpullm.engine.loading.own_module import MODEL_TYPE, FreshTensors, OwnFamily
from tpullm.engine.model import LoadedModel, Provenance
from tpullm.errors import CheckpointError, ConfigError, RequestError
from tpullm.executor.build import ModelSetup
from tpullm.executor.compile_cache import use_default_cache
from tpullm.executor.devices import choose_devices, mesh_of, on_own_mesh, warn_of_installation
from tpullm.executor.executor import JaxExecutor
from tpullm.executor.instruments import JaxInstruments
from tpullm.executor.memory import LOADING, explaining_memory, free_bytes, total_bytes
from tpullm.layers.decoder import Decoder, VisionDecoder
from tpullm.models.gemma3 import PROJECTION, Gemma3, Gemma3Vision, tower_obstacle
from tpullm.models.gemma4 import PerLayerEnds
from tpullm.models.qwen3_5 import Qwen35Vision
from tpullm.params import SamplingParams
from tpullm.text.grammar.compiler import GrammarCompiler
from tpullm.text.images import load_image_processor
from tpullm.text.tokenizers.tokenizer import Tokenizer, load_tokenizer
from tpullm.weights import layout
from tpullm.weights.config import ModelConfig, warn_of_unused
from tpullm.weights.hub import locate, open_snapshot
from tpullm.weights.pooling import Classifier, Pooling, may_lack_head
from tpullm.weights.saved import check_save, is_saved
from tpullm.weights.saving import CheckpointWriter, saved_config
from tpullm.weights.tensors import RandomTensors, StoredTensors, open_weights
from tpullm.weights.weight_map import WeightMap, load_recorded

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_SNAPSHOT_FOLDER = re.compile(r"/snapshots/([0-9a-f]{40})$")
"""The Hub's cache names a model's folder after its commit."""
_TOWER_TENSORS: dict[type, str] = {Gemma3: PROJECTION, Gemma3Vision: PROJECTION, Qwen35Vision: "visual."}
"""For the families that can run as text, a part of a name that shows that a checkpoint has the tower."""


@on_own_mesh
def load_model(model: str | os.PathLike[str], config: EngineConfig) -> LoadedModel:
    _set_up_jax()
    return _with_draft(_Checkpoint.open(model, config), config)


@on_own_mesh
def load_module(decoder: object, saved: str | os.PathLike[str] | None, config: EngineConfig) -> LoadedModel:
    _set_up_jax()
    return _with_draft(_Checkpoint.of_module(OwnFamily.of(decoder, config), saved, config), config)


def _set_up_jax() -> None:
    warn_of_installation()
    use_default_cache()


@explaining_memory(LOADING)
def _with_draft(target: "_Checkpoint", config: EngineConfig) -> LoadedModel:
    draft: _Checkpoint | HeadCheckpoint | None = None
    if config.speculation and not target.has_head:
        raise ConfigError("this model has no LM head, so it has no use for speculative_config")
    if config.speculation and config.speculation.has_head:
        draft = HeadCheckpoint.open(config, target.setup, target.folder, target.model_config)
    elif config.speculation and config.speculation.model is not None:
        draft = _Checkpoint.open(config.speculation.model, draft_options(config), is_draft=True)
        _check_same_vocabulary(target, draft)
        if draft.setup.layout.states and not target.setup.layout.states:
            raise ConfigError("a draft model with recurrent layers needs a model that has them too")
    hosts = Lockstep() if target.setup.mesh.is_multi_process else None
    meshes = _meshes(config)
    devices = [device for mesh in meshes for device in mesh.local_devices]
    free, total = free_bytes(devices), total_bytes(devices)
    if hosts:
        free, total = hosts.smallest(free), hosts.smallest(total)
    limits = target.setup.fit_pool(free, draft.setup if draft else None, total)
    first, *others = (_load_replica(target, draft, mesh, limits) for mesh in meshes)
    if config.hf_overrides and target.folder:
        warn_of_unused(target.model_config, ModelConfig.read(target.folder), config.hf_overrides)
    return replace(first, observers=(hosts,) if hosts else (), others=tuple(others))


def _load_replica(
    target: "_Checkpoint", draft: "_Checkpoint | HeadCheckpoint | None", mesh: Mesh, limits: Limits
) -> LoadedModel:
    if mesh != target.setup.mesh:
        target = replace(target, setup=target.setup.on(mesh))
        draft = draft and replace(draft, setup=draft.setup.on(mesh))
    loaded = target.load(limits)
    if target.config.speculation:
        loaded = replace(loaded, draft_costs=draft_costs(target.setup, draft.setup if draft else None))
    if draft is None:
        return loaded
    if isinstance(draft, HeadCheckpoint):
        head, weight_map = draft.load(cast(JaxExecutor, loaded.executor), limits)
        cast(LiveWeights, loaded.weights).attach_head(head, draft.setup, weight_map)
        return replace(loaded, head=head)
    # Catching up takes a row's tokens and the one sampled after them.
    catching_up = replace(
        draft_limits(limits),
        max_model_len=min(limits.max_model_len, draft.setup.limits.max_model_len),
        max_num_batched_tokens=limits.max_num_batched_tokens + limits.max_rows,
        num_states=limits.num_states if draft.setup.layout.states else 0,
    )
    return replace(loaded, draft=draft.load(catching_up))


@dataclass(frozen=True)
class _Checkpoint:
    """A checkpoint whose small files have been read and checked."""

    folder: Path | None
    """None for a user's own module with fresh weights."""
    tokenizer_folder: Path | None
    resume: Resume
    config: EngineConfig
    model_config: ModelConfig
    setup: ModelSetup
    tokenizer: Tokenizer | None
    images: ImageProcessor | None
    has_head: bool = True
    name: str | None = None
    """The hub id or the path that the user gave."""

    @classmethod
    def open(
        cls, model: str | os.PathLike[str], config: EngineConfig, *, is_draft: bool = False
    ) -> "_Checkpoint":
        snapshot = open_snapshot(model, config.revision)
        folder = snapshot.fetch(layout.CONFIG_FILES)
        resume = check_save(folder) if is_saved(folder) else Resume()
        model_config = ModelConfig.read(folder, config.hf_overrides, config.language_model_only)
        if model_config.values.get("model_type") == MODEL_TYPE:
            raise CheckpointError(
                f"{model} holds the weights of a module, and not its code; "
                "open it with Engine.from_module(decoder, checkpoint=...)"
            )
        setup_of = partial(ModelSetup, config=config, mesh=_meshes(config)[0], is_draft=is_draft)
        setup = setup_of(model_config)
        has_head, reads_weights = Classifier.of(model_config) is None, config.load_format != "dummy"
        files = [*layout.CONFIG_FILES, *layout.EMBEDDING_FILES, *layout.GENERATION_FILES]
        other_tokenizer = None if config.tokenizer == model else config.tokenizer
        if other_tokenizer is None and not config.skip_tokenizer_init:
            files += layout.TOKENIZER_FILES
        if isinstance(setup.shapes, VisionDecoder):
            files += layout.IMAGE_FILES
        snapshot.fetch(files, weights=reads_weights)
        if reads_weights and _lacks_head(folder, model_config, setup):
            model_config, has_head = model_config.overriding({"tie_word_embeddings": True}), False
            setup = setup_of(model_config)
        if reason := _why_no_images(model_config, setup, folder if reads_weights else None):
            advice = "language_model_only=True asks for that."
            warnings.warn(f"This model will read text only, because {reason}. {advice}", stacklevel=2)
            model_config = model_config.overriding({"vision_config": None})
            setup = setup_of(model_config)
        tokenizer_folder, tokenizer = folder, None
        if not config.skip_tokenizer_init:
            if other_tokenizer is not None:
                tokenizer_folder = locate(other_tokenizer, weights=False, files=layout.TOKENIZER_FILES)
            tokenizer = load_tokenizer(tokenizer_folder)
        images = None
        if isinstance(setup.shapes, VisionDecoder):
            images = load_image_processor(folder, model_config, tokenizer, config.mm_processor_kwargs)
        if config.mm_processor_kwargs and images is None:
            raise ConfigError("mm_processor_kwargs was given, and this model reads text only")
        name = os.fspath(model)
        return cls(
            folder, tokenizer_folder, resume, config, model_config, setup, tokenizer, images, has_head, name
        )

    @classmethod
    def of_module(
        cls, family: OwnFamily, saved: str | os.PathLike[str] | None, config: EngineConfig
    ) -> "_Checkpoint":
        folder = None if saved is None else locate(Path(saved))
        resume = check_save(folder) if folder and is_saved(folder) else Resume()
        model_config = ModelConfig.read(folder) if folder else ModelConfig({"model_type": MODEL_TYPE})
        model_config.require("model_type", MODEL_TYPE)
        setup = ModelSetup(model_config, config, _meshes(config)[0], family)
        has_tokenizer = folder and layout.files_among(os.listdir(folder), layout.TOKENIZER_FILES)
        tokenizer_folder, tokenizer = folder if has_tokenizer else None, None
        if config.tokenizer is not None:
            tokenizer_folder = locate(config.tokenizer, weights=False, files=layout.TOKENIZER_FILES)
        if tokenizer_folder and not config.skip_tokenizer_init:
            tokenizer = load_tokenizer(tokenizer_folder)
        return cls(folder, tokenizer_folder, resume, config, model_config, setup, tokenizer, None)

    def load(self, limits: Limits) -> LoadedModel:
        path = self.folder and self.folder / "generation_config.json"
        generation = ModelConfig.read_optional(path) if path else ModelConfig({})
        vocabulary, defaults = self._vocabulary(generation), _default_params(generation)
        if self.images:
            limits = limits.with_room_to_encode(self.images.max_tokens)
        model, weight_map = self._weights()
        executor = self.setup.executor(model, limits, vocabulary.num_tokens)
        executor.reset_pool()
        grammars = None
        if self.tokenizer and vocabulary.eos_token_ids:
            grammars = GrammarCompiler(self.tokenizer, vocabulary.size, vocabulary.eos_token_ids).compile
        origin = Origin(self.name, self.model_config, self.has_head)
        return LoadedModel(
            executor,
            replace(limits, token_sizes=tuple(executor.token_sizes)),
            vocabulary,
            self.tokenizer,
            grammars,
            defaults,
            shape=ModelShape(len(model.layers), model.hidden_size, isinstance(model.ends, PerLayerEnds)),
            images=self.images,
            site_tracer=executor.site_tracer,
            fixed_programs=self.setup.backend.tuning.fixed_shapes,
            weights=LiveWeights(executor, self.setup, weight_map, self._writer(), origin),
            kernels=self.setup.backend.name,
            resume=self.resume,
            instruments=JaxInstruments(),
            pooling=Pooling.read(self.folder, self.tokenizer_folder, self.model_config, model.hidden_size),
            has_head=self.has_head,
            provenance=self._provenance(),
        )

    def _provenance(self) -> Provenance:
        in_hub_cache = self.folder and _SNAPSHOT_FOLDER.search(self.folder.as_posix())
        return Provenance(
            self.name,
            in_hub_cache[1] if in_hub_cache else None,
            dict(self.model_config.values.items()),
            self.setup.dtype.name,
            tuple(f"{device.platform}:{device.id}" for device in self.setup.mesh.devices.flat),
        )

    def _weights(self) -> tuple[Decoder, WeightMap]:
        load, seed = partial(load_recorded, partial(self.setup.model, packed=True)), self.config.seed or 0
        if self.config.load_format == "dummy":
            return load(RandomTensors(seed, self.setup.dtype))
        if self.folder is None:
            model, weight_map = load(FreshTensors(seed))
            if weight_map.dropped:  # it could not be saved, which is better known before training
                name = weight_map.dropped[0]
                raise ConfigError(
                    f"{name!r} is read from the loader, but the Decoder does not hold it as it came"
                )
            return model, weight_map
        tensors = StoredTensors(self.folder)
        with progress("Loading", len(tensors.unread), "tensor") as bar:
            tensors.on_read = bar.update
            model, weight_map = load(tensors)
        if unread := tensors.unread:
            problem = f"{self.folder} has {len(unread)} tensors that its config does not use: {unread[:4]}"
            if not self.config.hf_overrides:
                raise CheckpointError(problem)
            warnings.warn(f"With these hf_overrides, {problem}", stacklevel=2)
        return model, weight_map

    def _writer(self) -> CheckpointWriter:
        stored = read_json(self.folder / "config.json") if self.folder else {"model_type": MODEL_TYPE}
        config = saved_config(stored, self.config.hf_overrides or {}, self.setup.dtype.name)
        return CheckpointWriter(self.folder, self.tokenizer_folder, config)

    def _vocabulary(self, generation: ModelConfig) -> ModelVocabulary:
        size, tokenizer = self.setup.shapes.vocab_size, self.tokenizer
        num_valid_ids = min(size, tokenizer.vocab_size) if tokenizer else size
        main = [tokenizer.eos_token_id] if tokenizer and tokenizer.eos_token_id is not None else []
        eos_ids = dict.fromkeys(
            [*main, *generation.token_ids("eos_token_id"), *self.model_config.token_ids("eos_token_id")]
        )
        return ModelVocabulary(size, num_valid_ids, tuple(id_ for id_ in eos_ids if id_ < num_valid_ids))


def _lacks_head(folder: Path, model_config: ModelConfig, setup: ModelSetup) -> bool:
    """Tell whether the LM head is missing. The embedding then stands in, and nothing may read logits."""
    if setup.shapes.ends.head is None or not may_lack_head(folder, model_config):
        return False
    return not any("lm_head." in name or "embed_out." in name for name in open_weights(folder).names)


def _why_no_images(model_config: ModelConfig, setup: ModelSetup, weights: Path | None) -> str | None:
    """Return why Gemma 3 or Qwen3.5 must run without its tower, if it must. Dummy `weights` are None."""
    family = type(setup.shapes)
    if family not in _TOWER_TENSORS or "vision_config" not in model_config:
        return None
    if family is Gemma3:
        return tower_obstacle(model_config, setup.mesh.size)
    if family is Gemma3Vision and not setup.backend.serves("bidirectional"):
        return f"{type(setup.backend.attention).__name__} does not list 'bidirectional' among its extensions"
    if weights and not any(_TOWER_TENSORS[family] in name for name in open_weights(weights).names):
        return "the checkpoint has no tower"
    return None


def _meshes(config: EngineConfig) -> list[Mesh]:
    """Return a mesh for each replica."""
    size = config.tensor_parallel_size
    devices = choose_devices(size, config.devices, config.data_parallel_size)
    return [mesh_of(devices[start : start + size]) for start in range(0, len(devices), size)]


def _default_params(generation: ModelConfig) -> SamplingParams:
    settings = {name: generation.values[name] for name in _SAMPLING_DEFAULTS if name in generation}
    if not generation.flag("do_sample", True):
        settings["temperature"] = 0
    if suppressed := generation.token_ids("suppress_tokens"):
        settings["logit_bias"] = dict.fromkeys(suppressed, -math.inf)
    try:
        return SamplingParams(max_tokens=None, **settings)  # type: ignore[arg-type]
    except RequestError as error:
        raise CheckpointError(f"in generation_config.json, {error}") from None


def _check_same_vocabulary(target: _Checkpoint, draft: _Checkpoint) -> None:
    ours, theirs = target.setup.shapes.vocab_size, draft.setup.shapes.vocab_size
    difference = None
    if ours != theirs:
        difference = f"it has {theirs} tokens, not {ours}"
    elif target.tokenizer and draft.tokenizer:
        spell, draft_spell = target.tokenizer.token_bytes, draft.tokenizer.token_bytes
        differing = (i for i in range(ours) if spell(i) != draft_spell(i))
        difference = next((f"its token {i} is {draft_spell(i)!r}, not {spell(i)!r}" for i in differing), None)
    if difference:
        raise ConfigError(f"the draft model must have the same vocabulary as the model, but {difference}")
