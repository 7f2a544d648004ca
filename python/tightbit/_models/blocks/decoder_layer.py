"""A transformers decoder layer with its norms before attention and the MLP, in six calls.

x --norm, q k v--> rotary, cache --> attention --o, [norm], + x--> h
h --norm, gate up, activation--> down, [norm], + h

An MLP of another kind, such as a mixture of experts, is called as it is.
"""

import inspect
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tightbit._functional.decoder import rotary_embedding
from tightbit._models.blocks import kv_cache
from tightbit._models.blocks.attention import Attention, Recorder
from tightbit._models.blocks.kv_cache import CACHE_NAMES
from tightbit._models.blocks.mlp import Mlp, looks_like_mlp, run_mlp
from tightbit._models.blocks.norm import Norm
from tightbit._models.blocks.probe import Probe, Refusal, StandIn, probes, proving, require, run
from tightbit._models.blocks.products import Arguments, Products, find_layers, fused_linear
from tightbit._native.descriptor import extend
from tightbit._native.library import ops, unwrapped
from tightbit.nn._linear import Linear

HIDDEN_AXES = 3
"""Hidden states are [batch, tokens, width]."""
_MLPS = ("mlp", "block_sparse_moe")
_ARGUMENTS = {"attention_mask", "position_embeddings", "position_ids", "use_cache", *CACHE_NAMES}
_REPORTS = {"output_attentions", "output_hidden_states", "output_router_logits", "return_dict"}
"""Hooks serve these, and a layer only hands them on."""
_FAR_POSITION = 1 << 20
_LARGEST_NORMALIZED_HEAD = 512

Operands = tuple[list[Arguments], list[Tensor | None]]
"""The arguments of each call of `fused_linear`, and the weights of the heads' norms."""

_rotary = unwrapped(ops.rotary_embedding.default)


def looks_like_decoder_layer(module: Module) -> bool:
    names = {"input_layernorm", "self_attn", "post_attention_layernorm"}
    return names <= module._modules.keys() and _mlp_name(module) is not None


def _mlp_name(layer: Module) -> str | None:
    return next((name for name in _MLPS if layer._modules.get(name) is not None), None)


def called_mlp(layer: Module) -> Module | None:
    """The child that a fused layer calls as it is, with any hooks."""
    mlp = layer._modules.get(_mlp_name(layer) or "")
    return None if mlp is None or looks_like_mlp(mlp) else mlp


def attention_layers(layer: Any) -> tuple[list[Linear], list[Linear]]:
    qkv = find_layers(layer.self_attn, "q_proj k_proj v_proj", "qkv_proj")
    return qkv, find_layers(layer.self_attn, "o_proj")


def head_size_of(layer: Module) -> int:
    size = getattr(layer.self_attn, "head_dim", None)
    if not isinstance(size, int):
        raise Refusal("its attention has no head_dim")
    return size


class DecoderLayer:
    def __init__(self, layer: Any, dtype: torch.dtype, table_width: int) -> None:
        """Proves it, for `cos` and `sin` of that width."""
        attention = layer.self_attn
        self._qkv, (self._output,) = attention_layers(layer)
        self._size = head_size_of(layer)
        self._query_heads = self._output.in_features // self._size
        channels = sum(each.out_features for each in self._qkv)
        self._heads = (channels // self._size - self._query_heads) // 2
        self.cache_shape = (self._heads, self._size)
        self.group = self._query_heads // max(self._heads, 1)
        self._mlp = layer._modules[_mlp_name(layer)]
        self._scale = vars(layer).get("residual_multiplier", 1.0)
        require(isinstance(self._scale, (int, float)), "its residual_multiplier is no number")

        names = {"first": "input_layernorm", "second": "post_attention_layernorm"}
        if "pre_feedforward_layernorm" in layer._modules:
            names |= {
                "after_first": "post_attention_layernorm",
                "second": "pre_feedforward_layernorm",
                "after_second": "post_feedforward_layernorm",
            }
        if attention._modules.get("q_norm") is not None:
            names |= {"query": "self_attn.q_norm", "key": "self_attn.k_norm"}
        self._norm_names = names
        with proving():
            norms = {
                role: Norm.prove(layer.get_submodule(name), dtype, HIDDEN_AXES)
                for role, name in names.items()
            }
        self._norms = norms
        of_heads = {norms[role].descriptor for role in ("query", "key") if role in norms}
        require(len(of_heads) <= 1, "its queries and keys have unlike norms")
        require(not of_heads or self._size <= _LARGEST_NORMALIZED_HEAD, "its heads are too large")

        self._prove(layer, dtype, table_width)
        self.rotary = extend("".join(of_heads), rotary_size=self._rotary_size)
        scale = float(self._scale)
        self._products = [
            Products(self._qkv, norm=norms["first"]),
            Products([self._output], output_norm=norms.get("after_first"), residual_scale=scale),
        ]
        self.called_mlp: Module | None = self._mlp
        with suppress(Refusal):
            around = norms["second"], norms.get("after_second"), scale
            self._fused_mlp = Mlp(self._mlp, dtype, HIDDEN_AXES, *around)
            self.called_mlp = None

    def _prove(self, layer: Any, dtype: torch.dtype, width: int) -> None:
        refusals = []
        sizes = [size for size in (width, 2 * width) if size <= self._size]
        for self._returns_pair, self._rotary_size in product((False, True), sizes):
            try:
                with proving():
                    for probe, has_cache in zip(
                        probes(dtype, HIDDEN_AXES), (True, False), strict=True
                    ):
                        self._check(layer, probe, width, has_cache)
                return
            except Refusal as refusal:
                refusals.append(str(refusal))
        raise Refusal(refusals[0] if refusals else "its rotary tables are wider than a head")

    def _check(self, layer: Any, probe: Probe, width: int, has_cache: bool) -> None:
        hidden, (sequences, tokens) = self._output.out_features, probe.tokens
        qkv = [StandIn(probe.rows(each.out_features)) for each in self._qkv]
        output, mlp = StandIn(probe.rows(hidden)), StandIn(probe.rows(hidden), self._returns_pair)
        originals = [*self._qkv, self._output, self._mlp]
        twin = probe.copy(layer, dict(zip(originals, [*qkv, output, mlp], strict=True)))
        recorder = Recorder(probe.rows(self._output.in_features).unflatten(-1, (-1, self._size)))
        x, cache, mask = probe.rows(hidden), _Cache() if has_cache else None, probe.noise(1)
        cos, sin = (probe.noise(sequences, tokens, width) for _ in range(2))
        positions = torch.linspace(0, _FAR_POSITION, sequences * tokens).long().view(probe.tokens)
        parameters = inspect.signature(type(layer).forward).parameters
        arguments = {
            "attention_mask": mask,
            "position_embeddings": (cos, sin),
            "position_ids": positions,
            "use_cache": has_cache,
            kv_cache.cache_name_among(parameters): cache,
        }
        with recorder.serving(twin.self_attn):
            result = run(twin, x, **arguments)
        require(len(recorder.calls) == 1, "it does not call attention once")
        ((_, queries, *seen, given_mask), options) = recorder.calls[0]
        require(given_mask is mask, "it changes the mask")

        def normalized(role: str, values: Tensor) -> Tensor:
            if role not in self._norms:
                return values
            return self._norms[role].of(values, twin.get_submodule(self._norm_names[role]))

        for projection in qkv:
            probe.check("the input of attention", projection.input, normalized("first", x))
        projected = torch.cat([projection.output for projection in qkv], -1)
        q, k, v = projected.unflatten(-1, (-1, self._size)).tensor_split(
            [self._query_heads, self._query_heads + self._heads], 2
        )
        projected = torch.cat([normalized("query", q), normalized("key", k), v], 2).flatten(2)
        new = [x.new_empty(sequences, self._heads, tokens, self._size) for _ in range(2)]
        rotated = rotary_embedding(projected, cos, sin, *new, rotary_size=self._rotary_size)
        probe.check("its rotary embedding", queries, rotated)
        if cache is not None:
            require([*map(id, seen)] == [*map(id, cache.returned)], "it changes the cache's keys")
            seen, self.cache_index = cache.given, cache.index
        for found, expected in zip(seen, new, strict=True):
            probe.check("what it attends to", found, expected)
        probe.check("the result of attention", output.input, recorder.output.flatten(2))
        x = x + normalized("after_first", output.output) * self._scale
        probe.check("the input of its MLP", mlp.input, normalized("second", x))
        probe.check("its output", result, x + normalized("after_second", mlp.output) * self._scale)
        self.attention = Attention(layer.self_attn, twin.self_attn, options, arguments)
        self.attention.prove_step(twin.self_attn, arguments, (self._query_heads, *self.cache_shape))

    def operands(self, x: Tensor) -> Operands:
        norms, calls = self._norms, [products.arguments(x) for products in self._products]
        if self.called_mlp is None:
            calls += self._fused_mlp.operands(x)
        else:
            for norm in norms.values():
                norm.operands(x)
        return calls, [
            norms[role].operands(x) if role in norms else None for role in ("query", "key")
        ]

    def check_arguments(self, x: Tensor, arguments: dict[str, Any]) -> None:
        if not arguments.keys() <= _ARGUMENTS:
            for name in arguments.keys() - _ARGUMENTS - _REPORTS:
                require(arguments[name] is None, f"it was given {name}")
        cos, tokens = arguments["position_embeddings"][0], x.shape[1]
        require(
            tokens > 0 and cos.dtype == x.dtype and cos.shape[1:-1] == (tokens,),
            "its rotary tables have another dtype or shape",
        )

    def __call__(self, x: Tensor, **arguments: Any) -> Tensor:
        """It refuses, if at all, before it changes the cache."""
        self.check_arguments(x, arguments)
        operands = self.operands(x)
        sequences, tokens, _ = x.shape
        shape = (sequences, self._heads, tokens, self._size)
        cache = kv_cache.cache_among(arguments)
        if cache is None:
            keys, values = x.new_empty(shape), x.new_empty(shape)
        else:
            of_cache = kv_cache.find_layer(cache, self.cache_index)
            keys, values = kv_cache.lengthened(of_cache, x, shape)
        tables = arguments["position_embeddings"]
        queries = self.before_attention(x, operands, tables, keys, values)
        if cache is not None:
            kv_cache.keep(of_cache, keys, values, tokens)
        return self.after_attention(x, operands, self.attention(queries, keys, values, arguments))

    def before_attention(
        self,
        x: Tensor,
        operands: Operands,
        tables: tuple[Tensor, Tensor],
        keys: Tensor,
        values: Tensor,
        first_row: Tensor | None = None,
        copies: int = 1,
    ) -> Tensor:
        """Writes the new keys and values. Returns the queries as `[copies * B, T, heads, D]`."""
        products, of_heads = operands
        projected = fused_linear(x, *products[0], None)
        steps = self.rotary if copies == 1 else extend(self.rotary, query_copies=copies)
        queries: Tensor = _rotary(projected, *tables, keys, values, steps, *of_heads, first_row)
        return queries

    def after_attention(self, x: Tensor, operands: Operands, attended: Tensor) -> Tensor:
        _, output, *mlp = operands[0]
        x = fused_linear(attended, *output, x)
        if mlp:
            return run_mlp(x, mlp, adds_input=True)
        norms = self._norms
        out = self._mlp(norms["second"](x))
        out = out[0] if self._returns_pair else out
        if "after_second" in norms:
            out = norms["after_second"](out.to(x.dtype).contiguous())
        return torch.add(x, out, alpha=self._scale)


class _Cache:
    """Stands in for a cache. A layer that asks it for anything else is refused."""

    def update(self, keys: Tensor, values: Tensor, index: int, *_: Any, **__: Any) -> Any:
        self.given, self.index = [keys, values], index
        self.returned = keys.clone(), values.clone()
        return self.returned
