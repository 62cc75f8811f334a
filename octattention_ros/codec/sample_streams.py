"""Small GOPs that tools/write_sample_frames.py encoded, as <model>.<stream>.<index>.oct."""

from pathlib import Path

SAMPLE_FRAME_DIRECTORY = Path(__file__).parent / "sample_frames"
SAMPLE_MODEL_NAMES = ("fast", "realtime", "best", "fast_format1")


def read_sample_frames(stream_name: str = "*") -> list[bytes]:
    """Return the frames of `stream_name`, as MODEL.STREAM, or of all streams, in decoding order."""
    paths = sorted(SAMPLE_FRAME_DIRECTORY.glob(f"{stream_name}.*.oct"))
    if not paths:
        raise FileNotFoundError(f"{SAMPLE_FRAME_DIRECTORY} has no file {stream_name}.*.oct")
    return [path.read_bytes() for path in paths]
