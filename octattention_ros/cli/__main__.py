import sys

from octattention_ros.cli import main

sys.exit(main())
