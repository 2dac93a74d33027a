"""One rank that never imports hpcdl: writes down what it was given."""

import json
import os
import socket
import sys

report = dict(os.environ, argv=sys.argv[1:], cwd=os.getcwd(), prefix=sys.prefix)
report.update(host=socket.gethostname(), cpus=sorted(os.sched_getaffinity(0)), uid=os.getuid())
with open("/proc/self/maps") as maps:
    report["has_libmpi"] = "libmpi" in maps.read()
with open(f"report-{socket.gethostname()}-{os.getpid()}.json", "w") as file:
    json.dump(report, file)
