"""Imports small_gicp on first use. pip omits it on Python 3.15, where it has no wheel."""

from types import ModuleType


def import_small_gicp() -> ModuleType:
    """Return the module, or raise ModuleNotFoundError with the install step."""
    try:
        import small_gicp
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "registration needs the Python package small_gicp: run `pip install small_gicp`, which"
            " on Python 3.15 needs a C++ compiler and Eigen (`apt install g++ libeigen3-dev`)",
            name="small_gicp",
        ) from error
    return small_gicp
