"""A stand-in for MVAPICH2's mpirun_rsh, which no registry has. It keeps that launcher's traps.

It reaches other nodes by ssh, with one shell string in which the directory, LD_LIBRARY_PATH and
NAME=value are unquoted and the arguments are quoted without escaping. --export-all is applied
last. The exit status is 0 or 1, and only the processes that it started are signalled. It speaks
enough PMI-1 to start a real MPI of the MPICH family.
"""

import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from itertools import groupby

SELF = f"{sys.executable} -S {os.path.realpath(__file__)}"


def parse(words):
    options = {}
    while words[0].startswith("-"):
        name = words.pop(0).lstrip("-")
        if name not in ("np", "hostfile", "export", "export-all"):
            sys.exit(f"mpirun_rsh: unrecognized option '{name}'")
        options[name] = words.pop(0) if name in ("np", "hostfile") else True
    size = int(options["np"])
    if "hostfile" in options:
        with open(options["hostfile"]) as file:
            *lines, unfinished = file.read().split("\n")
        if unfinished or any(" " in line for line in lines):
            sys.exit("Error parsing hostfile")
        entries = [line.split(":") for line in lines]
        slots = [host for host, *count in entries for _ in range(int(count[0]) if count else 1)]
    else:
        slots = [words.pop(0) for _ in range(size)]
    pairs = []
    while "=" in words[0]:
        pairs.append(words.pop(0))
    return options, [slots[rank % len(slots)] for rank in range(size)], pairs, words


def serve(connection, options, hosts, store, barrier):
    """Gives a node its environment, or answers a rank's PMI requests."""
    stream = connection.makefile("rw")
    for line in stream:
        request = dict(word.split("=", 1) for word in line.split())
        command = request["cmd"]
        if command == "put":
            store[request["key"]] = request["value"]
        if command == "barrier_in":
            barrier.wait()
        found = store.get(request.get("key"))
        exported = dict(os.environ) if options.keys() & {"export", "export-all"} else {}
        answers = {
            "environment": json.dumps([exported, "export-all" in options]),
            "initack": f"cmd=initack\ncmd=set size={len(hosts)}\n"
            f"cmd=set rank={request.get('pmiid')}\ncmd=set debug=0",
            "init": "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0",
            "get_maxes": "cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=1024",
            "get_appnum": "cmd=appnum appnum=0",
            "get_universe_size": f"cmd=universe_size size={len(hosts)}",
            "get_my_kvsname": f"cmd=my_kvsname kvsname=kvs_{os.getpid()}",
            "put": "cmd=put_result rc=0",
            "get": f"cmd=get_result rc=0 value={found}" if found else "cmd=get_result rc=-1",
            "barrier_in": "cmd=barrier_out",
            "finalize": "cmd=finalize_ack",
        }
        if command == "abort":
            os._exit(1)
        print(answers[command], file=stream, flush=True)


def in_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def all_succeed(processes):
    """Returns at the first failure."""
    codes = queue.Queue()
    for process in processes:
        in_background(lambda each: codes.put(each.wait()), process)
    return all(codes.get() == 0 for _ in processes)


def launch(words):
    options, hosts, pairs, program = parse(words)
    nodes = list(dict.fromkeys(hosts))
    blocks = ",".join(f"({nodes.index(host)},1,{len(list(run))})" for host, run in groupby(hosts))
    shared = ({"PMI_process_mapping": f"(vector,{blocks})"}, threading.Barrier(len(hosts)))
    own_name = socket.gethostname()
    listener = socket.create_server((own_name, 0))

    def accept():
        while True:
            in_background(serve, listener.accept()[0], options, hosts, *shared)

    in_background(accept)
    spawners = []
    for index, node in enumerate(nodes):
        ranks = ",".join(str(rank) for rank, host in enumerate(hosts) if host == node)
        text = " ".join(
            [
                f"cd {os.getcwd()}; env LD_LIBRARY_PATH={os.environ.get('LD_LIBRARY_PATH', '')}",
                f"{SELF} --spawn {own_name}:{listener.getsockname()[1]}",
                f"{index} {len(hosts)} {ranks} {len(pairs)}",
                *pairs,
                *(f"'{word}'" for word in program),
            ]
        )
        shell = ["bash", "-c"] if node == own_name else ["/usr/bin/ssh", "-q", node]
        spawners.append(subprocess.Popen([*shell, text], stdin=subprocess.DEVNULL))
    return 0 if all_succeed(spawners) else 1


def spawn(address, node, size, ranks, pair_count, *words):
    """Starts one node's ranks, and ends them when the launcher goes away."""
    pairs, program = words[: int(pair_count)], words[int(pair_count) :]
    stream = socket.create_connection(address.split(":")).makefile("rw")
    print("cmd=environment", file=stream, flush=True)
    exported, overwrites = json.loads(stream.readline())
    own = {**os.environ, **dict(pair.split("=", 1) for pair in pairs)}
    environment = {**own, **exported} if overwrites else {**exported, **own}
    ranks = ranks.split(",")
    environment.update(PMI_PORT=address, MV2_NODE_ID=node, MV2_COMM_WORLD_SIZE=size)
    environment.update(MPIRUN_RSH_LAUNCH="1", MV2_COMM_WORLD_LOCAL_SIZE=str(len(ranks)))
    processes = []
    for local, rank in enumerate(ranks):
        environment.update(PMI_ID=rank, MV2_COMM_WORLD_RANK=rank)
        environment.update(MV2_COMM_WORLD_LOCAL_RANK=str(local))
        processes.append(subprocess.Popen(program, env=environment))

    def end_ranks():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
            for process in processes:
                process.send_signal(number)  # not its children
            time.sleep(0.2)
        os._exit(1)

    in_background(lambda: (stream.read(), end_ranks()))
    return 0 if all_succeed(processes) else end_ranks()


if __name__ == "__main__":
    os._exit(spawn(*sys.argv[2:]) if sys.argv[1] == "--spawn" else launch(sys.argv[1:]))
