"""The Gated DeltaNet mixer of Qwen3.5 and Qwen3-Next, and its recurrent state.

    q, k, v, z, b, a ← linear(norm(x))
    q, k, v ← silu(a short causal convolution of each channel)
    x ← x + linear(norm(delta_rule(q, k, v, b, a)) * silu(z))

A tree's pass only reads the state, and leaves a record from which the accepted path is committed.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drafthead.errors import InputError, require_count
from drafthead.kernels import ops
from drafthead.kernels.structs import Norm
from drafthead.models.cache import MixerState
from drafthead.models.native.layer import ForwardPass, Mixer, Residual, Shapes
from drafthead.models.native.linear import InputLinear, OutputLinear
from drafthead.models.native.loader import Loader

MAX_TAPS = 8  # the fewest recent slots that a tree's `KVSpan` lists


class TreeRecord(NamedTuple):
    """What a tree's pass leaves for the commit. Each has a leading axis for the layers."""

    projected: (
        Tensor  # [B, N, M]: the first GEMM's output, which starts with the convolution's input
    )
    qkv: Tensor  # [B, N, C]
    updates: Tensor  # [B, heads, N, V]
    log_decays: Tensor  # [B, heads, N]


@dataclass
class DeltaState(MixerState):
    """Its size does not depend on the length of the text."""

    is_recurrent = True
    windows: Tensor  # [layers, B, W, C]: the convolution's latest inputs
    matrices: Tensor  # [layers, B, heads, K, V] fp32
    # From a tree's pass until `settle`: its record, the root's position [B], and the accepted path
    record: TreeRecord | None = None
    starts: Tensor | None = None
    path: Tensor | None = None

    def layer(self, index: int) -> tuple[Tensor, Tensor, TreeRecord | None]:
        index %= len(self.windows)  # all layers share a scratch cache's only one
        record = self.record and TreeRecord(*(part[index] for part in self.record))
        return self.windows[index], self.matrices[index], record

    @property
    def nbytes(self) -> int:
        return self.windows.nbytes + self.matrices.nbytes

    def begin_tree(self, positions: Tensor, projected_width: int) -> None:
        (layers, batch, heads, _, value_dim), nodes = self.matrices.shape, positions.shape[1]
        self.starts, self.record = (
            positions[:, 0],
            TreeRecord(
                self.windows.new_empty(layers, batch, nodes, projected_width),
                self.windows.new_empty(layers, batch, nodes, self.windows.shape[3]),
                self.matrices.new_empty(layers, batch, heads, nodes, value_dim),
                self.matrices.new_empty(layers, batch, heads, nodes),
            ),
        )

    def commit(self, lengths: Tensor, path: Tensor) -> None:
        """A stop token may yet cut the path short, and a finished sequence takes none of it."""
        self.path = path

    def settle(self, lengths: Tensor) -> None:
        assert self.record is not None
        assert self.starts is not None
        assert self.path is not None
        (projected, qkv, updates, log_decays), counts = self.record, lengths - self.starts
        ops.commit_delta_rule(self.matrices, qkv, updates, log_decays, self.path, counts)
        ops.commit_conv(self.windows, projected[..., : qkv.shape[3]], lengths, counts, self.path)
        self.record = self.starts = self.path = None

    def load(self, batch_slots: Tensor, other: "DeltaState") -> None:
        self.windows.index_copy_(1, batch_slots, other.windows)
        self.matrices.index_copy_(1, batch_slots, other.matrices)

    def prefix(self, batch_slot: int, length: int) -> "DeltaState":
        windows, matrices = (x[:, batch_slot, None].clone() for x in (self.windows, self.matrices))
        return DeltaState(windows, matrices)

    def clear(self) -> None:
        self.windows.zero_()
        self.matrices.zero_()


class DeltaMetadata(NamedTuple):
    inputs: ForwardPass
    # For a text: how many of its tokens count [B], and the lengths after them
    counted: tuple[Tensor, Tensor] | None


def _begin_pass(inputs: ForwardPass, projected_width: int) -> DeltaMetadata:
    cache = inputs.cache
    if inputs.tree_mask is not None:
        state = next(state for state in cache.states if isinstance(state, DeltaState))
        state.begin_tree(inputs.positions, projected_width)
        return DeltaMetadata(inputs, None)
    ends = cache.lengths + inputs.tokens.shape[1]
    ends = ends if cache.ends is None else ends.minimum(cache.ends)
    return DeltaMetadata(inputs, (ends - cache.lengths, ends))


@dataclass(frozen=True)
class GatedDeltaNet(Mixer):
    """Five launches for a tree: a GEMM, the convolution, the delta rule, the gate and a GEMM."""

    project: InputLinear  # to q, k, v, z, b and a
    taps: Tensor  # [W, C]
    decay: Tensor  # [2, heads] fp32, as `ops.tree_delta_rule` takes it
    norm: Norm
    out: OutputLinear
    state_shape: tuple[int, int, int]  # heads, K and V
    why_not_invariant = "the rounding of its recurrent state depends on the tree's shape"

    @property
    def widths(self) -> list[int]:
        """Of the convolution's input, of z, and of b with a."""
        heads, _, value_dim = self.state_shape
        return [self.taps.shape[1], heads * value_dim, 2 * heads]

    def new_state(self, layers: int, batch: int, slots: int, like: Tensor) -> DeltaState:
        matrices = like.new_zeros(layers, batch, *self.state_shape, dtype=torch.float32)
        return DeltaState(like.new_zeros(layers, batch, *self.taps.shape), matrices)

    def metadata(self, inputs: ForwardPass) -> DeltaMetadata:
        return inputs.once(_begin_pass, sum(self.widths))

    def forward(self, stream: Residual, metadata: DeltaMetadata, state: Any) -> Residual:
        (inputs, counted), (window, matrices, record) = metadata, state
        lengths, positions = inputs.cache.lengths, inputs.positions
        projected = self.project(stream, out=None if counted else record.projected)
        x, z, gates = projected.split(self.widths, dim=2)
        qkv = x.new_empty(x.shape) if counted else record.qkv
        ops.causal_conv(x, self.taps, window, lengths, positions, inputs.span.recent, qkv)
        operands = qkv, gates, self.decay, matrices
        if counted:
            counts, ends = counted
            ops.commit_conv(window[None], x[None], ends, counts)
            y = ops.chunk_delta_rule(*operands, positions, counts)
        else:
            assert inputs.tree_mask is not None
            y = ops.tree_delta_rule(*operands, inputs.tree_mask, record.updates, record.log_decays)
        return self.out(ops.gate_heads(y, z, self.norm), residual=stream.x)


@dataclass(frozen=True)
class DeltaNetSpec:
    norm: str = "input_layernorm"
    name: str = "linear_attn"
    grouped: bool = False  # Qwen3-Next's two input matrices, whose rows go key head by key head

    def check_config(self, name: str, config: Any) -> None:
        for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"):
            require_count(f"The linear_{key} of {name}", getattr(config, f"linear_{key}"))
        taps = config.linear_conv_kernel_dim
        require_count(f"The linear_conv_kernel_dim of {name}", taps, most=MAX_TAPS)
        if config.linear_num_value_heads % config.linear_num_key_heads:
            raise InputError(
                f"The linear_num_value_heads of {name} is no multiple of its linear_num_key_heads."
            )

    def _projections(self, config: Any) -> dict[str, list[int]]:
        """Each input matrix's name, and how many of its rows give each of q, k, v, z, b and a."""
        heads, keys = config.linear_num_value_heads, config.linear_num_key_heads
        k, v = keys * config.linear_key_head_dim, heads * config.linear_value_head_dim
        parts = {"qkv": [k, k, v], "z": [v], "b": [heads], "a": [heads]}
        if self.grouped:
            parts = {"qkvz": [k, k, v, v], "ba": [heads, heads]}
        return {f"in_proj_{name}.weight": rows for name, rows in parts.items()}

    def shapes(self, config: Any) -> Shapes:
        hidden, heads = config.hidden_size, config.linear_num_value_heads
        projections = self._projections(config)
        q, k, v = next(iter(projections.values()))[:3]
        shapes: Shapes = {name: (sum(rows), hidden) for name, rows in projections.items()}
        shapes |= {
            "conv1d.weight": (q + k + v, 1, config.linear_conv_kernel_dim),
            "A_log": (heads,),
            "dt_bias": (heads,),
            "norm.weight": (v // heads,),
            "out_proj.weight": (hidden, v),
        }
        return {f"{self.name}.{key}": shape for key, shape in shapes.items()}

    def load(self, loader: Loader, index: int) -> GatedDeltaNet:
        config, path = loader.config, loader.path(index, self.name)
        groups, parts = config.linear_num_key_heads if self.grouped else 1, []
        for name, rows in self._projections(config).items():
            matrix = loader.tensor(f"{path}.{name}").unflatten(0, (groups, -1))
            parts += [part.flatten(0, 1) for part in matrix.split([n // groups for n in rows], 1)]
        key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        return GatedDeltaNet(
            loader.input_linear(index, self.norm, torch.cat(parts), None),
            loader.tensor(f"{path}.conv1d.weight")[:, 0].T.contiguous(),
            torch.stack([loader.fp32(f"{path}.A_log").exp(), loader.fp32(f"{path}.dt_bias")]),
            Norm(loader.fp32(f"{path}.norm.weight"), config.rms_norm_eps),  # not zero-centred
            loader.output_linear(loader.tensor(f"{path}.out_proj.weight"), None),
            (config.linear_num_value_heads, key_dim, value_dim),
        )
