"""The packet syntax, and the division of a frame into packets.

A frame has two layers: a coarse prefix and the fine remainder. Each has a separate Reed-Solomon
code, and each packet carries one shard of both. So any few packets recover the coarse layer, and
any sufficiently large set recovers the complete frame.
"""

import struct
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from octattention_ros.transport.adapter import LinkProperties
from octattention_ros.transport.reed_solomon import recover_shards

PACKET_VERSION = 1
MAX_SHARD_COUNT = 16384
MAX_PAYLOAD_BYTES = 1045  # receivers of version 1 reject more
SERIAL_MODULUS, SEQUENCE_MODULUS, TIMESTAMP_MODULUS = 1 << 16, 1 << 32, 1 << 32
_CRC = struct.Struct("<I")


class WireSyntax:
    """A little-endian record: a version byte, named fields, an optional payload and a CRC-32."""

    def __init__(self, record_name: str, *fields: tuple[str, str]) -> None:
        """`fields` are (name, `struct` format character) pairs in wire order."""
        self._record_name, self._field_names = record_name, [name for name, _ in fields]
        self._header = struct.Struct("<B" + "".join(code for _, code in fields))
        self.overhead_bytes = self._header.size + _CRC.size

    def pack(self, values: Mapping[str, float], payload: bytes = b"") -> bytes:
        """Serialise `values`, which are keyed by field name, and `payload`."""
        header = self._header.pack(PACKET_VERSION, *(values[name] for name in self._field_names))
        return append_crc(header + payload)

    def unpack(self, data: bytes) -> tuple[dict, bytes]:
        """Return the values by field name, and the payload. Raise ValueError for invalid `data`."""
        name, body = self._record_name, bytes(data[: -_CRC.size])
        if len(data) < self.overhead_bytes:
            raise ValueError(
                f"{name} size must be at least {self.overhead_bytes} bytes, got {len(data)}"
            )
        if append_crc(body) != bytes(data):
            raise ValueError(f"{name} of {len(data)} bytes is corrupt: its CRC does not match")
        version, *values = self._header.unpack_from(body)
        if version != PACKET_VERSION:
            raise ValueError(f"{name} version must be {PACKET_VERSION}, got {version}")
        return dict(zip(self._field_names, values, strict=True)), body[self._header.size :]


_PACKET_SYNTAX = WireSyntax(
    "packet",
    ("stream_id", "I"),
    ("sequence", "I"),
    ("serial", "H"),
    ("sent_ms", "I"),
    ("shard_index", "H"),
    ("shard_count", "H"),
    ("coarse_size", "I"),
    ("coarse_data_shard_count", "H"),
    ("fine_size", "I"),
    ("fine_data_shard_count", "H"),
)


class FecLayer(NamedTuple):
    size: int  # bytes
    data_shard_count: int  # any this many packets recover the layer

    @property
    def shard_size(self) -> int:
        """Bytes per packet. It is even, since the code operates on 16-bit words."""
        return 2 * -(-self.size // (2 * self.data_shard_count))


class FecLayout(NamedTuple):
    shard_count: int  # data and parity shards of each layer, and so the number of packets
    coarse: FecLayer
    fine: FecLayer

    @property
    def payload_size(self) -> int:
        return self.coarse.shard_size + self.fine.shard_size


class Packet(NamedTuple):
    stream_id: int
    sequence: int  # numbers the stream's frames
    serial: int  # numbers the stream's packets
    sent_ms: int  # on the sender's clock
    shard_index: int
    fec_layout: FecLayout
    payload: bytes

    def compute_wire_size(self, link: LinkProperties) -> int:
        """Return the bytes that this packet occupies on `link`, with all headers."""
        return compute_packet_overhead(link) + len(self.payload)

    def to_bytes(self) -> bytes:
        layout = self.fec_layout
        values = {
            "stream_id": self.stream_id,
            "sequence": self.sequence,
            "serial": self.serial,
            "sent_ms": self.sent_ms,
            "shard_index": self.shard_index,
            "shard_count": layout.shard_count,
            "coarse_size": layout.coarse.size,
            "coarse_data_shard_count": layout.coarse.data_shard_count,
            "fine_size": layout.fine.size,
            "fine_data_shard_count": layout.fine.data_shard_count,
        }
        return _PACKET_SYNTAX.pack(values, self.payload)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Packet":
        """Parse `data`. Raise ValueError if it is corrupt or inconsistent."""
        values, payload = _PACKET_SYNTAX.unpack(data)
        for name, minimum, maximum in (
            ("shard_count", 1, MAX_SHARD_COUNT),
            ("fine_data_shard_count", 1, values["shard_count"]),
            ("coarse_data_shard_count", 1, values["fine_data_shard_count"]),
            ("shard_index", 0, values["shard_count"] - 1),
        ):
            if not minimum <= (value := values[name]) <= maximum:
                raise ValueError(f"packet {name} must be in {minimum}..{maximum}, got {value}")
        layout = FecLayout(
            shard_count=values["shard_count"],
            coarse=FecLayer(values["coarse_size"], values["coarse_data_shard_count"]),
            fine=FecLayer(values["fine_size"], values["fine_data_shard_count"]),
        )
        if (size := len(payload)) > MAX_PAYLOAD_BYTES:
            raise ValueError(f"packet payload size must be in 0..{MAX_PAYLOAD_BYTES}, got {size}")
        if size != layout.payload_size:
            raise ValueError(f"packet payload size must be {layout.payload_size}, got {size}")
        return cls(
            stream_id=values["stream_id"],
            sequence=values["sequence"],
            serial=values["serial"],
            sent_ms=values["sent_ms"],
            shard_index=values["shard_index"],
            fec_layout=layout,
            payload=payload,
        )


def append_crc(body: bytes) -> bytes:
    return body + _CRC.pack(zlib.crc32(body))


def compute_packet_overhead(link: LinkProperties) -> int:
    """Return the bytes of each packet on `link` that are not payload."""
    return _PACKET_SYNTAX.overhead_bytes + link.overhead_bytes


def compute_wrapped_difference(newer: int, older: int, modulus: int) -> int:
    """Return `newer - older` modulo `modulus`, in the range -modulus/2..modulus/2 - 1."""
    return (newer - older + modulus // 2) % modulus - modulus // 2


def packetise_frame(data: bytes, layout: FecLayout) -> list[bytes]:
    """Return the `layout.shard_count` packet payloads that carry `data`."""
    coarse_shards = _encode_layer(data[: layout.coarse.size], layout.coarse, layout.shard_count)
    fine_shards = _encode_layer(data[layout.coarse.size :], layout.fine, layout.shard_count)
    return list(map(bytes.__add__, coarse_shards, fine_shards))


def reassemble_frame(payloads: Mapping[int, bytes], layout: FecLayout) -> bytes:
    """Return the layers that `payloads`, keyed by shard index, suffice to recover."""
    boundary, data = layout.coarse.shard_size, b""
    for layer, span in (layout.coarse, slice(boundary)), (layout.fine, slice(boundary, None)):
        if len(payloads) < layer.data_shard_count:
            break
        data += _decode_layer({index: payload[span] for index, payload in payloads.items()}, layer)
    return data


def _encode_layer(data: bytes, layer: FecLayer, shard_count: int) -> list[bytes]:
    """Split `data` into zero-padded data shards, and append parity up to `shard_count`."""
    if not (shard_size := layer.shard_size):
        return [b""] * shard_count
    data = data.ljust(shard_size * layer.data_shard_count, b"\0")
    data_shards = [data[start : start + shard_size] for start in range(0, len(data), shard_size)]
    if shard_count > len(data_shards):
        return recover_shards(dict(enumerate(data_shards)), shard_count)
    return data_shards


def _decode_layer(shards: dict[int, bytes], layer: FecLayer) -> bytes:
    """Return the bytes of `layer` from at least `layer.data_shard_count` shards, by index."""
    shards = dict(sorted(shards.items())[: layer.data_shard_count])
    if not layer.size or max(shards) < layer.data_shard_count:
        return b"".join(shards.values())[: layer.size]
    return b"".join(recover_shards(shards, layer.data_shard_count))[: layer.size]
