"""Where a GGUF keeps the tensor of each role. `tensor_names` lists the roles that checkpoints have too."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from ktctl.findings import KtctlError
from ktctl.model.attention import Heads, global_heads, read_heads
from ktctl.model.config_reader import ConfigReader
from ktctl.model.decoder import decoder_config
from ktctl.model.facts import Attention, GgufTensor, ModelFacts
from ktctl.model.gguf_header import block_of
from ktctl.model.reading import damaged
from ktctl.model.rules import MISSING_FILE

Shape = tuple[int, ...]  # outermost first, as numpy has it

# Relative to the block, and without `.weight` or `.bias`.
_NAMES = {
    "embeddings": ("token_embd",),
    "final_norm": ("output_norm",),
    "head": ("output",),
    "attention_norm": ("attn_norm",),
    "mlp_norm": ("post_attention_norm", "ffn_norm"),
    "query": ("attn_q",),
    "key": ("attn_k",),
    "value": ("attn_v",),
    "output": ("attn_output",),
    "query_norm": ("attn_q_norm",),
    "key_norm": ("attn_k_norm",),
    "sinks": ("attn_sinks",),
    "query_a": ("attn_q_a",),
    "query_a_norm": ("attn_q_a_norm",),
    "query_b": ("attn_q_b",),
    "kv_a": ("attn_kv_a_mqa",),
    "kv_a_norm": ("attn_kv_a_norm",),
    "kv_b": ("attn_kv_b",),
    "key_b": ("attn_k_b",),
    "value_b": ("attn_v_b",),
    "indexer_query_b": ("indexer.attn_q_b",),
    "indexer_key": ("indexer.attn_k",),
    "indexer_key_norm": ("indexer.k_norm",),
    "indexer_weights": ("indexer.proj",),
    "indexer_query": ("indexer.q_proj",),
    "indexer_pooled": ("indexer.k_proj",),
    "indexer_query_norm": ("indexer.q_norm",),
    "indexer_pooled_norm": ("indexer.k_norm",),
    **{
        f"{role}_mix_{part}": (f"{stem}_{part}",)
        for role, stem in (
            ("attention", "hc_attn"),
            ("mlp", "hc_ffn"),
            ("final", "output_hc"),
            ("mtp_final", "nextn.hc_head"),
        )
        for part in ("norm", "down", "up", "inject")
    },
    **{f"ngram_{part}": (f"ple_{part}",) for part in ("key", "value")},
    **{f"ngram_{part}_norm": (f"ple_norm_{part}",) for part in ("key", "query", "conv")},
    "ngram_conv": ("ple_conv1d",),
    "ngram_table": ("per_layer_token_embd",),
    "dense_input_norm": ("ffn_norm",),
    "dense_output_norm": ("post_ffw_norm_1",),
    "routed_input_norm": ("pre_ffw_norm_2",),
    "routed_output_norm": ("post_ffw_norm_2",),
    "mlp_output_norm": ("post_ffw_norm",),
    "router_input_scale": ("ffn_gate_inp.scale",),
    "router_output_scale": ("ffn_down_exps.scale",),
    "layer_scale": ("layer_output_scale",),
    "rope_divisors": ("rope_freqs",),
    "delta_qkvz": ("ssm_in",),
    "delta_ba": ("ssm_ba",),
    "delta_qkv": ("attn_qkv",),
    "delta_z": ("attn_gate",),
    "delta_b": ("ssm_beta",),
    "delta_a": ("ssm_alpha",),
    "delta_conv": ("ssm_conv1d",),
    "delta_a_log": ("ssm_a",),
    "delta_dt_bias": ("ssm_dt.bias",),
    "delta_norm": ("ssm_norm",),
    "delta_output": ("ssm_out",),
    "mtp_embedding_norm": ("nextn.enorm",),
    "mtp_hidden_norm": ("nextn.hnorm",),
    "mtp_projection": ("nextn.eh_proj",),
    "mtp_final_norm": ("nextn.shared_head_norm",),
    "router": ("ffn_gate_inp",),
    "router_correction": ("exp_probs_b.bias",),
    "shared_router": ("ffn_gate_inp_shexp",),
    **{part: (f"ffn_{part}",) for part in ("gate", "up", "down")},
    **{f"shared_{part}": (f"ffn_{part}_shexp",) for part in ("gate", "up", "down")},
    **{f"expert_{part}": (f"ffn_{part}_exps",) for part in ("gate", "up", "down")},
}
# Matrices that may be stored one under another.
_FUSED = {
    "attn_qkv": ("query", "key", "value"),
    "attn_qkv_gate": ("delta_qkv", "delta_z"),
    "ssm_beta_alpha": ("delta_b", "delta_a"),
    "hc_attn_down_inject": ("attention_mix_down", "attention_mix_inject"),
    "hc_ffn_down_inject": ("mlp_mix_down", "mlp_mix_inject"),
    "ffn_gate_up_exps": ("expert_gate", "expert_up"),
}
_BIASED = ("query", "key", "value", "output", "router", "indexer_key_norm")
_EXPERT_ROLES = ("expert_gate", "expert_up", "expert_down")


class GgufSlice(NamedTuple):
    """A stored tensor, or a run of rows of each matrix in it."""

    name: str
    type: str
    shape: Shape
    first: int = 0
    scale: str | None = None  # the tensor of NVFP4's global scales, one for each matrix


@lru_cache(maxsize=8)
def find_roles(model: ModelFacts) -> dict[int | None, dict[str, GgufSlice]]:
    """By layer, with None for what is outside the layers. Refuses a tensor that is missing or misshapen."""
    return {layer: dict(_find_layer(model, layer)) for layer in (None, *range(model.num_layers))}


def tensors_without_role(model: ModelFacts) -> list[str]:
    """Those that the model computes with, and that no runner would read."""
    slices = (each for roles in find_roles(model).values() for each in roles.values())
    read = {name for each in slices for name in (each.name, each.scale)}
    return [
        name
        for name in _tensors(model)
        # Activations are not rounded to 4 bits here, so their scales are not needed.
        if name not in read and block_of(name)[0] in (None, *range(model.num_layers))
        if not name.endswith(".input_scale")
    ]


def _tensors(model: ModelFacts) -> Mapping[str, GgufTensor]:
    contents = model.gguf[0].contents
    return contents.tensors if contents else {}


def _find_layer(model: ModelFacts, layer: int | None) -> Iterator[tuple[str, GgufSlice]]:
    tensors, prefix = _tensors(model), "" if layer is None else f"blk.{layer}."
    if named := model.family.gguf and model.family.gguf.names:
        shapes = _shapes_beside_names(model, layer)
        for stored, name in named.items():
            if tensor := tensors.get(prefix + stored):
                yield name, GgufSlice(prefix + stored, tensor.type, tensor.shape[2::-1])
    else:
        shapes = _outer_shapes(model) if layer is None else _layer_shapes(model, layer)

    def find(role: str, ending: str) -> GgufSlice | None:
        stems: dict[str, tuple[str, ...]] = dict.fromkeys(_NAMES[role], (role,))
        stems |= {stem: roles for stem, roles in _FUSED.items() if role in roles}
        for stem, roles in stems.items():
            names = [prefix + stem + ending] + [prefix + stem] * (ending == ".weight")
            if name := next((name for name in names if name in tensors), None):
                parts = [shapes[each][:-1] if ending == ".bias" else shapes[each] for each in roles]
                if role.endswith("_norm"):
                    parts = [shapes[role]]
                return _slice(model, name, parts, roles.index(role), -2 if ending == ".weight" else -1)
        return None

    for role in shapes:
        if not (weight := find(role, ".weight")):
            message = f"{model.source.name} has no tensor {prefix}{_NAMES[role][0]}."
            raise KtctlError(MISSING_FILE.finding(message, fix="Download the file again."))
        yield role, weight
        if role in (*_BIASED, *_EXPERT_ROLES) and (bias := find(role, ".bias")):
            yield f"{role}_bias", bias


def _slice(model: ModelFacts, name: str, parts: list[Shape], index: int, axis: int) -> GgufSlice:
    """One of the `parts` that are joined along `axis`."""
    tensors, whole, first = _tensors(model), list(parts[0]), 0
    if len(parts) > 1:
        whole[axis], first = sum(part[axis] for part in parts), sum(part[axis] for part in parts[:index])
    stored = tensors[name].shape[::-1]
    if [size for size in stored if size != 1] != [size for size in whole if size != 1]:
        raise damaged(model.source.name, f"has {name} of shape {stored}, but its sizes make it {(*whole,)}")
    scale = name.removesuffix("weight") + "scale"
    # Gemma 4's router applies this one, whatever the type.
    is_routers = model.family.parallel_mlp and scale.endswith(_NAMES["router_output_scale"])
    is_scaled = tensors[name].type == "NVFP4" and scale in tensors and not is_routers
    if is_scaled and tensors[scale].shape not in ((1,), tuple(whole[:-2])):
        raise damaged(model.source.name, f"has {scale} of shape {tensors[scale].shape}")
    return GgufSlice(name, tensors[name].type, parts[index], first, scale if is_scaled else None)


def _shapes_beside_names(model: ModelFacts, layer: int | None) -> dict[str, Shape]:
    """A name stands for its own role, and transformers checks its shape."""
    hidden, experts, table = model.hidden_size, model.num_experts, (model.vocab_size, model.hidden_size)
    if layer is None:
        return {"embeddings": table, "final_norm": (hidden,)} | (
            {"head": table} if model.parameters.head else {}
        )
    shapes: dict[str, Shape] = {}
    if model.latent and model.layers[layer].attention is not Attention.LINEAR:
        latent = _latent_shapes(model, is_split=True, has_indexer=False)
        shapes = {role: latent[role] for role in ("key_b", "value_b")}
    if model.layers[layer].moe:
        shapes |= {"router": (experts, hidden)} | _mlp_shapes("expert_", hidden, model.expert_width, experts)
    return shapes


def _outer_shapes(model: ModelFacts) -> dict[str, Shape]:
    table = model.vocab_size, model.hidden_size
    shapes: dict[str, Shape] = {"embeddings": table, **_norm_shapes(model, "final")}
    if ngrams := model.ngrams:
        stored = _tensors(model).get(f"{_NAMES['ngram_table'][0]}.weight")
        shapes["ngram_table"] = stored.shape[-1] if stored else 0, ngrams.width // ngrams.heads
    if model.family.parallel_mlp:
        shapes["rope_divisors"] = (_heads(model, model.num_layers - 1).dim // 2,)
    return shapes | ({"head": table} if model.parameters.head else {})


def _norm_shapes(model: ModelFacts, role: str) -> dict[str, Shape]:
    """Or those of the hyper-connection in its place."""
    if not (rank := model.stream_rank):
        return {f"{role}_norm": (model.hidden_size,)}
    width = model.residual_streams * model.hidden_size
    parts: dict[str, Shape] = {"norm": (width,), "down": (rank, width), "up": (width, rank)}
    parts |= {} if role.endswith("final") else {"inject": (model.residual_streams, width)}
    return {f"{role}_mix_{part}": shape for part, shape in parts.items()}


def _ngram_shapes(model: ModelFacts, layer: int) -> dict[str, Shape]:
    if not (model.ngrams and layer in model.ngrams.layers):
        return {}
    channels = model.residual_streams * model.hidden_size
    return {
        "ngram_key": (channels, model.ngrams.width),
        "ngram_value": (model.hidden_size, model.ngrams.width),
        "ngram_conv": (channels, 1, model.ngrams.conv_kernel),
        **{f"ngram_{part}_norm": (channels,) for part in ("key", "query", "conv")},
    }


def _parallel_mlp_shapes(model: ModelFacts) -> dict[str, Shape]:
    norms = ("dense_input", "dense_output", "routed_input", "routed_output", "mlp_output")
    return {
        **{f"{role}_norm": (model.hidden_size,) for role in norms},
        **_mlp_shapes("", model.hidden_size, model.shared_width),
        "router_input_scale": (model.hidden_size,),
        "router_output_scale": (model.num_experts,),
        "layer_scale": (1,),
    }


def _heads(model: ModelFacts, layer: int) -> Heads:
    config = ConfigReader(model.config, model.source.name)
    return (
        read_heads(config) if model.layers[layer].window else global_heads(config, read_heads(config), layer)
    )


def _layer_shapes(model: ModelFacts, layer: int) -> dict[str, Shape]:
    def has(role: str) -> bool:
        stem = f"blk.{layer}.{_NAMES[role][0]}"
        return stem in _tensors(model) or f"{stem}.weight" in _tensors(model)

    hidden, experts = model.hidden_size, model.num_experts
    shapes = _norm_shapes(model, "attention") | _norm_shapes(model, "mlp") | _ngram_shapes(model, layer)
    if model.layers[layer].attention is Attention.LINEAR:
        shapes |= _delta_net_shapes(model, has("delta_qkvz"), has("delta_ba"))
    elif model.latent:
        shapes |= _latent_shapes(model, has("key_b"), has("indexer_key"))
    else:
        shapes |= _grouped_query_shapes(model, _heads(model, layer))
    if model.ends_in_mtp and layer == model.num_layers - 1:
        shapes |= {"mtp_embedding_norm": (hidden,), "mtp_hidden_norm": (model.residual_streams * hidden,)}
        shapes |= _norm_shapes(model, "mtp_final")
        shapes["mtp_projection"] = hidden, 2 * hidden
    if not model.layers[layer].moe:
        return shapes | _mlp_shapes("", hidden, model.dense_width)
    shapes |= {"router": (experts, hidden)} | _mlp_shapes("expert_", hidden, model.expert_width, experts)
    if model.family.scoring == "sigmoid":
        shapes["router_correction"] = (experts,)
    if model.family.parallel_mlp:
        shapes |= _parallel_mlp_shapes(model)
    elif model.shared_width:
        shapes |= _mlp_shapes("shared_", hidden, model.shared_width)
    return shapes | ({"shared_router": (1, hidden)} if has("shared_router") else {})


def _mlp_shapes(prefix: str, hidden: int, width: int, *count: int) -> dict[str, Shape]:
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return {prefix + role: (*count, *shape) for role, shape in shapes.items()}


def _grouped_query_shapes(model: ModelFacts, heads: Heads) -> dict[str, Shape]:
    config, hidden, dim = decoder_config(model), model.hidden_size, heads.dim
    queries, keys = heads.queries * dim, heads.keys * dim
    shapes: dict[str, Shape] = {
        "query": (queries * (1 + config.output_gate), hidden),
        "key": (keys, hidden),
        "value": (keys, hidden),
        "output": (hidden, queries),
    }
    if not heads.has_values:
        del shapes["value"]
    if index_dim := model.index_head_dim:
        shapes |= {
            "indexer_query": (model.index_heads * index_dim, hidden),
            "indexer_pooled": (index_dim, hidden),
        }
        shapes |= {"indexer_query_norm": (index_dim,), "indexer_pooled_norm": (index_dim,)}
    if config.qk_norm != "none":
        by_head = config.qk_norm == "head"
        shapes |= {"query_norm": (dim if by_head else queries,), "key_norm": (dim if by_head else keys,)}
    return shapes | ({"sinks": (model.num_heads,)} if model.family.attention_sinks else {})


def _latent_shapes(model: ModelFacts, is_split: bool, has_indexer: bool) -> dict[str, Shape]:
    latent, hidden, heads, value_dim = model.latent, model.hidden_size, model.num_heads, model.value_head_dim
    assert latent is not None
    rank, plain_dim, queries = latent.kv_rank, model.head_dim - latent.rope_dim, heads * model.head_dim
    shapes: dict[str, Shape] = {
        "kv_a": (rank + latent.rope_dim, hidden),
        "kv_a_norm": (rank,),
        "output": (hidden, heads * value_dim),
    }
    if is_split:
        shapes |= {"key_b": (heads, rank, plain_dim), "value_b": (heads, value_dim, rank)}
    else:
        shapes["kv_b"] = heads * (plain_dim + value_dim), rank
    if not (narrow := latent.query_rank):
        return shapes | {"query": (queries, hidden)}
    shapes |= {"query_a": (narrow, hidden), "query_a_norm": (narrow,), "query_b": (queries, narrow)}
    if has_indexer:
        shapes |= {
            "indexer_query_b": (model.index_heads * model.index_head_dim, narrow),
            "indexer_key": (model.index_head_dim, hidden),
            "indexer_key_norm": (model.index_head_dim,),
            "indexer_weights": (model.index_heads, hidden),
        }
    return shapes


def _delta_net_shapes(model: ModelFacts, has_qkvz: bool, has_ba: bool) -> dict[str, Shape]:
    if not (delta := model.delta_net):
        raise damaged(model.source.name, "has recurrent layers, but does not state their sizes")
    hidden, heads, values = model.hidden_size, delta.value_heads, delta.value_channels
    rows = (
        {"delta_qkvz": delta.channels + values}
        if has_qkvz
        else {"delta_qkv": delta.channels, "delta_z": values}
    )
    rows |= {"delta_ba": 2 * heads} if has_ba else {"delta_b": heads, "delta_a": heads}
    return {role: (count, hidden) for role, count in rows.items()} | {
        "delta_conv": (delta.channels, 1, delta.conv_kernel),
        "delta_a_log": (heads,),
        "delta_dt_bias": (heads,),
        "delta_norm": (delta.value_dim,),
        "delta_output": (hidden, values),
    }
