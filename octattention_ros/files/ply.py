"""PLY files. The vertices are the cloud; comments and other elements are its metadata."""

from typing import BinaryIO

import msgpack
import numpy as np

from octattention_ros.cloud import Cloud, get_field_layouts, pack_columns
from octattention_ros.files.headers import (
    PADDING_NAME,
    check_unique_names,
    is_writable_name,
    pack_file_columns,
    pack_for_writing,
    split_header,
)
from octattention_ros.files.ply_elements import (
    STANDARD_TYPE_NAMES,
    TYPE_NAMES,
    ElementReader,
    PlyElement,
    parse_ply_header,
)

_EXTRAS_KEY = "ply_extras"
_MESH_ELEMENTS = ("face", "tristrips", "edge")


def read_cloud(file: BinaryIO, _name: str) -> Cloud:
    lines, body = split_header(file.read(), "end_header")
    encoding, comments, elements = parse_ply_header(lines)
    for element in elements:
        if element.record_count and element.name.lower() in _MESH_ELEMENTS:
            raise ValueError(
                f"it is a mesh: {element.record_count} {element.name!r} elements would be lost"
            )
    if (vertex_element_count := [element.name for element in elements].count("vertex")) != 1:
        raise ValueError(f"it must declare one 'vertex' element, got {vertex_element_count}")
    reader, other_elements = ElementReader(body, encoding, elements), []
    for element in elements:
        if element.name == "vertex":
            points, metadata = pack_file_columns(_read_vertices(reader, element))
        elif element.record_count and element.properties:
            other_elements.append((element.declaration, reader.read_bytes(element)))
    reader.check_end()
    if comments or other_elements or not _has_standard_types(points):
        metadata[_EXTRAS_KEY] = msgpack.packb((comments, other_elements))
    return Cloud(points, metadata=metadata)


def _read_vertices(reader: ElementReader, element: PlyElement) -> dict[str, np.ndarray]:
    check_unique_names(entry.name for entry in element.properties)
    columns = {
        entry.name: values
        for entry, values in zip(element.properties, reader.read_columns(element), strict=True)
        if entry.name != PADDING_NAME and 0 not in values.shape[1:]
    }
    if not columns:
        raise ValueError("its vertices have no properties")
    return columns


def _has_standard_types(points: np.ndarray) -> bool:
    return all(field.type[1:] in STANDARD_TYPE_NAMES for field in get_field_layouts(points.dtype))


def _unpack_extras(cloud: Cloud) -> tuple[list[bytes], list[tuple[bytes, bytes]]]:
    """Return the comment lines, and each other element's header lines and little-endian data."""
    if _EXTRAS_KEY not in cloud.metadata:
        return [], []
    comments, other_elements = msgpack.unpackb(cloud.metadata[_EXTRAS_KEY])
    return comments, other_elements


def has_vertex_indices(cloud: Cloud) -> bool:
    """Return whether a kept element, such as `range_grid`, refers to vertices by index."""
    return any(b"vertex" in declaration for declaration, _ in _unpack_extras(cloud)[1])


def write_cloud(file: BinaryIO, _name: str, cloud: Cloud) -> None:
    points = pack_for_writing(cloud)
    # Few programs read 64-bit integers, so they are written only if the source PLY had them.
    type_names = TYPE_NAMES if _EXTRAS_KEY in cloud.metadata else STANDARD_TYPE_NAMES
    comments, other_elements = _unpack_extras(cloud)
    lines = [b"ply", b"format binary_little_endian 1.0", *comments]
    lines.append(b"element vertex %d" % len(points))
    columns = {}
    for name, type_code, _, shape in get_field_layouts(points.dtype):
        if len(shape) > 1 or type_code[1:] not in type_names or not is_writable_name(name):
            raise ValueError(
                f"a PLY file cannot hold the field {name!r} of type {points.dtype[name]}; try .pcd"
            )
        if shape:
            columns[f"{name} length"] = np.full(len(points), shape[0], np.uint32)
        columns[name] = points[name]
        prefix = "property list uint" if shape else "property"
        lines.append(f"{prefix} {type_names[type_code[1:]]} {name}".encode())
    lines += [declaration for declaration, _ in other_elements]
    records = (
        points if len(columns) == len(get_field_layouts(points.dtype)) else pack_columns(columns)
    )
    file.writelines([b"\n".join([*lines, b"end_header\n"]), records.view(np.uint8).data])
    file.writelines(data for _, data in other_elements)
