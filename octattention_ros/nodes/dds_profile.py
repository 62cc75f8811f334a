"""Generates the Fast DDS profile of a node process. Fast DDS reads one profile per process."""

import contextlib
import os
import shutil
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from xml.etree import ElementTree

from ament_index_python.packages import get_package_share_directory

MAX_DATAGRAM_BYTES = 1200  # lost IP fragments fill the kernel's reassembly buffer for 30 s
TRANSPORTS_VARIABLE = "FASTDDS_BUILTIN_TRANSPORTS"
PROFILE_VARIABLES = "FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE"
_IMPLICIT_PROFILES = "DEFAULT_FASTRTPS_PROFILES.xml", "DEFAULT_FASTDDS_PROFILES.xml"
_XML_NAMESPACE = "http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles"
_DISCOVERY_MULTICAST_ADDRESS = "239.255.0.1"  # the default peer, which a peer list replaces
_JAZZY_RCLPY_VERSION, _KILTED_RCLPY_VERSION = 7, 9
_DEFAULT_SEGMENT_BYTES, _MAX_SEGMENT_BYTES = 512 << 10, 16 << 20
_MIN_RECEIVE_BUFFER_BYTES, _MAX_RECEIVE_BUFFER_BYTES = 1 << 20, 32 << 20

_link_environment: dict[str, str] = {}  # set by apply_profile(), for the link's participant


def get_rclpy_major_version() -> int:
    """Identify the distribution. ROS_DISTRO is unset with ROS wheels and ambiguous on Rolling."""
    manifest = ElementTree.parse(Path(get_package_share_directory("rclpy"), "package.xml"))
    return int(manifest.findtext("version", "").partition(".")[0])


def get_profile_variable() -> str:
    """Fast DDS 2 reads only the first name. From Kilted on, that one logs a deprecation."""
    return PROFILE_VARIABLES[get_rclpy_major_version() >= _KILTED_RCLPY_VERSION]


def get_config_path(name: str) -> Path:
    return Path(get_package_share_directory("octattention_ros"), "config", name)


def _find_selected_profiles() -> list[Path]:
    named = [Path(path) for path in map(os.environ.get, PROFILE_VARIABLES) if path]
    return named + [path for path in map(Path, _IMPLICIT_PROFILES) if path.exists()]


def _is_shipped_profile(path: Path, name: str) -> bool:
    return path.is_file() and path.read_bytes() == get_config_path(name).read_bytes()


def find_user_profile() -> Path | None:
    """Return a profile that the user selected, other than the two that this package ships."""
    for path in _find_selected_profiles():
        if not any(_is_shipped_profile(path, name) for name in ("large_clouds.xml", "link.xml")):
            return path
    return None


def _read_receive_buffer_limit() -> int:
    try:
        return int(Path("/proc/sys/net/core/rmem_max").read_text())
    except OSError:  # older kernels hide it inside network namespaces; they cap the request
        return _MAX_RECEIVE_BUFFER_BYTES


def _create_transports(publishes_clouds: bool, buffer_bytes: int) -> dict[str, str]:
    """Return the XML of each transport descriptor's settings, by transport type."""
    is_loopback_only = os.environ.get("ROS_LOCALHOST_ONLY") == "1"
    # In this range rmw_fastrtps appends default transports, and each transport sends a copy.
    is_local = is_loopback_only or os.environ.get("ROS_AUTOMATIC_DISCOVERY_RANGE") == "LOCALHOST"
    transports = {}
    if publishes_clouds:
        free_bytes = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
        segment_bytes = max(_DEFAULT_SEGMENT_BYTES, min(_MAX_SEGMENT_BYTES, free_bytes // 8))
        transports["SHM"] = f"<segment_size>{segment_bytes}</segment_size>"
    elif not is_local:
        transports["SHM"] = ""
    needs_receive_buffer = not publishes_clouds and buffer_bytes >= _MIN_RECEIVE_BUFFER_BYTES
    if not is_local or (needs_receive_buffer and not os.environ.get("ROS_STATIC_PEERS")):
        transports["UDPv4"] = f"<receiveBufferSize>{buffer_bytes}</receiveBufferSize>"
        if is_loopback_only:
            transports["UDPv4"] += (
                "<interfaceWhiteList><address>127.0.0.1</address></interfaceWhiteList>"
            )
    return transports


def _format_static_peers() -> str:
    """Implement ROS_STATIC_PEERS on Humble, which lacks it, as later distributions do."""
    hosts = [host.strip() for host in os.environ.get("ROS_STATIC_PEERS", "").split(";")]
    if not any(hosts) or get_rclpy_major_version() >= _JAZZY_RCLPY_VERSION:
        return ""
    if os.environ.get("ROS_LOCALHOST_ONLY") == "1":
        return ""
    locators = "".join(
        f"<locator><udpv4><address>{_resolve_peer(host)}</address></udpv4></locator>"
        for host in [*filter(None, hosts), _DISCOVERY_MULTICAST_ADDRESS]
    )
    return f"<initialPeersList>{locators}</initialPeersList>"


def _resolve_peer(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except OSError as error:
        raise ValueError(f"cannot resolve {host!r} in ROS_STATIC_PEERS: {error}") from error


def _format_link_settings(publishes_clouds: bool) -> str:
    (lease,) = ElementTree.parse(get_config_path("link.xml")).findall(".//{*}discovery_config")
    lease_text = ElementTree.tostring(lease, "unicode", default_namespace=_XML_NAMESPACE)
    settings = f"<builtin>{lease_text}{_format_static_peers()}</builtin>"
    if not publishes_clouds:  # the property applies to the node's own domain too
        settings += (
            "<propertiesPolicy><properties><property><name>fastdds.max_message_size</name>"
            f"<value>{MAX_DATAGRAM_BYTES}</value></property></properties></propertiesPolicy>"
        )
    return settings


def apply_profile(directory: Path, publishes_clouds: bool, uses_link: bool) -> None:
    """Write a profile into `directory` and select it, unless the user has selected their own.

    Call this before the process creates its first node, and keep `directory` until then.
    """
    if find_user_profile():
        return
    selected_paths = _find_selected_profiles()
    uses_link |= any(_is_shipped_profile(path, "link.xml") for path in selected_paths)
    prefers_shm = any(_is_shipped_profile(path, "large_clouds.xml") for path in selected_paths)
    descriptors, settings = "", _format_link_settings(publishes_clouds) if uses_link else ""

    if not any(map(os.environ.get, (TRANSPORTS_VARIABLE, "ROS_DISCOVERY_SERVER"))):
        buffer_bytes = min(_read_receive_buffer_limit(), _MAX_RECEIVE_BUFFER_BYTES)
        transports = _create_transports(publishes_clouds, buffer_bytes)
        descriptors = "".join(
            f"<transport_descriptor><transport_id>{kind}</transport_id><type>{kind}</type>"
            f"{options}</transport_descriptor>"
            for kind, options in transports.items()
        )
        if transports:
            identifiers = "".join(f"<transport_id>{kind}</transport_id>" for kind in transports)
            settings += f"<userTransports>{identifiers}</userTransports>"
        can_use_udp = "UDPv4" in transports and buffer_bytes >= _MIN_RECEIVE_BUFFER_BYTES
        if can_use_udp and not publishes_clouds and not prefers_shm:
            # Without a shared-memory locator, local publishers bypass their 512 KiB segment.
            settings += (
                "<defaultUnicastLocatorList><locator><udpv4/></locator></defaultUnicastLocatorList>"
            )
        if uses_link and publishes_clouds and get_rclpy_major_version() >= _JAZZY_RCLPY_VERSION:
            # A participant sends at most the smallest max_msg_size of its transports, but each
            # transport receives up to its own. So an extra SHM transport limits only sending.
            os.environ[TRANSPORTS_VARIABLE] = "NONE"
            _link_environment[TRANSPORTS_VARIABLE] = f"SHM?max_msg_size={MAX_DATAGRAM_BYTES}"
        else:
            settings += "<useBuiltinTransports>false</useBuiltinTransports>"

    path = directory / "profile.xml"
    path.write_text(
        f'<profiles xmlns="{_XML_NAMESPACE}">'
        + (f"<transport_descriptors>{descriptors}</transport_descriptors>" if descriptors else "")
        + '<participant profile_name="octattention" is_default_profile="true">'
        + f"<rtps>{settings}</rtps></participant></profiles>"
    )
    for name in PROFILE_VARIABLES:
        os.environ.pop(name, None)
    os.environ[get_profile_variable()] = str(path)


@contextlib.contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def use_link_transports() -> contextlib.AbstractContextManager[None]:
    """Limit the datagrams that are sent by a participant created inside this context."""
    return override_environment(_link_environment)
