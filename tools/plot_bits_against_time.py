"""Plot bits a point against coding time on one core, for each model and for other codecs.

python tools/plot_bits_against_time.py semantickitti/ docs/bits-against-time.png
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np

from octattention_ros import codec, files
from octattention_ros.cloud import Cloud, count_valid_points
from octattention_ros.codec.verification import verify_reconstruction
from octattention_ros.evaluation.baselines import create_draco_codec
from octattention_ros.evaluation.timing import measure_median_ms, time_codecs

_MAX_ERROR = 0.02
_MODEL_COLOUR, _BASELINE_COLOUR = "#1f6feb", "#57606a"


class _CodecResult(NamedTuple):
    """Times are in units of Draco's encoding time."""

    encode_time: float
    decode_time: float
    bits_per_point: float


# Measured on SemanticKITTI in another run, beside Draco, on the same kind of processor.
_QUOTED_RESULTS = {
    "Spindle 1.2\n(lossy intensity)": _CodecResult(6.5, 0.32, 7.2),
    "Spindle 1.2, fast mode\n(lossy intensity)": _CodecResult(0.23, 0.12, 7.4),
    "Cloudini 1.6": _CodecResult(0.06, 0.03, 17.2),
}


def _measure_model(cloud: Cloud, model: str) -> _CodecResult:
    settings = {"model": model, "threads": 1, "device": "cpu", "max_error": _MAX_ERROR}
    data = codec.encode(cloud, **settings)
    verify_reconstruction(cloud.points, codec.decode(data), _MAX_ERROR)
    timings = time_codecs(cloud, settings)
    encode_time, decode_time = (np.median(x) / np.median(timings.draco) for x in timings[1:3])
    return _CodecResult(encode_time, decode_time, 8 * len(data) / count_valid_points(cloud.points))


def _measure_draco(cloud: Cloud) -> _CodecResult:
    draco = create_draco_codec(cloud, _MAX_ERROR)
    data = draco.encode()
    decode_time = measure_median_ms(lambda: draco.decode(data)) / measure_median_ms(draco.encode)
    return _CodecResult(1.0, decode_time, 8 * len(data) / count_valid_points(cloud.points))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    clouds = [files.read_cloud(path) for path in sorted(args.directory.glob("*.bin"))]
    models = {
        model: _CodecResult(*np.mean([_measure_model(cloud, model) for cloud in clouds], axis=0))
        for model in ("realtime", "fast", "best")
    }
    draco = _CodecResult(*np.mean([_measure_draco(cloud) for cloud in clouds], axis=0))
    measured = models | {"Draco\n(no order, no intensity)": draco}
    print(*measured.items(), sep="\n")

    figure, panels = plt.subplots(1, 2, figsize=(12, 4.6), sharey=True, layout="constrained")
    for index, (panel, title) in enumerate(zip(panels, ("Encoding", "Decoding"), strict=True)):
        for name, result in (measured | _QUOTED_RESULTS).items():
            colour = _MODEL_COLOUR if name in models else _BASELINE_COLOUR
            position = result[index], result.bits_per_point
            panel.plot(*position, "o", color=colour, mfc=colour if name in measured else "white")
            is_below = name in models or name.startswith("Spindle 1.2, fast")
            height = 24 if name.startswith("Draco") else 8  # clears the label of Spindle
            offset, alignment = ((0, -8), "top") if is_below else ((0, height), "bottom")
            text_style = {"ha": "center", "va": alignment, "fontsize": 8}
            panel.annotate(name, position, offset, textcoords="offset points", **text_style)
        panel.set(title=title, xscale="log", xlim=(0.015, 20), ylim=(0, 19))
        panel.set_xlabel("time on one core ÷ Draco's encoding time")
        panel.xaxis.set_major_formatter("{x:g}")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("bits a point")
    figure.suptitle("Filled: measured in one run. Hollow: quoted from another run.", fontsize=9)
    figure.savefig(args.output, dpi=110)


if __name__ == "__main__":
    main()
