"""BERT's post-norm transformer, on packed rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from uniter.batch import Layout
from uniter.model.config import UniterConfig
from uniter.model.layers import Dropout, LayerNorm, Linear, linear_with_residual
from uniter.model.padding import PaddedSegments
from uniter.ops.attention import Attention, PaddedAttention, prepare_attention

MAX_PACK_SIZES = 128
CPU_ROW_MULTIPLE = 16  # oneDNN multiplies matrices of other heights up to a tenth slower


class AddAndNorm(nn.Module):
    """The end of a sublayer: a linear layer, dropout, the residual and LayerNorm."""

    def __init__(self, input_size: int, config: UniterConfig) -> None:
        super().__init__()
        self.dense = Linear(input_size, config.hidden_size)
        self.dropout = Dropout(config.hidden_dropout_prob)
        self.LayerNorm = LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, update: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(self.dropout(self.dense(update)) + residual)

    def fused(self, update: Tensor, residual: Tensor) -> Tensor:
        from uniter.ops.kernels.norm import dropout_add_norm

        dense, norm = self.dense, self.LayerNorm
        update, probability = F.linear(update, dense.weight), self.dropout.p * self.training
        return dropout_add_norm(
            update, dense.bias, residual, norm.weight, norm.bias, norm.eps, probability
        )


class Block(nn.Module):
    """One transformer layer: self-attention, then a feed-forward network."""

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.uses_kernels = False
        self.attention_dropout = config.attention_probs_dropout_prob
        self.qkv = Linear(config.hidden_size, 3 * config.hidden_size)
        self.attention_output = AddAndNorm(config.hidden_size, config)
        self.intermediate = Linear(config.hidden_size, config.intermediate_size)
        self.activation = ACT2FN[config.hidden_act]
        self.output = AddAndNorm(config.intermediate_size, config)

    def forward(self, states: Tensor, attention: Attention, rows: Tensor | None = None) -> Tensor:
        """Map [tokens, H] to [tokens, H], or to [len(rows), H] if only `rows` are wanted."""
        # The fused path reads the layers' weights, so it would skip an adapter around one of them.
        layers = self.qkv, self.attention_output.dense, self.intermediate, self.output.dense
        is_fused = self.uses_kernels and all(isinstance(layer, Linear) for layer in layers)
        if is_fused:
            qkv, states = linear_with_residual(states, self.qkv.weight, self.qkv.bias)
        else:
            qkv = self.qkv(states)
        probability = self.attention_dropout if self.training else 0.0
        context = attention(qkv.unflatten(1, (3, self.heads, -1)), probability).flatten(1)
        if rows is not None:
            context, states = context.index_select(0, rows), states.index_select(0, rows)
        if is_fused:
            return self._finish_fused(context, states)
        states = self.attention_output(context, states)
        return self.output(self.activation(self.intermediate(states)), states)

    def _finish_fused(self, context: Tensor, states: Tensor) -> Tensor:
        from uniter.ops.kernels.gelu import bias_gelu

        states = self.attention_output.fused(context, states)
        inner, states = linear_with_residual(states, self.intermediate.weight)
        return self.output.fused(bias_gelu(inner, self.intermediate.bias), states)


class Encoder(nn.Module):
    """The stack of transformer layers.

    Attributes:
        gradient_checkpointing: keep only each block's input, and run the block again in the
            backward pass. transformers sets this, and the function that does it, by name.
    """

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        self.heads, self.head_size = config.num_attention_heads, config.head_size
        self.is_compiled = self.uses_kernels = False
        self.gradient_checkpointing = False
        self._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)
        self.layer = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))

    def forward(self, states: Tensor, layout: Layout, rows: Tensor | None = None) -> Tensor:
        """Map [tokens, H] to [tokens, H], or to [len(rows), H] if only `rows` are wanted."""
        if isinstance(layout.segments, PaddedSegments):
            return self._forward_padded(states, layout.segments, rows)
        segments, tokens = layout.segments, len(states)
        # A fixed shape is worth its padding only to compiled code and to a GPU's allocator.
        if states.is_cpu and segments.real and not self.is_compiled:
            segments = segments.trimmed(CPU_ROW_MULTIPLE)
            states = states[: segments.lengths.sum()]
        attention = prepare_attention(
            segments, self.heads, self.head_size, states.dtype, self.uses_kernels
        )
        *blocks, last = self.layer
        for block in blocks:
            states = self._run(block, states, attention)
        if rows is not None:
            # `forward` skips the compiled call: a few rows are not worth compiling for each task.
            return self._run(last.forward, states, attention, rows)
        states = self._run(last, states, attention)
        return F.pad(states, (0, 0, 0, tokens - len(states))) if len(states) < tokens else states

    def _forward_padded(
        self, states: Tensor, segments: PaddedSegments, rows: Tensor | None
    ) -> Tensor:
        """Run the path that can be exported, and that keeps what each layer computed if asked."""
        padding, outputs = segments.padding, segments.outputs
        queries = None if outputs is None else padding.mask
        attention = PaddedAttention(padding.index, padding.places, segments.visible, queries)
        if outputs is None:
            *blocks, last = self.layer
            for block in blocks:
                states = self._run(block, states, attention)
            return self._run(last, states, attention, rows)
        # Each layer reads the tensor that the caller gets, which can so be asked for its gradient.
        layers = [padding.unpack(states)]
        for block in self.layer:
            layers.append(padding.unpack(self._run(block, padding.pack(layers[-1]), attention)))
        if not outputs:
            outputs.update(hidden_states=tuple(layers), attentions=tuple(attention.weights))
        states = padding.pack(layers[-1])
        return states if rows is None else states.index_select(0, rows)

    def _run(self, block: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if self.gradient_checkpointing and self.training and torch.is_grad_enabled():
            return self._gradient_checkpointing_func(block, *arguments)
        return block(*arguments)

    def use_kernels(self, is_on: bool = True) -> None:
        """Switch to the Triton kernels, which the device and the model's sizes must fit."""
        for module in self, *self.layer:
            module.uses_kernels = is_on

    def compile_blocks(self) -> None:
        """Compile in place. All blocks share one compilation for each size of pack."""
        # Each data set has its own size, and past this limit torch would quietly stop compiling.
        limits = torch._dynamo.config
        limits.recompile_limit = max(limits.recompile_limit, MAX_PACK_SIZES)
        self.is_compiled = True
        for block in self.layer:
            block.compile(dynamic=False)


def encoder_of(model: nn.Module) -> Encoder:
    [encoder] = (module for module in model.modules() if isinstance(module, Encoder))
    return encoder
