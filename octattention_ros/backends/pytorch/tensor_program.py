"""Traces array expressions into a short sequence of torch operations.

The features of a plane are about a thousand elementwise operations, and on a GPU each one costs a
kernel launch however few cells it covers. Tracing removes repeated and unused operations, and runs
independent operations of one kind as a single operation on stacked operands. Each element still
passes through the same IEEE 754 operations, so results equal those of the CPU kernels.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MIN_STACK_SIZE = 3  # fewer operations take fewer kernels when they run separately


def _define_operator(function: Callable[..., Tensor], is_reflected: bool = False) -> Any:
    def apply_operator(self: "Symbol", other: Any) -> "Symbol":
        operands = (other, self) if is_reflected else (self, other)
        dtype = torch.bool if function in (torch.lt, torch.le, torch.eq) else self.dtype
        return self.ops.apply_function(function, dtype, *operands)

    return apply_operator


class Symbol:
    """A traced tensor: the result of `function` on `operands`, or an input if that is None."""

    def __init__(
        self,
        ops: "SymbolicOperations",
        dtype: torch.dtype,
        function: Callable[..., Tensor] | None = None,
        operands: Sequence[Any] = (),
    ) -> None:
        self.ops, self.dtype, self.function, self.operands = ops, dtype, function, operands
        self.index = len(ops.symbols)
        ops.symbols.append(self)

    __add__ = __radd__ = _define_operator(torch.add)
    __mul__ = __rmul__ = _define_operator(torch.mul)
    __sub__, __truediv__ = _define_operator(torch.sub), _define_operator(torch.div)
    __and__ = _define_operator(torch.bitwise_and)
    __rshift__ = _define_operator(torch.bitwise_right_shift)
    __lt__, __le__, __eq__ = map(_define_operator, (torch.lt, torch.le, torch.eq))
    __gt__, __ge__ = (_define_operator(function, True) for function in (torch.lt, torch.le))

    def __neg__(self) -> "Symbol":
        return self.ops.apply_function(torch.neg, self.dtype, self)

    def __abs__(self) -> "Symbol":
        return self.ops.apply_function(torch.abs, self.dtype, self)


def _view_as_int(values: Tensor) -> Tensor:
    return values.view(torch.int32)


def _view_as_float(values: Tensor) -> Tensor:
    return values.view(torch.float32)


def _sum_lanes(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True, dtype=torch.int32).expand_as(values)


class SymbolicOperations:
    """The `ops` of `models.plane_features`, on symbols for tensors of one shape."""

    def __init__(self) -> None:
        self.symbols: list[Symbol] = []
        self._results: dict[Hashable, Symbol] = {}

    def apply_function(
        self, function: Callable[..., Tensor], dtype: torch.dtype, *operands: Any
    ) -> Symbol:
        """Trace `function`, which gives `dtype` and treats each index of the first axis alike."""
        key = function, *((x.index,) if isinstance(x, Symbol) else x for x in operands)
        if key not in self._results:
            self._results[key] = Symbol(self, dtype, function, operands)
        return self._results[key]

    def where(self, mask: Symbol, if_true: Any, if_false: Any) -> Symbol:
        dtypes = [x.dtype for x in (if_true, if_false) if isinstance(x, Symbol)]
        dtype = dtypes[0] if dtypes else torch.int32
        return self.apply_function(torch.where, dtype, mask, if_true, if_false)

    def minimum(self, left: Symbol, right: Any) -> Symbol:
        return self.apply_function(torch.minimum, left.dtype, left, right)

    def maximum(self, left: Symbol, right: Any) -> Symbol:
        return self.apply_function(torch.maximum, left.dtype, left, right)

    def clamp(self, values: Symbol, low: Any, high: Any) -> Symbol:
        return self.apply_function(torch.clamp, values.dtype, values, low, high)

    def reciprocal(self, values: Symbol) -> Symbol:
        return self.apply_function(torch.div, values.dtype, 1.0, values)

    def to_int(self, values: Symbol) -> Symbol:
        return self.apply_function(Tensor.int, torch.int32, values)

    def to_float(self, values: Symbol) -> Symbol:
        return self.apply_function(Tensor.float, torch.float32, values)

    def view_as_int(self, values: Symbol) -> Symbol:
        return self.apply_function(_view_as_int, torch.int32, values)

    def view_as_float(self, values: Symbol) -> Symbol:
        return self.apply_function(_view_as_float, torch.float32, values)

    def sum_lanes(self, values: Symbol) -> Symbol:
        return self.apply_function(_sum_lanes, torch.int32, values)


class _Step(NamedTuple):
    function: Callable[..., Tensor]
    operands: list[Tensor | list[int]]  # (n, 1, 1) constants, or the indices of n symbols
    result_indices: list[int]
    expired_indices: list[int]  # of the symbols that no later step reads


def _list_operand_symbols(symbol: Symbol) -> list[Symbol]:
    return [operand for operand in symbol.operands if isinstance(operand, Symbol)]


def _schedule_batches(outputs: Sequence[Symbol]) -> list[list[Symbol]]:
    """Return the symbols that `outputs` need, in batches of one function and operand types.

    The next batch is the one that holds the longest path to an output.
    """
    heights = {symbol.index: 0 for symbol in outputs}
    pending = []
    for symbol in reversed(outputs[0].ops.symbols):
        if symbol.index in heights and symbol.function:
            pending.append(symbol)
            for operand in _list_operand_symbols(symbol):
                heights[operand.index] = max(
                    heights.get(operand.index, 0), heights[symbol.index] + 1
                )
    pending.sort(key=lambda symbol: (-heights[symbol.index], symbol.index))
    operand_indices = {s.index: {x.index for x in _list_operand_symbols(s)} for s in pending}
    kinds = {
        s.index: (s.function, *(getattr(x, "dtype", None) for x in s.operands)) for s in pending
    }
    batches = []
    while pending:
        batch = [
            symbol
            for symbol in pending
            if kinds[symbol.index] == kinds[pending[0].index]
            and operand_indices.keys().isdisjoint(operand_indices[symbol.index])
        ]
        for symbol in batch:
            del operand_indices[symbol.index]
        pending = [symbol for symbol in pending if symbol.index in operand_indices]
        batch.sort(key=lambda symbol: symbol.index)
        batches += [batch] if len(batch) >= _MIN_STACK_SIZE else [[symbol] for symbol in batch]
    return batches


def _bind_operands(batch: list[Symbol], device: str) -> list[Tensor | list[int]]:
    """Constants become tensors, since CUDA divides by a number by multiplying by its inverse."""
    first = batch[0]
    is_where = first.function is torch.where
    dtype = first.dtype if is_where else _list_operand_symbols(first)[0].dtype
    return [
        [operand.index for operand in operands]
        if isinstance(operands[0], Symbol)
        else torch.tensor(operands, dtype=dtype, device=device).view(-1, 1, 1)
        for operands in zip(*(symbol.operands for symbol in batch), strict=True)
    ]


class TensorProgram:
    """Computes traced outputs from (tiles, lanes) tensors on `device`, with no synchronisation."""

    def __init__(
        self, inputs: Sequence[Symbol], outputs: Sequence[Sequence[Symbol]], device: str
    ) -> None:
        """`outputs` holds lists of symbols. Those of a list have one type."""
        self._input_indices = [symbol.index for symbol in inputs]
        self._output_indices = [[symbol.index for symbol in symbols] for symbols in outputs]
        self._steps: list[_Step] = []
        live_indices = {index for indices in self._output_indices for index in indices}
        for batch in reversed(_schedule_batches([s for symbols in outputs for s in symbols])):
            read_indices = {x.index for symbol in batch for x in _list_operand_symbols(symbol)}
            assert batch[0].function
            step = _Step(
                batch[0].function,
                _bind_operands(batch, device),
                [symbol.index for symbol in batch],
                list(read_indices - live_indices),
            )
            self._steps.insert(0, step)
            live_indices |= read_indices

    def __call__(
        self, inputs: Sequence[Tensor], overrides: Mapping[Any, Callable[..., Tensor]]
    ) -> list[Tensor]:
        """Return each list of outputs, stacked. `overrides` replaces traced functions.

        The rows of the (n, tiles, lanes) `inputs` are the input symbols, in order.
        """
        # A value is a row of a tensor, so that consecutive rows are read without a copy.
        rows = [(tensor, row) for tensor in inputs for row in range(len(tensor))]
        values = dict(zip(self._input_indices, rows, strict=True))

        def stack_values(indices: list[int]) -> Tensor:
            runs: list[list[Any]] = []
            for tensor, row in map(values.__getitem__, indices):
                if runs and runs[-1][0] is tensor and runs[-1][2] == row:
                    runs[-1][2] += 1
                else:
                    runs.append([tensor, row, row + 1])
            parts = [tensor[start:end] for tensor, start, end in runs]
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        for function, operands, result_indices, expired_indices in self._steps:
            arguments = (stack_values(x) if isinstance(x, list) else x for x in operands)
            result = overrides.get(function, function)(*arguments)
            values.update((index, (result, row)) for row, index in enumerate(result_indices))
            for index in expired_indices:
                del values[index]
        return list(map(stack_values, self._output_indices))
