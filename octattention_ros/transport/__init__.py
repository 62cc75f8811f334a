"""Sender and receiver sessions, FEC, congestion control and statistics. Does not import ROS."""
