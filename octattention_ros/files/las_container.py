"""The byte layout of LAS 1.0 to 1.5 and LAZ. All bytes outside the point records stay verbatim,
which laspy's writer does not ensure: it drops waveforms and rejects LAS 1.0 and COPC."""

import io
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import lazrs
import numpy as np
from laspy import PointFormat

from octattention_ros.cloud import validate_cloud_size

_HEADER_FIELDS = {  # name: byte offset, struct format
    "minor_version": (25, "B"),
    "header_size": (94, "H"),
    "point_offset": (96, "I"),
    "vlr_count": (100, "I"),
    "point_format": (104, "B"),
    "record_size": (105, "H"),
    "legacy_point_count": (107, "I"),
    "legacy_return_counts": (111, "5I"),
    "scales": (131, "3d"),
    "offsets": (155, "3d"),
    "bounds": (179, "6d"),
    "waveform_offset": (227, "Q"),
    "evlr_offset": (235, "Q"),
    "evlr_count": (243, "I"),
    "point_count": (247, "Q"),
    "return_counts": (255, "15Q"),
}
_HEADER_SIZES = (227, 227, 227, 235, 375, 375)  # the bytes that are parsed, by minor version
_VLR_HEADER = struct.Struct("<H16sHH32s")
_EVLR_HEADER = struct.Struct("<H16sHQ32s")
_LASZIP_ID = (b"laszip encoded", 22204)
_COMPRESSION_BITS = 0xC0
_UNCHUNKED, _LAYERED = 1, 3  # LASzip compressor types; 2 has pointwise chunks


class Vlr(NamedTuple):
    """A variable length record."""

    reserved: int
    user_id: bytes
    record_id: int
    description: bytes
    data: bytes

    @property
    def key(self) -> tuple[bytes, int]:
        return self.user_id.partition(b"\0")[0], self.record_id

    def pack(self, header: struct.Struct) -> bytes:
        return header.pack(*self[:3], len(self.data), self.description) + self.data


@dataclass
class LasContainer:
    """A LAS file without its point records. Header fields are accessed by name."""

    header: bytearray
    vlrs: list[Vlr]
    user_data: bytes = b""  # between the VLRs and the points
    trailer: bytes = b""  # after the points; waveform_offset and evlr_offset point into it
    trailer_offset: int = 0

    def __contains__(self, name: str) -> bool:
        offset, code = _HEADER_FIELDS[name]
        header_size = min(_HEADER_SIZES[self.header[25]], len(self.header))
        return offset + struct.calcsize(f"<{code}") <= header_size

    def __getitem__(self, name: str) -> Any:
        """Return 0 for a field that this version lacks."""
        offset, code = _HEADER_FIELDS[name]
        values = struct.unpack_from(f"<{code}", self.header, offset) if name in self else (0,)
        return values[0] if len(values) == 1 else np.array(values)

    def __setitem__(self, name: str, value: Any) -> None:
        offset, code = _HEADER_FIELDS[name]
        if name in self:
            struct.pack_into(f"<{code}", self.header, offset, *np.ravel(value).tolist())

    def move_ambiguous_trailer(self) -> None:
        """Move undeclared bytes that would read as uncompressed records in front of the points."""
        offsets = [self["waveform_offset"], self["evlr_count"] and self["evlr_offset"]]
        sizes = [offset - self.trailer_offset for offset in offsets]
        size = min([len(self.trailer), *(size for size in sizes if size >= 0)])
        if _may_be_records(self.trailer[:size], self["record_size"]):
            # LAS 1.0's point data signature must stay last in `user_data`.
            self.user_data = self.trailer[:size] + self.user_data
            self.trailer, self.trailer_offset = self.trailer[size:], self.trailer_offset + size

    def get_evlrs(self) -> list[Vlr]:
        offset = self["evlr_offset"] - self.trailer_offset
        return _parse_vlrs(self.trailer, offset, self["evlr_count"], _EVLR_HEADER)[0]


def _may_be_records(data: bytes, record_size: int) -> bool:
    return len(data) >= record_size and bool(data.strip(b"\0"))


def _parse_vlrs(
    data: bytes, offset: int, count: int, header: struct.Struct
) -> tuple[list[Vlr], int]:
    vlrs: list[Vlr] = []
    while len(vlrs) < count and 0 <= offset <= len(data) - header.size:
        reserved, user_id, record_id, size, description = header.unpack_from(data, offset)
        start = offset + header.size
        if start + size > len(data):
            break
        vlrs.append(Vlr(reserved, user_id, record_id, description, data[start : start + size]))
        offset = start + size
    # Some writers overstate the count of VLRs, whose end the point offset also gives.
    if len(vlrs) < count and (header is _EVLR_HEADER or len(data) - offset >= header.size):
        raise ValueError(f"it holds {len(vlrs)} of its {count} variable length records")
    return vlrs, offset


def parse_las_container(
    data: bytes, allow_surplus: bool = False
) -> tuple[LasContainer, np.ndarray]:
    """Return the container, and the uncompressed records as (point_count, record_size) bytes.

    Bytes that could be undeclared records raise ValueError, or with `allow_surplus` are a trailer.
    """
    if not data.startswith(b"LASF") or len(data) < _HEADER_SIZES[0]:
        raise ValueError("it does not start with a LAS header: 'LASF' and 223 more bytes")
    if data[24] != 1 or data[25] >= len(_HEADER_SIZES):
        raise ValueError(f"its LAS version must be 1.0 to 1.5, got {data[24]}.{data[25]}")
    header_size, point_offset = struct.unpack_from("<HI", data, 94)
    min_header_size = _HEADER_SIZES[data[25] if data[25] > 3 else 0]  # 1.3 often has that of 1.2
    if not min_header_size <= header_size <= point_offset <= len(data):
        raise ValueError(
            f"its header size {header_size} and point offset {point_offset} are invalid for"
            f" LAS 1.{data[25]} and a file of {len(data)} bytes"
        )
    container = LasContainer(bytearray(data[:header_size]), [])
    vlrs, end = _parse_vlrs(data[:point_offset], header_size, container["vlr_count"], _VLR_HEADER)
    container.vlrs = [vlr for vlr in vlrs if vlr.key != _LASZIP_ID and vlr.key[0] != b"copc"]
    container.user_data = data[end:point_offset]
    count = container["point_count"] or container["legacy_point_count"]
    if not (record_size := container["record_size"]):
        raise ValueError("its point record size is 0")
    offsets = [container["waveform_offset"], container["evlr_count"] and container["evlr_offset"]]
    is_compressed = container["point_format"] & _COMPRESSION_BITS
    min_end = point_offset + (0 if is_compressed else count * record_size)
    end = min([len(data), *(offset for offset in offsets if offset >= min_end)])
    if is_compressed:
        validate_cloud_size((count,), record_size)
        records, table_end = _decompress_records(data, point_offset, vlrs, count, record_size)
        end = min(end, table_end)
    else:
        actual_count = (end - point_offset) // record_size
        has_surplus = not allow_surplus and _may_be_records(data[min_end:end], record_size)
        if actual_count < count or has_surplus:
            raise ValueError(f"it holds {actual_count} points, but declares {count}")
        records, end = np.frombuffer(data, np.uint8, count * record_size, point_offset), min_end
    container["point_format"] &= ~_COMPRESSION_BITS
    container.trailer, container.trailer_offset = data[end:], end
    _remove_copc_hierarchy(container)
    return container, records.reshape(count, record_size)


def _remove_copc_hierarchy(container: LasContainer) -> None:
    """The hierarchy indexes the compressed chunks of the source, so no other file can use it."""
    offset = container["evlr_offset"]
    for evlr in container.get_evlrs():
        size, start = _EVLR_HEADER.size + len(evlr.data), offset - container.trailer_offset
        if evlr.key[0] != b"copc":
            offset += size
            continue
        container.trailer = container.trailer[:start] + container.trailer[start + size :]
        container["evlr_count"] -= 1
        if container["waveform_offset"] >= offset + size:
            container["waveform_offset"] -= size


def _decompress_records(
    data: bytes, point_offset: int, vlrs: list[Vlr], count: int, record_size: int
) -> tuple[np.ndarray, int]:
    """Return the records and the end offset of the chunk table, or of `data` if it has none."""
    parameters = next((vlr.data for vlr in vlrs if vlr.key == _LASZIP_ID), None)
    if parameters is None:
        raise ValueError("its points are marked as compressed, but it has no LASzip record")
    records, stream = np.zeros(count * record_size, np.uint8), io.BytesIO(data)
    try:
        laz_vlr = lazrs.LazVlr(parameters)
        if (item_size := laz_vlr.item_size()) != record_size:
            raise ValueError(f"its record size is {record_size}, but {item_size} in LASzip's")
        chunks, table_end = _read_chunk_table(data, point_offset, laz_vlr, parameters)
        if chunks is not None:
            _check_compressed_count(data, point_offset + 8, chunks, parameters, count)
        if count:
            stream.seek(point_offset)
            lazrs.LasZipDecompressor(stream, parameters).decompress_many(records)
    except lazrs.LazrsError as error:
        raise ValueError(
            f"its {count} compressed points are truncated, corrupt or of an unsupported LASzip"
            " version"
        ) from error
    return records, table_end


def _read_chunk_table(
    data: bytes, point_offset: int, laz_vlr: lazrs.LazVlr, parameters: bytes
) -> tuple[list[tuple[int, int]] | None, int]:
    """Return the point count and byte size of each chunk, and the table's end offset."""
    table_offset = int.from_bytes(data[point_offset : point_offset + 8], "little", signed=True)
    if parameters[0] == _UNCHUNKED or not point_offset + 8 < table_offset <= len(data) - 8:
        return None, len(data)
    if int.from_bytes(data[table_offset + 4 : table_offset + 8], "little") > len(data):
        raise ValueError("its LASzip chunk table is corrupt")
    stream, table = io.BytesIO(data), io.BytesIO()
    stream.seek(point_offset)
    chunks = lazrs.read_chunk_table(stream, laz_vlr)
    lazrs.write_chunk_table(table, chunks, laz_vlr)  # The file does not store the table's size.
    return chunks, min(table_offset + len(table.getvalue()), len(data))


def _check_compressed_count(
    data: bytes, offset: int, chunks: list[tuple[int, int]], parameters: bytes, count: int
) -> None:
    """Raise ValueError if the `chunks` that start at `offset` do not hold `count` points."""
    laz_vlr, is_layered = lazrs.LazVlr(parameters), parameters[0] == _LAYERED
    item_size, actual_count = laz_vlr.item_size(), 0
    chunks = [(point_count, size) for point_count, size in chunks if size]
    for point_count, size in chunks:
        stored_count = data[offset + item_size : offset + item_size + 4]
        if size > item_size:
            actual_count += int.from_bytes(stored_count, "little") if is_layered else point_count
        offset += size
    if is_layered or laz_vlr.uses_variable_size_chunks() or not actual_count:
        if actual_count != count:
            raise ValueError(f"it holds {actual_count} points, but declares {count}")
        return
    # The last pointwise chunk has no count, but decoding all its points consumes all its bytes.
    last_count, last_size = count - (actual_count - chunks[-1][0]), chunks[-1][1]
    if last_count > chunks[-1][0]:
        raise ValueError(f"it holds at most {actual_count} points, but declares {count}")
    if last_count > 0:
        prefix = data[offset - last_size : offset - 8]
        output = np.empty(last_count * item_size, np.uint8)
        try:
            lazrs.decompress_points_with_chunk_table(
                prefix, parameters, output, [(last_count, len(prefix))]
            )
        except lazrs.LazrsError:
            return
    raise ValueError(f"it holds more compressed points than the {count} that it declares")


def write_las_container(
    file: BinaryIO, container: LasContainer, records: np.ndarray, compress: bool
) -> None:
    """Write a file of (point_count, record_size) `records` to the empty, seekable `file`."""
    output, vlrs = LasContainer(container.header.copy(), []), list(container.vlrs)
    if compress:
        extra_size = records.shape[1] - PointFormat(output["point_format"]).size
        laz_vlr = lazrs.LazVlr.new_for_compression(output["point_format"], extra_size)
        vlrs.append(Vlr(0, *_LASZIP_ID, b"", bytes(laz_vlr.record_data())))
        output["point_format"] |= 0x80
    file.writelines([output.header, *(vlr.pack(_VLR_HEADER) for vlr in vlrs), container.user_data])
    output["point_offset"], output["vlr_count"] = file.tell(), len(vlrs)
    output["point_count"], output["record_size"] = records.shape
    is_legacy = container["point_format"] < 6 or "point_count" not in output
    output["legacy_point_count"] = len(records) if is_legacy else 0
    if not is_legacy:
        output["legacy_return_counts"] = [0] * 5
    if compress:
        compressor = lazrs.LasZipCompressor(file, laz_vlr)
        compressor.compress_many(records.reshape(-1))
        compressor.done()
    else:
        file.write(records.reshape(-1).data)
    trailer_offset = file.seek(0, io.SEEK_END)
    for name in ("waveform_offset", "evlr_offset"):
        offset = container[name] - container.trailer_offset
        output[name] = trailer_offset + offset if 0 <= offset < len(container.trailer) else 0
    file.write(container.trailer)
    file.seek(0)
    file.write(output.header)
