"""A progressive stream whose budget changes, as on a link."""

from support import create_sweep

from octattention_ros import codec
from octattention_ros.codec.encoder import geometry_mode_decision


def test_budget_changes_cause_no_further_sensor_search(monkeypatch):
    fit_sensors, cache_hits = geometry_mode_decision.fit_sensors, []

    def record_fit(*args):
        estimates = fit_sensors(*args)
        cache_hits.append(any(estimate.is_cached for estimate in estimates))
        return estimates

    points = create_sweep("velodyne_flat", 32, 1024)
    settings = {"model": "realtime", "fields": "x,y,z", "keep_order": False, "error_limit": 0.5}
    encoder = codec.Encoder(**settings, progressive=True)
    encoder.encode(points, 2500), encoder.encode(points, 2500)
    monkeypatch.setattr(geometry_mode_decision, "fit_sensors", record_fit)
    for max_bytes in (500, 700, 2500, 400, 5000):
        assert len(encoder.encode(points, max_bytes)) <= max_bytes
    assert set(cache_hits) == {True}
