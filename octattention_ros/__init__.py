# No API here: a colcon install replaces this file with the message generator's empty one.
import pkgutil

# A checkout or pip install finds `octattention_ros.msg` in a colcon install later on the path.
__path__ = pkgutil.extend_path(__path__, __name__)
