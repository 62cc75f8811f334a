"""Replaces the build host's include directories in the ROS wheels' CMake files with local ones."""

import re
import sys
import sysconfig
from pathlib import Path

import numpy as np

_BUILD_HOST_PATH = re.compile(r'/opt/python/[^;"]*')


def _get_local_directory(match: re.Match) -> str:
    if "include" not in match[0]:
        return match[0]
    return np.get_include() if "/numpy/" in match[0] else sysconfig.get_path("include")


if __name__ == "__main__":
    for path in Path(sys.prefix, "share").glob("*/cmake/*.cmake"):
        if _BUILD_HOST_PATH.search(text := path.read_text()):
            path.write_text(_BUILD_HOST_PATH.sub(_get_local_directory, text))
