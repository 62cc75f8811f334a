"""Receipts: records of the input that each output of a batch conversion was verified against."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from octattention_ros import files
from octattention_ros.bags.bag_reader import BagReader
from octattention_ros.bags.layout import list_bag_files
from octattention_ros.bags.records import BagStatistics

RECEIPT_DIRECTORY_NAME = ".octattention-receipts"
_BLOCK_BYTES = 1 << 20


class Receipt(NamedTuple):
    input_hash: str
    output_hash: str
    input_message_count: int
    input_digest: str
    options: dict[str, Any]
    is_complete: bool


def hash_files(path: Path) -> str:
    """Return the SHA-256 of the relative names and contents of the files of the bag at `path`."""
    digest = hashlib.sha256()
    for file_path in list_bag_files(path):
        name = str(file_path).removeprefix(str(path))
        digest.update(ascii((name, file_path.stat().st_size)).encode())
        if not file_path.is_file():
            raise ValueError(f"{file_path} is not a regular file")
        with file_path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()


def get_receipt_path(receipt_directory: Path, target: Path) -> Path:
    relative_path = target.absolute().relative_to(receipt_directory.parent)
    return receipt_directory / f"{hashlib.sha256(os.fsencode(relative_path)).hexdigest()}.json"


def read_receipt(path: Path) -> Receipt | None:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return Receipt(**json.loads(path.read_bytes()))
    return None


def write_receipt(path: Path, receipt: Receipt) -> None:
    path.parent.mkdir(exist_ok=True)
    with files.open_atomic_output(path, overwrite=True) as file:
        file.write(json.dumps(receipt._asdict(), indent=1).encode())


def is_extended_by(receipt: Receipt, source: BagReader) -> bool:
    """Return whether `source` starts with the messages of the input that `receipt` records."""
    statistics = BagStatistics()
    for record in source.read_records():
        if statistics.message_count == receipt.input_message_count:
            break
        statistics.add(record)
    return statistics.digest == receipt.input_digest
