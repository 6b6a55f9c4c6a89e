"""From config.json to facts, without any weights."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ktctl.findings import BadInputError, KtctlError
from ktctl.model.attention import compress_ratio, describe_layer, index_pool, read_delta_net, read_heads
from ktctl.model.config_reader import ConfigReader
from ktctl.model.facts import ModelFacts, Parameters, Source
from ktctl.model.families import find_text_family
from ktctl.model.family import Family
from ktctl.model.precision import float_precision, read_precisions
from ktctl.model.rope import rope_section, rope_type, trained_context
from ktctl.model.rules import BAD_CONFIG, DENSE_MODEL, UNKNOWN_SHAPE
from ktctl.model.streams import ngram_parameters, norm_parameters, read_ngrams, residual_streams
from ktctl.units import MIB, format_bytes

MAX_JSON_BYTES = 256 * MIB  # an index of a million tensors takes about 100 MiB
MAX_LAYERS = 4096

_EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_TOP_K_KEYS = (
    "num_experts_per_tok",
    "experts_per_token",
    "num_experts_per_token",
    "top_k_experts",
    "moe_topk",
    "moe_k",
)
# Of families whose layers are not one attention and one MLP: Nemotron-H, LongCat, DBRX, Step.
_FOREIGN_KEYS = ("mlp_hidden_act", "zero_expert_num", "ffn_config", "moe_layers_enum")
# Settings for loading, generating or training, which would make transformers do more than one plain pass.
_NOT_FOR_TRANSFORMERS = (
    "auto_map",
    "dtype",
    "model_type",
    "output_router_logits",
    "quantization_config",
    "torch_dtype",
)
_INDEX_TOP_K = 2048
_GATED_SHARED_EXPERT = "shared_expert_intermediate_size"


def read_json(path: Path) -> dict[str, Any]:
    """A model's config, index or other JSON object."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {format_bytes(MAX_JSON_BYTES)}")
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise BadInputError(BAD_CONFIG.finding(f"{path} cannot be read: {reason}.")) from error
    return document


def read_facts(folder: Path) -> ModelFacts:
    """What the config.json in `folder` says, with no look at any other file."""
    return facts_from_config(read_json(folder / "config.json"), Source(str(folder), folder))


def facts_from_config(
    document: Mapping[str, Any], source: Source | None = None, *, dense: bool = False
) -> ModelFacts:
    """`dense` accepts a config of one expert: see `ModelFacts.is_dense`."""
    source = source or Source()
    top = ConfigReader(document, source.name)
    stated, family = _language_model(top), family_of_config(document)
    config = ConfigReader({**family.layer_defaults, **stated.values}, source.name)
    is_moe = _moe_layers(config, top.text("model_type") or "unnamed", dense)
    num_experts = config.size(*_EXPERT_COUNT_KEYS)
    experts_per_token = config.size(*_TOP_K_KEYS)
    if experts_per_token > num_experts:
        raise config.error(f"routes each token to {experts_per_token} of only {num_experts} experts")

    heads = read_heads(config)
    described = [describe_layer(config, family, heads, index, moe) for index, moe in enumerate(is_moe)]
    parameters = _count_parameters(config, family, is_moe, [count for _, count in described])
    expert_precision, dense_precision = read_precisions(config)
    stored_bits = (
        (parameters.routed_experts + parameters.unserved) * expert_precision.bits
        + parameters.dense_layers * dense_precision.bits
        + (parameters.embeddings + parameters.head) * float_precision(config).bits
    )
    ngram_bytes = parameters.ngram_tables * (
        1 if expert_precision.is_fp8 else round(float_precision(config).bits / 8)
    )
    ratios = (compress_ratio(config, index) for index in range(len(is_moe)))
    is_recurrent = any(layer.state_bytes for layer, _ in described)
    return ModelFacts(
        model_type=top.text("model_type"),
        text_model_type=config.text("model_type"),
        architecture=_architecture(top),
        hidden_size=config.size("hidden_size"),
        vocab_size=config.size("vocab_size"),
        max_context=_max_context(config),
        layers=tuple(layer for layer, _ in described),
        num_heads=heads.queries,
        num_kv_heads=heads.keys,
        head_dim=heads.dim,
        value_head_dim=heads.value_dim,
        num_experts=num_experts,
        experts_per_token=experts_per_token,
        expert_width=_expert_width(config),
        shared_width=_shared_width(config, family),
        dense_width=0 if all(is_moe) else _dense_width(config),
        parameters=parameters,
        expert_precision=expert_precision,
        dense_precision=dense_precision,
        checkpoint_bytes=round(stored_bits / 8) + ngram_bytes,
        latent=heads.latent,
        global_head_dim=config.count("global_head_dim"),
        index_head_dim=config.count("index_head_dim", "indexer_head_dim"),
        index_heads=config.count("index_n_heads", "indexer_n_heads"),
        index_top_k=config.count("index_topk", "indexer_budget", default=_INDEX_TOP_K),
        index_pool=index_pool(config),
        compress_ratios=tuple(ratio for ratio in ratios if ratio is not None),
        delta_net=read_delta_net(config) if is_recurrent else None,
        residual_streams=residual_streams(config),
        stream_rank=config.count("hc_lowrank"),
        ngrams=read_ngrams(config),
        ngram_bytes=ngram_bytes,
        announces_mtp=_mtp_layers(config, family) > 0,
        chunked_attention=config.flag("attention_chunk_size"),
        hidden_act=config.text("hidden_act", "hidden_activation") or "silu",
        rope_type=rope_type(config),
        has_remote_code=config.flag("auto_map"),
        source=source,
        config=stated.values,
    )


def family_of_config(document: Mapping[str, Any]) -> Family:
    """The language model's."""
    top = ConfigReader(document, "")
    return find_text_family(_language_model(top).text("model_type"), _architecture(top))


def transformers_config(facts: ModelFacts) -> dict[str, Any]:
    """The arguments of the language model's config class."""
    config = {key: value for key, value in facts.config.items() if key not in _NOT_FOR_TRANSFORMERS}
    if rotary_dim := config.get("rotary_dim"):  # MiniMax-M2's key, which transformers 5.17 overlooks
        config.setdefault("partial_rotary_factor", rotary_dim / facts.head_dim)
    return copy.deepcopy(config)


def _architecture(top: ConfigReader) -> str:
    return str(next(iter(top.items("architectures")), ""))


def _language_model(top: ConfigReader) -> ConfigReader:
    nested = top.section("text_config", "llm_config", "language_config").values
    stated = {key: value for key, value in nested.items() if value is not None or key not in top.values}
    outer = {key: value for key, value in top.values.items() if value is not nested}
    return ConfigReader({**outer, **stated}, top.origin)


def _moe_layers(config: ConfigReader, model_type: str, dense: bool) -> list[bool]:
    """Whether each layer has routed experts. Refuses a model with none."""
    num_experts = config.count(*_EXPERT_COUNT_KEYS) if config.flag("is_moe", default=True) else 0
    if (num_experts or config.flag("ffn_config")) and any(key in config.values for key in _FOREIGN_KEYS):
        message = f"{config.origin} is a {model_type} model, whose layers ktctl cannot size."
        raise KtctlError(UNKNOWN_SHAPE.finding(message))
    num_layers = config.size("num_hidden_layers") if num_experts > 1 or dense else 0
    if num_layers > MAX_LAYERS:
        raise config.error(f"has {num_layers} layers; the limit is {MAX_LAYERS}")
    is_moe = [_is_moe(config, index) for index in range(num_layers)]
    if not any(is_moe):
        raise KtctlError(
            DENSE_MODEL.finding(f"{config.origin} is a dense model ({model_type}): it has no experts.")
        )
    return is_moe


def _is_moe(config: ConfigReader, index: int) -> bool:
    if kind := config.at_layer("mlp_layer_types", index):
        return bool(kind != "dense")
    if (flag := config.at_layer("moe_layer_freq", index)) is not None:
        return bool(flag)
    if listed := config.items("moe_layers"):
        return index in listed
    frequency = 1 if config.items("moe_layer_freq") else config.count("moe_layer_freq", default=1)
    return (
        index >= config.count("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
        and index not in config.items("mlp_only_layers")
        and index % frequency == 0
        and (index + 1) % config.count("decoder_sparse_step", "interleave_moe_layer_step", default=1) == 0
        and index % config.count("expert_layer_period", default=1) == config.count("expert_layer_offset")
    )


def _expert_width(config: ConfigReader) -> int:
    return config.size("moe_intermediate_size", "intermediate_size")


def _dense_width(config: ConfigReader) -> int:
    return config.count("intermediate_size_mlp") or config.size("intermediate_size")


def _shared_width(config: ConfigReader, family: Family) -> int:
    if family.parallel_mlp and config.flag("moe_intermediate_size"):  # a dense Gemma has only the one
        return _dense_width(config)
    count = config.count(
        "n_shared_experts",
        "num_shared_experts",
        "moe_num_shared_experts",
        "num_shared_expert",
        default=family.shared_experts,
    )
    return config.count(
        _GATED_SHARED_EXPERT, "shared_intermediate_size", default=count * _expert_width(config)
    )


def _max_context(config: ConfigReader) -> int:
    """A YaRN section that a user added stretches the context without changing the stated maximum."""
    rope = rope_section(config)
    stated = config.size("max_position_embeddings", "model_max_length", "max_seq_len")
    factor = rope.values.get("factor")
    if rope_type(config) == "yarn" and isinstance(factor, int | float) and 1 < factor < 1 << 16:
        return max(stated, int(factor * trained_context(config, stated)))
    return stated


def _count_parameters(
    config: ConfigReader, family: Family, is_moe: list[bool], attention: list[int]
) -> Parameters:
    hidden, experts, width = (
        config.size("hidden_size"),
        config.size(*_EXPERT_COUNT_KEYS),
        _expert_width(config),
    )
    routed = experts * (3 * hidden * width + (2 * width + hidden if family.biases else 0))
    shared = 3 * hidden * _shared_width(config, family) + (
        hidden if config.count(_GATED_SHARED_EXPERT) else 0
    )
    router_bias = family.biases or config.text("topk_method") == "noaux_tc" or config.flag("use_routing_bias")
    router = experts * (hidden + router_bias)
    # Gemma 4 also has a norm after attention, four more around its MLPs, and scales in its router.
    norms = 2 * norm_parameters(config) + family.parallel_mlp * (6 * hidden + experts + 1)
    ngram_layers, ngram_tables = ngram_parameters(config)
    moe_layers, dense_layers = sum(is_moe), is_moe.count(False)
    dense_mlps = dense_layers and dense_layers * 3 * hidden * _dense_width(config)
    embeddings = hidden * config.size("vocab_size")

    mtp_layer = routed + shared + router + norms + attention[-1] + hidden * (2 * hidden + 3)
    mtp_layer += 2 * embeddings if family.mtp_embeddings else 0
    return Parameters(
        routed_experts=moe_layers * routed,
        shared_experts=moe_layers * shared,
        attention=sum(attention),
        other_dense=moe_layers * router
        + dense_mlps
        + len(is_moe) * norms
        + norm_parameters(config, final=True)
        + ngram_layers,
        embeddings=embeddings,
        head=0 if config.flag("tie_word_embeddings") else embeddings,
        unserved=_mtp_layers(config, family) * mtp_layer + _vision_parameters(config),
        ngram_tables=ngram_tables,
    )


def _mtp_layers(config: ConfigReader, family: Family) -> int:
    """MiniMax-M2 announces three under a key of its own (`num_mtp_modules`), and stores none."""
    return config.count("num_nextn_predict_layers", "mtp_num_hidden_layers", default=family.mtp_layers)


def _vision_parameters(config: ConfigReader) -> int:
    """The blocks of a plain vision transformer; headers give the exact count."""
    vision = config.section("vision_config")
    hidden = vision.count("hidden_size", "vt_hidden_size")
    width = vision.count("intermediate_size", "vt_intermediate_size")
    return (
        vision.count("depth", "num_hidden_layers", "vt_num_hidden_layers") * hidden * (4 * hidden + 2 * width)
    )
