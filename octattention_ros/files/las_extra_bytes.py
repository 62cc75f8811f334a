"""The dimensions that follow the standard ones in a LAS point record."""

import struct
from typing import NamedTuple

import numpy as np
from laspy import PointFormat

from octattention_ros.files.las_container import LasContainer, Vlr
from octattention_ros.settings import AXES

_VLR_KEY = (b"LASF_Spec", 4)
_DESCRIPTOR = struct.Struct("<2xBB32s76x3d3d32x")  # type, options, name, scales, offsets
_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")
_SCALE_OPTION, _OFFSET_OPTION = 8, 16
_MAX_NAME_SIZE = 32
_MAX_RECORD_SIZE = _MAX_VLR_SIZE = 65535


class DimensionScaling(NamedTuple):
    """A stored value means `value * scales + offsets`."""

    scales: np.ndarray
    offsets: np.ndarray


class ExtraDimension(NamedTuple):
    name: str
    dtype: np.dtype
    byte_offset: int
    scaling: DimensionScaling | None = None

    def get_view(self, records: np.ndarray) -> np.ndarray:
        """Return the stored values in (n, record_size) bytes, as a writable view."""
        layout = {"names": ["value"], "formats": [self.dtype], "offsets": [self.byte_offset]}
        dtype = np.dtype({**layout, "itemsize": records.shape[1]})  # type: ignore[call-overload]
        return records.reshape(-1).view(dtype)["value"]

    def apply_scaling(self, stored_values: np.ndarray) -> np.ndarray:
        return (
            stored_values * self.scaling.scales + self.scaling.offsets
            if self.scaling
            else stored_values
        )

    def remove_scaling(self, values: np.ndarray) -> np.ndarray:
        if self.scaling:
            values = (values - self.scaling.offsets) / self.scaling.scales
            values = values if self.dtype.base.kind == "f" else np.rint(values)
        return values.astype(self.dtype.base)


def parse_extra_dimensions(container: LasContainer) -> list[ExtraDimension]:
    """Return dimensions with unique names that cover all extra bytes of a record."""
    point_format = PointFormat(container["point_format"])
    data = next((vlr.data for vlr in container.vlrs if vlr.key == _VLR_KEY), b"")
    descriptors = _DESCRIPTOR.iter_unpack(data[: len(data) - len(data) % _DESCRIPTOR.size])
    names, offset, dimensions = {*AXES, *point_format.dimension_names}, point_format.size, []

    def append_dimension(
        name: str, dtype: np.dtype, scaling: DimensionScaling | None = None
    ) -> int:
        while not name or name in names:  # The descriptor keeps the original name.
            name += "_extra"
        names.add(name)
        dimensions.append(ExtraDimension(name, dtype, offset, scaling))
        return offset + dtype.itemsize

    for type_id, options, name, *numbers in descriptors:
        count = (type_id - 1) // len(_TYPES) + 1 if type_id else options
        dtype = _create_dtype(_TYPES[(type_id - 1) % len(_TYPES)] if type_id else "u1", count)
        if not count or type_id > 30 or offset + dtype.itemsize > container["record_size"]:
            break
        scaling = None
        if type_id and options & (_SCALE_OPTION | _OFFSET_OPTION):
            scaling = DimensionScaling(
                np.array(numbers[:count] if options & _SCALE_OPTION else [1.0]),
                np.array(numbers[3 : 3 + count] if options & _OFFSET_OPTION else [0.0]),
            )
        offset = append_dimension(name.partition(b"\0")[0].decode(errors="replace"), dtype, scaling)
    if undescribed_size := container["record_size"] - offset:
        append_dimension("ExtraBytes", _create_dtype("u1", undescribed_size))
    return dimensions


def _create_dtype(code: str, count: int) -> np.dtype:
    return np.dtype((f"<{code}", () if count == 1 else (count,)))


def add_extra_dimension(container: LasContainer, name: str, dtype: np.dtype) -> None:
    count, code = dtype.itemsize // dtype.base.itemsize, dtype.base.str[1:]
    is_typed, is_bytes = code in _TYPES and count <= 3, code == "u1" and count < 256
    data = next((vlr.data for vlr in container.vlrs if vlr.key == _VLR_KEY), b"")
    if (
        not (is_typed or is_bytes)
        or dtype.ndim > 1
        or len(name.encode()) > _MAX_NAME_SIZE
        or len(data) + _DESCRIPTOR.size > _MAX_VLR_SIZE
        or container["record_size"] + dtype.itemsize > _MAX_RECORD_SIZE
    ):
        raise ValueError(f"a LAS file cannot hold the field {name!r} of type {dtype}; try .pcd")
    type_id = _TYPES.index(code) + 1 + len(_TYPES) * (count - 1) if is_typed else 0
    data += _DESCRIPTOR.pack(type_id, 0 if is_typed else count, name.encode(), *[0.0] * 6)
    container.vlrs = [vlr for vlr in container.vlrs if vlr.key != _VLR_KEY]
    container.vlrs.append(Vlr(0, *_VLR_KEY, b"Extra Bytes Record", data))
    container["record_size"] += dtype.itemsize
