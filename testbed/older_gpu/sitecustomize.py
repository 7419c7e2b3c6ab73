"""Python imports this as it starts, once `variables` has put this folder on its path."""

import os

from testbed.older_gpu import VARIABLE, pose_as

pose_as(int(os.environ[VARIABLE]))
