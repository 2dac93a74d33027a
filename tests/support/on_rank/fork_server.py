"""Imports the modules in its arguments once, and then forks the ranks of one job after another.

A line of input describes a job. It answers with the ranks' process ids, and then their exit codes.
"""

import importlib
import json
import os
import runpy
import sys


def serve():
    """Returns a job and a rank's variables in each child, which then ends as any program does."""
    for line in sys.stdin:
        job, children = json.loads(line), []
        for variables in job["variables"]:
            if (child := os.fork()) == 0:
                return job, variables
            children.append(child)
        print(json.dumps(children), flush=True)
        codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        print(json.dumps(codes), flush=True)
    os._exit(0)


for name in sys.argv[1:]:
    importlib.import_module(name)
job, variables = serve()
os.setsid()
os.chdir(variables["TEST_FOLDER"])
os.environ.update(variables)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
for stream in (1, 2):
    os.dup2(os.open("output", os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
sys.argv = [job["script"]]
sys.path.insert(0, os.path.dirname(job["script"]))
kept_until_exit = runpy.run_path(job["script"], run_name="__main__")
