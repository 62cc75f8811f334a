"""Estimates the model of a spinning LiDAR from the points of one sweep.

Only the encoder runs the fit, in platform-dependent floating point. A poor fit increases the bit
rate; it does not affect the error bound. `estimator` is the entry point. The steps are:

1. Exclude zero-range returns (`zero_range_returns`).
2. Without a cached calibration, search for the point order, the source of ring indices and the pose
   (`hypothesis_search`, `initial_pose`).
3. Assign each return to a ring (`ring_assignment`), and score the assignment by fitting a cone to
   each ring (`cone_fit`, `pose_refinement`).
4. Assign each return to a column (`ring_major`, `firing_major` or `unordered_firings`).
5. Fit the laser calibration, column azimuths and motion to that grid (`grid_assignment`,
   `azimuth_fit`).

While the calibration of the previous sweep holds, `tracking` replaces steps 2 to 5.

Conventions: lengths are in metres, angles in radians, and times in revolutions from the middle of
the sweep. `xyz` is (3, n) in the cloud's frame, and `sensor_xyz` is (3, n) in the sensor frame,
whose z axis is the rotation axis. A radius is a distance from that axis. Azimuths are unwrapped, so
they are continuous in time. `offsets` is (2, rows): each laser's azimuth offset and horizontal
offset. A pose is (3, 6): a position and a Gibbs vector, each quadratic in time.
"""
