"""Batches each topic's messages by GOP: a keyframe and the inter frames that depend on it."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from octattention_ros.bags.process_pool import MAX_PENDING_ITEMS
from octattention_ros.bags.records import Message, Record

_MAX_PENDING_BYTES = 1 << 28


class GopRole(NamedTuple):
    """Whether a message can start a GOP, and whether it can follow another message in one."""

    size: int  # bytes of its uncompressed cloud
    sequence: int  # its index on its topic
    can_start: bool = True
    can_follow: bool = True
    max_gop_length: float = math.inf


@dataclass
class GopBatch:
    """The messages of one GOP, which one task converts."""

    messages: list[tuple[Message, int]] = field(default_factory=list)  # with sequence numbers
    size: int = 0  # the sum of `GopRole.size`


def get_record_size(record: Record) -> int:
    return len(record.data) if isinstance(record, Message) else 0


def batch_into_gops(
    records: Iterable[Record],
    get_role: Callable[[Record], GopRole | None],
) -> Iterator[tuple[Record, GopBatch | None]]:
    """Yield each of `records` in order, with the complete batch that it starts, or None.

    `get_role` returns None for a record that is not converted. Later records are buffered until a
    batch is complete, so a batch ends early when the buffer is full. A message is in no batch if it
    cannot start one and its topic has no open batch.
    """
    pending_records: deque[tuple[Record, GopBatch | None, int]] = deque()
    open_batches: dict[str, GopBatch] = {}
    pending_bytes = 0
    for record in records:
        new_batch, size = None, get_record_size(record)
        if (role := get_role(record)) and isinstance(record, Message):
            name, size = record.topic.name, role.size
            if role.can_start and not (role.can_follow and name in open_batches):
                open_batches[name] = new_batch = GopBatch()
            if batch := open_batches.get(name):
                batch.messages.append((record, role.sequence))
                batch.size += size
                if len(batch.messages) >= role.max_gop_length:
                    del open_batches[name]
        pending_records.append((record, new_batch, size))
        pending_bytes += size
        while pending_records:
            oldest_record, batch, size = pending_records[0]
            if batch and open_batches.get(name := batch.messages[0][0].topic.name) is batch:
                if (
                    pending_bytes <= _MAX_PENDING_BYTES
                    and len(pending_records) <= MAX_PENDING_ITEMS
                ):
                    break
                del open_batches[name]
            pending_bytes -= pending_records.popleft()[2]
            yield oldest_record, batch
    yield from (entry[:2] for entry in pending_records)
