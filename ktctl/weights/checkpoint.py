"""A safetensors checkpoint, read a few rows at a time as float32, whatever its naming and quantization."""

from collections.abc import KeysView
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ktctl.findings import KtctlError
from ktctl.model import Format, read_facts
from ktctl.model.facts import NgramEmbeddings
from ktctl.model.layout import plain_tensor_name, shard_names
from ktctl.model.rules import MISSING_FILE
from ktctl.model.safetensors import TensorInfo, read_header
from ktctl.model.tensor_names import MODEL_TENSORS, bias_name, layer_tensor_names, mtp_as_layer
from ktctl.weights import four_bit, matrices
from ktctl.weights.experts import Expert, FusedExperts, SeparateExperts, find_experts
from ktctl.weights.matrices import Floats, Matrix
from ktctl.weights.ngram_table import NgramTable, read_ngram_table
from ktctl.weights.rules import UNREADABLE_FORMAT, WRONG_SHAPE
from ktctl.weights.tensors import Tensor

# Endings of quantized tensors, and what each would end in unquantized.
_PACKED_ENDINGS = {".weight_packed": ".weight", ".qweight": ".weight", "_proj_blocks": "_proj"}
_SCALES = (".weight_scale_inv", ".weight_scale", ".scales", ".scale", "_scale_inv", "_scales", "_scale")
_FLOATS = {"bfloat16", "float16", "float32", "float64"}
_FP8 = {"float8_e4m3fn", "float8_e5m2"}


class Checkpoint:
    """Holds no file open, and threads may share it. Names are those of an unquantized, text-only release."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.facts = read_facts(folder)
        self._tensors: dict[str, tuple[Path, TensorInfo]] = {}
        for shard in shard_names(folder):
            path = folder / shard
            for name, info in read_header(path).tensors.items():
                self._tensors[_unpacked_name(plain_tensor_name(name))] = path, info
        if not self._tensors:
            raise KtctlError(MISSING_FILE.finding(f"{folder} has no safetensors files."))

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def names(self) -> KeysView[str]:
        return self._tensors.keys()

    def with_mtp_layer(self, file: Path | None = None) -> "Checkpoint":
        """The same weights, with the MTP layer as one more layer. Only a GGUF takes that from a `file`."""
        longer = Checkpoint(self.folder)
        longer.facts = self.facts.with_mtp_layer()
        longer._tensors = {
            mtp_as_layer(name, self.facts.num_layers): at for name, at in self._tensors.items()
        }
        return longer

    def layer_tensor(self, layer: int, role: str) -> str | None:
        """The name of a layer's tensor, if the checkpoint has it. `tensor_names` lists the roles."""
        return next(
            (name for name in layer_tensor_names(self.facts.family, layer, role) if name in self), None
        )

    def required_tensor(self, layer: int | None, role: str) -> str:
        """As `layer_tensor`, or `model_tensor` without a layer, but a missing tensor is an error."""
        if name := self.model_tensor(role) if layer is None else self.layer_tensor(layer, role):
            return name
        family = self.facts.family
        raise self._missing(
            MODEL_TENSORS[role] if layer is None else next(layer_tensor_names(family, layer, role))
        )

    def model_tensor(self, role: str) -> str | None:
        """As `layer_tensor`, outside the layers. A tied head is the embeddings."""
        if role == "head" and not self.facts.parameters.head:
            role = "embeddings"
        name = MODEL_TENSORS.get(role) or bias_name(MODEL_TENSORS[role.removesuffix("_bias")])
        return name if name in self else None

    def tensor(self, name: str) -> Tensor:
        """A tensor's stored shape and type, without reading it."""
        if name not in self._tensors:
            raise self._missing(name)
        return Tensor.locate(name, *self._tensors[name])

    def stored(self, name: str) -> NDArray[Any]:
        return self.tensor(name).read()

    def read(self, name: str) -> Floats:
        """A whole tensor of any rank. Large matrices are better read by rows, through `matrix`."""
        tensor = self.tensor(name)
        is_table = tensor.dtype.itemsize == 8 or tensor.dtype == np.bool_  # DeepSeek-V4's hash routing
        if tensor.dtype.name in _FLOATS or is_table:
            return tensor.read().astype(np.float32, copy=False)
        return self.matrix(name).read()

    def matrix(self, name: str) -> Matrix:
        return self._matrix(name, None)

    def expert(self, layer: int, index: int) -> Expert:
        layout = self._experts.get(layer)
        if layout is None:
            raise KtctlError(MISSING_FILE.finding(f"{self.folder} has no routed experts for layer {layer}."))
        expert = (
            self._fused(layout, index) if isinstance(layout, FusedExperts) else self._separate(layout, index)
        )
        width, hidden = self.facts.expert_width, self.facts.hidden_size
        shapes = expert.gate.shape, expert.up.shape, expert.down.shape
        if shapes != ((width, hidden), (width, hidden), (hidden, width)):
            raise self._wrong_shape(f"Expert {index} of layer {layer}", shapes)
        return expert

    def ngram_table(self, shape: NgramEmbeddings, layer: int) -> NgramTable:
        return read_ngram_table(self, shape, layer)

    @cached_property
    def _experts(self) -> dict[int, SeparateExperts | FusedExperts]:
        return find_experts(self._tensors)

    def _missing(self, name: str) -> KtctlError:
        return KtctlError(MISSING_FILE.finding(f"The checkpoint in {self.folder} has no tensor {name}."))

    def _wrong_shape(self, what: str, shape: object) -> KtctlError:
        stated = f"a hidden size of {self.facts.hidden_size} and an expert width of {self.facts.expert_width}"
        return KtctlError(WRONG_SHAPE.finding(f"{what} is shaped {shape}, but config.json gives {stated}."))

    def _separate(self, layout: SeparateExperts, index: int) -> Expert:
        names = [f"{layout.prefix}.{index}.{name}.weight" for name in layout.names]
        gate, up, down = map(self.matrix, names)
        return Expert(gate, up, down, *(self._bias(name, None) for name in names))

    def _fused(self, layout: FusedExperts, index: int) -> Expert:
        width, hidden = self.facts.expert_width, self.facts.hidden_size
        shapes = self.tensor(layout.gate_up).shape[1:], self.tensor(layout.down).shape[1:]
        # Some families store [in, out]. At most one of the two can be square, so the pair tells.
        transposed = shapes == ((hidden, 2 * width), (width, hidden))
        gate_up, down = (self._matrix(name, index, transposed) for name in (layout.gate_up, layout.down))
        if gate_up.shape != (2 * width, hidden):
            raise self._wrong_shape(layout.gate_up, gate_up.shape)
        up_first, step = (1, 2) if self.facts.family.interleaved_gate_up else (width, 1)
        gate, up = (matrices.RowSlice(gate_up, first, width, step) for first in (0, up_first))
        bias = self._bias(layout.gate_up, index)
        gate_bias, up_bias = (None if bias is None else bias[first::step][:width] for first in (0, up_first))
        return Expert(gate, up, down, gate_bias, up_bias, self._bias(layout.down, index))

    def _bias(self, name: str, entry: int | None) -> Floats | None:
        bias = self._auxiliary(name, entry, ".bias", "_bias")
        return bias.read().astype(np.float32) if bias else None

    def _auxiliary(self, name: str, entry: int | None, *endings: str) -> Tensor | None:
        """A weight's scales, zero points or bias."""
        stem = name.removesuffix(".weight")
        for ending in endings:
            if stem + ending in self._tensors:
                tensor = self.tensor(stem + ending)
                return tensor if entry is None or not tensor.shape else tensor.entry(entry)
        return None

    def _nvfp4_factor(self, name: str, entry: int | None) -> float | None:
        """ModelOpt's scale for the whole tensor multiplies, and that of compressed-tensors divides."""
        for ending, power in ((".weight_scale_2", 1), (".weight_global_scale", -1)):
            if scale := self._auxiliary(name, entry, ending):
                with np.errstate(divide="ignore"):  # the packer refuses what is not finite
                    return float(scale.reshaped(1).read().astype(np.float32)[0] ** power)
        return None

    def _matrix(self, name: str, entry: int | None, transposed: bool = False) -> Matrix:
        weight = self.tensor(name) if entry is None else self.tensor(name).entry(entry)
        if weight.dtype.name in _FLOATS:
            return matrices.Plain(weight, transposed)
        precision, scales = self.facts.expert_precision, self._auxiliary(name, entry, *_SCALES)
        if scales and weight.dtype.name in _FP8:
            return matrices.Fp8(
                weight, scales, self.facts.dense_precision.block or precision.block, transposed
            )
        if scales and weight.dtype.itemsize == 1 and (factor := self._nvfp4_factor(name, entry)) is not None:
            return four_bit.Nvfp4(weight, scales, factor)
        if scales and weight.dtype.itemsize == 1 and precision.format is Format.MXFP4:
            return four_bit.Mxfp4(weight, scales)
        if scales and weight.dtype.itemsize == 4:
            zeros = self._auxiliary(name, entry, ".weight_zero_point", ".qzeros")
            zeros = None if precision.symmetric else zeros
            groups = self._auxiliary(name, entry, ".weight_g_idx", ".g_idx")
            group_size = precision.block[1] if precision.block else None
            if precision.format is Format.COMPRESSED_INT4:
                shape = self._auxiliary(name, entry, ".weight_shape")
                columns = int(shape.read().flat[-1]) if shape else None
                return four_bit.CompressedInt4(weight, scales, columns, zeros, groups, group_size)
            if precision.format is Format.AWQ_INT4:
                return four_bit.AwqInt4(weight, scales, zeros, group_size)
            if precision.format is Format.GPTQ_INT4:
                return four_bit.GptqInt4(
                    weight, scales, zeros, groups, group_size, precision.label != "gptq_v2"
                )
        stored = f"{weight.dtype} ({precision.label})" if scales else f"{weight.dtype} with no scales"
        raise KtctlError(UNREADABLE_FORMAT.finding(f"{name} in {self.folder} is stored as {stored}."))


def _unpacked_name(name: str) -> str:
    for packed, plain in _PACKED_ENDINGS.items():
        if name.endswith(packed):
            return name.removesuffix(packed) + plain
    return name
