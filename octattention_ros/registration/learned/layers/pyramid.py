"""Resolution pyramids for a pair of surfaces."""

from octattention_ros.registration.surface import COARSE_POINT_COUNT, Surface

_COARSEST_SPACING = 0.6  # metres: a typical initial error is at most a few such spacings
_MAX_COUNT_RATIO = 2.5  # limits the larger cloud to this multiple of COARSE_POINT_COUNT
_SIMILAR_SPACING_RATIO = 1.25  # spacings within this ratio are not equalised
_MIN_POINT_COUNT = 500  # smaller surfaces are not downsampled


def equalise_spacing(source: Surface, target: Surface) -> tuple[Surface, Surface]:
    """Return coarse versions of both surfaces with similar spacing, on which features depend."""
    if source.coarse.spacing < target.coarse.spacing:
        return equalise_spacing(target, source)[::-1]
    if (ratio := source.coarse.spacing / target.coarse.spacing) < _SIMILAR_SPACING_RATIO:
        return source.coarse, target.coarse
    larger = source.downsample(int(COARSE_POINT_COUNT * min(ratio, _MAX_COUNT_RATIO)))
    smaller = target.coarse
    point_count = len(smaller.points) * (smaller.spacing / larger.spacing) ** 2
    return larger, smaller.downsample(max(int(point_count), _MIN_POINT_COUNT))


def build_pyramid(source: Surface, target: Surface) -> list[tuple[Surface, Surface]]:
    """Return (source, target) levels, coarsest first: one for a street, several for a room."""
    levels = [equalise_spacing(source, target)]
    while all(
        surface.spacing < _COARSEST_SPACING and len(surface.points) > _MIN_POINT_COUNT
        for surface in levels[0]
    ):
        source, target = (surface.downsample(len(surface.points) // 3) for surface in levels[0])
        levels.insert(0, (source, target))
    return levels
