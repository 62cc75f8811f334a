"""The depth image: the partition for depth cameras and elevation grids."""
