"""Keeps a slice on a torch device while it is coded. Only symbols and distributions cross.

On CUDA, a batch of tiles is one captured graph. Its shapes depend only on the batch size, so the
same few graphs serve every sensor, and memory is bounded by `_MAX_WORKER_COUNT` workers.
"""

import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from octattention_ros.backends.interface import MAX_DEVICE_CELL_COUNT, MAX_DEVICE_TILE_COUNT
from octattention_ros.backends.pytorch import tile_table
from octattention_ros.backends.pytorch.plane_network import TensorPlaneNetwork
from octattention_ros.models.plane_features import NETWORK_PLANES
from octattention_ros.models.plane_network import ARCHITECTURES, TILE_SIZE, get_level_columns
from octattention_ros.models.plane_slice import PlaneSlice

_BATCH_SIZES = 256, 1024, 2048  # tiles
_MAX_WORKER_COUNT = 4
_MAX_PLANE_COUNT = max(map(len, NETWORK_PLANES.values()))
_MAX_PARAMETER_COUNT = 2 + 3 * max(len(architecture.heads) for architecture in ARCHITECTURES)
_CAPTURE_LOCK = threading.Lock()


class SliceWorker:
    """A stream, its buffers and its graphs: the `SlicePredictor` of one thread."""

    def __init__(self, device: str) -> None:
        self._is_cuda = is_cuda = torch.device(device).type == "cuda"
        self.stream = torch.cuda.Stream(device) if is_cuda else None
        if self.stream:  # the weights were prepared on the default stream
            self.stream.wait_stream(torch.cuda.default_stream(device))
        self._graph_pool = torch.cuda.graph_pool_handle() if is_cuda else None
        self._graphs: dict[tuple[TensorPlaneNetwork, int], Callable[[], Tensor]] = {}
        shapes = (
            (_MAX_PLANE_COUNT, MAX_DEVICE_CELL_COUNT),
            (MAX_DEVICE_TILE_COUNT, tile_table.COLUMN_COUNT),
            (max(_BATCH_SIZES), tile_table.COLUMN_COUNT),
        )
        self._cells, self._tiles, self._batch = (
            torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes
        )
        self._host_cells, self._host_tiles = (
            torch.empty(shape, dtype=torch.int32, device="cpu", pin_memory=is_cuda)
            for shape in shapes[:2]
        )
        output_size = MAX_DEVICE_TILE_COUNT * _MAX_PARAMETER_COUNT * TILE_SIZE
        self._host_output = torch.empty(
            output_size, dtype=torch.float32, device="cpu", pin_memory=is_cuda
        )

    def transfer_tensor(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy between the host and the device."""
        target.copy_(source, non_blocking=True)

    def wait_for_device(self) -> None:
        if self.stream:
            self.stream.synchronize()

    def load_slice(self, network: TensorPlaneNetwork, plane_slice: PlaneSlice) -> None:
        self._network, self._slice = network, plane_slice
        self._table = table = tile_table.create_tile_table(plane_slice)
        tile_count, cells = len(table.entries), tile_table.gather_slice_cells(plane_slice)
        self._host_tiles.numpy()[:tile_count] = table.entries
        self.transfer_tensor(self._tiles[:tile_count], self._host_tiles[:tile_count])
        for index, plane in enumerate(cells):
            self._host_cells.numpy()[index, : len(plane)] = plane
            self.transfer_tensor(*(x[index, : len(plane)] for x in (self._cells, self._host_cells)))

    def update_cells(self, level: int, rows: range) -> None:
        plane, (first_column, stride) = self._slice.planes[0], get_level_columns(level)
        symbols = plane[self._slice.rows[rows.start : rows.stop], first_column::stride]
        host_symbols = self._host_cells[0, : symbols.size].view(symbols.shape)
        host_symbols.numpy()[:] = symbols
        width = plane.shape[1]
        cells = self._cells[0, rows.start * width : rows.stop * width].view(len(rows), width)
        self.transfer_tensor(cells[:, first_column::stride], host_symbols)

    def predict_lines(self, first_line: int, end_line: int) -> np.ndarray:
        start, end = self._table.line_starts[[first_line, end_line]].tolist()
        shape = end - start, self._network.parameter_count, TILE_SIZE
        output = self._host_output[: shape[0] * shape[1] * shape[2]].view(shape)
        for tiles in tile_table.split_whole_lines(self._table.entries[start:end], len(self._batch)):
            tile_count = tiles.stop - tiles.start
            batch_size = next(size for size in _BATCH_SIZES if size >= tile_count)
            batch_size = batch_size if self._is_cuda else tile_count
            self._batch[:tile_count] = self._tiles[start + tiles.start : start + tiles.stop]
            self._batch[tile_count:batch_size].zero_()  # a tile of width 0 reads no cell
            self.transfer_tensor(output[tiles], self._predict_batch(batch_size)[:tile_count])
        self.wait_for_device()
        return output.numpy()

    def _predict_batch(self, batch_size: int) -> Tensor:
        network, batch = self._network, self._batch[:batch_size]
        if not self._is_cuda:
            return network(self._cells, batch)
        if (network, batch_size) not in self._graphs:
            self._graphs[network, batch_size] = self._capture_graph(
                lambda: network(self._cells, batch)
            )
        return self._graphs[network, batch_size]()

    def _capture_graph(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a replay of `function`. Its result is valid until this worker's next replay."""
        graph = torch.cuda.CUDAGraph()
        with _CAPTURE_LOCK:
            function()  # libraries allocate their workspaces in the first call
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()

        def replay_graph() -> Tensor:
            graph.replay()
            return result

        return replay_graph


class TorchPlaneDevice:
    """The `PlaneDevice` of one model on the torch device `device`."""

    def __init__(self, networks: Mapping[str, Mapping[str, np.ndarray]], device: str) -> None:
        self._device = device
        self._networks = {name: TensorPlaneNetwork(x, device) for name, x in networks.items()}
        self._idle_workers: queue.LifoQueue[SliceWorker | None] = queue.LifoQueue()
        for _ in range(_MAX_WORKER_COUNT):
            self._idle_workers.put(None)  # created when first needed

    @contextmanager
    def open_slice(self, network_name: str, plane_slice: PlaneSlice) -> Iterator[SliceWorker]:
        worker, device_type = self._idle_workers.get(), torch.device(self._device).type
        try:
            worker = worker or SliceWorker(self._device)
            # Both contexts apply to this thread alone.
            with torch.cuda.stream(worker.stream), torch.autocast(device_type, enabled=False):
                worker.load_slice(self._networks[network_name], plane_slice)
                yield worker
        finally:
            self._idle_workers.put(worker)
