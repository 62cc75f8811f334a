"""Estimates the scan curves of a Livox or MEMS scanner from x, y and z alone.

1. `calibration` searches a sample for the sensor's position (`origin_fit`), and for the number of
   lasers and their relative directions (`laser_array`). Later sweeps reuse the result.
2. `packet_order` restores the firing order of a cloud that was sorted by time.
3. `firing_tracker` assigns each return to a laser and a firing, with `slot_search`.

`estimator` combines these steps. The curves themselves depend on the error bound, so
`codec/encoder/scan_curve_fit.py` fits them.
"""
