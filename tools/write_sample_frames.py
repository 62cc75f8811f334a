"""Rewrite the sample frames with which a decoder warms up its kernels and verifies a GPU.

python tools/write_sample_frames.py [MODEL ...]   # default: the format 2 models
"""

import sys

from octattention_ros.codec.kernel_warmup import encode_warmup_streams
from octattention_ros.codec.sample_streams import SAMPLE_FRAME_DIRECTORY, SAMPLE_MODEL_NAMES
from octattention_ros.models.weights import ModelFamily, load_weights


def main() -> None:
    format2_models = (
        name for name in SAMPLE_MODEL_NAMES if load_weights(name).family == ModelFamily.DENSE
    )
    for model in sys.argv[1:] or format2_models:
        for stream_name, frames in encode_warmup_streams(model, gop_length=3):
            for index, data in enumerate(frames):
                (SAMPLE_FRAME_DIRECTORY / f"{model}.{stream_name}.{index}.oct").write_bytes(data)


if __name__ == "__main__":
    main()
