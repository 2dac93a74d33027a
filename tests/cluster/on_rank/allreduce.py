"""One rank of test_training.py: sums across the job and reports its place in it."""

import json
import os
from pathlib import Path

import numpy as np

import hpcdl

hpcdl.init()
values = np.arange(1000, dtype=np.float32)
total = hpcdl.allreduce(values * (hpcdl.rank() + 1), op=hpcdl.Sum)
np.testing.assert_array_equal(total, values * sum(range(1, hpcdl.size() + 1)))
place = [hpcdl.rank(), hpcdl.size(), hpcdl.local_rank(), hpcdl.local_size()]
names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
assert "RANK" not in os.environ or [int(os.environ[name]) for name in names] == place
Path(f"rank{hpcdl.rank()}.json").write_text(json.dumps(place))
