"""A folder for the ranks' PYTHONPATH, so that `--backend hpcdl` reaches any Python."""

import os

FOLDER = os.path.dirname(__file__)
