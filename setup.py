# For pip, which installs the codec and the command without ROS. colcon uses CMakeLists.txt.
from setuptools import setup

setup()
