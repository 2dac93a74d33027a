"""Runs a job through an agent on each host, and tells the ranks which world they are in."""

from __future__ import annotations

import functools
import os
import secrets
import socket
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable

from hpcdl.common import settings
from hpcdl.control import messages
from hpcdl.control.channel import Message
from hpcdl.control.job_folder import JobFolder
from hpcdl.launch.agent import signals
from hpcdl.launch.agent.heartbeat import Deadline
from hpcdl.launch.agent.rank import Exit
from hpcdl.launch.command import LaunchError
from hpcdl.launch.driver.agent_command import Reach
from hpcdl.launch.driver.agent_link import AgentLink
from hpcdl.launch.driver.failure_report import name_ranks
from hpcdl.launch.driver.job import Supervisor
from hpcdl.launch.environment import loopback_master, rank_variables
from hpcdl.launch.hosts import is_this_machine
from hpcdl.launch.output.console import STDERR, STDOUT
from hpcdl.launch.output.printer import Printer
from hpcdl.launch.output.style import OutputStyle

_END_SECONDS = 15.0
_MASTER_PORTS = range(20000, 30000)


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    style: OutputStyle = field(default_factory=OutputStyle)
    reach: Reach = field(default_factory=Reach)
    place_variables: Callable[[int, list[str], list[int]], Mapping[str, str]] | None = None
    """More variables for a rank, given each rank's host and its own slot."""

    @property
    def environment(self) -> dict[str, str]:
        """Where the ranks will find their settings."""
        return {**os.environ, **self.variables}


@dataclass(eq=False)
class Worker:
    """A process. Its number is its rank in the first world, and stays when its rank changes."""

    number: int
    host: str
    slot: int
    started_at: float = field(default_factory=time.monotonic)
    ready_since: float | None = None
    """Set while it waits in `init()`."""
    is_leaving: bool = False
    programs: int = 0
    """How many have called `init()`. A shell script may run one after another."""


class Driver(Supervisor):
    """For a job of fixed size, which the first failure ends."""

    is_elastic = False

    def __init__(self, folder: JobFolder, plan: Plan) -> None:
        super().__init__(folder, plan.style)
        self._plan = plan
        self._agents: dict[str, AgentLink] = {}
        self._retired: list[AgentLink] = []
        self._workers: dict[int, Worker] = {}
        self._started = 0
        self._members: list[Worker] = []
        """Those of the last world that are still running, by rank."""
        self._generation = 0
        self._master: dict[str, str] = {}
        self._start_timeout = settings.START_TIMEOUT.get(plan.environment)
        self._heartbeat = Deadline(settings.HEARTBEAT_TIMEOUT_SECONDS.get(plan.environment))
        self._next_beat = 0.0
        self._printer = Printer(self._console)

    def drive(self, hosts: Sequence[str]) -> int:
        """Starts a rank on each of `hosts`. Returns the exit code once no process is left."""
        try:
            with signals.catching(self._events.put):
                try:
                    taken: Counter[str] = Counter()
                    places = []
                    for host in hosts:
                        places.append((host, taken[host]))
                        taken[host] += 1
                    self._start_workers(places)
                    outcome = self._wait()
                finally:
                    self._end_agents()
        finally:
            self._printer.drain()
        return self._report(outcome)

    def _start_workers(self, places: Sequence[tuple[str, int]]) -> None:
        if not places:
            return
        hosts = [each.host for each in self._workers.values()] + [host for host, _ in places]
        slots = [each.slot for each in self._workers.values()] + [slot for _, slot in places]
        sizes = Counter(hosts)
        several_machines = len({is_this_machine(host) or host for host in sizes}) > 1
        self._master = self._master or _master_for(list(sizes))
        more_variables = self._plan.place_variables
        for rank, (host, slot) in enumerate(places, len(self._workers)):
            number, self._started = self._started, self._started + 1
            self._workers[number] = Worker(number, host, slot)
            for descriptor, stream in zip((STDOUT, STDERR), self._streams_for(number, len(hosts))):
                self._printer.add(number, descriptor, stream)
            variables = {
                **(more_variables(rank, hosts, slots) if more_variables else {}),
                **rank_variables(rank, len(hosts), slot, max(sizes[host], slot + 1)),
                **self._master,
                messages.WORKER_VARIABLE: str(number),
            }
            orders = {"elastic": self.is_elastic, "several_machines": several_machines}
            self._agent_on(host).send("start", worker=number, variables=variables, orders=orders)

    def _agent_on(self, host: str) -> AgentLink:
        if host not in self._agents:
            route = self._plan.reach.route_to(host)
            self._agents[host] = AgentLink(
                host, route, self._start_timeout, self._heartbeat.seconds, self._receive
            )
            self._agents[host].send(
                "job",
                command=list(self._plan.command),
                directory=os.getcwd(),
                environment={**route.forwarded, **self._plan.variables},
                deadline=self._heartbeat.seconds,
            )
        return self._agents[host]

    def _receive(self, agent: AgentLink, message: Message) -> None:
        """On the agent's thread."""
        if message["kind"] == "output":
            data = message["text"].encode("latin-1")
            self._printer.show(message["worker"], message["to"], data, lambda: agent.send("shown"))
        else:
            self._events.put(functools.partial(self._hear_agent, agent, message))

    def _hear_agent(self, agent: AgentLink, message: Message) -> None:
        kind = message["kind"]
        if self._agents.get(agent.host) is not agent:
            if kind == "gone" and agent in self._retired:
                self._retired.remove(agent)
        elif kind in ("gone", "unfit"):
            self._lose_host(agent, message["reason"], message.get("code"))
        elif worker := self._workers.get(message["worker"]):
            if kind == "exit":
                how = (message[key] for key in ("code", "signal", "fate"))
                self._lose(worker, Exit(worker.number, time.monotonic(), *how))
            else:
                self._hear_rank(worker, message["message"])

    def _hear_rank(self, worker: Worker, message: Message) -> None:
        kind = message["kind"]
        if kind == "hello":
            worker.programs += 1
        elif kind == "ready":
            worker.ready_since = time.monotonic()
            # A script may ask for more, as by init_process_group(timeout=).
            self._start_timeout = max(self._start_timeout, message["timeout"])
            if not self.is_elastic:
                self._folder.clear_blame(worker.number)
        elif kind == "post" and message["generation"] == self._generation:
            self._tell(self._members, **message)
        elif kind == "blame" and not self.is_elastic and message["rank"] != worker.number:
            self._folder.record_blame(worker.number, message["rank"])

    def _tell(self, audience: Iterable[Worker], /, **message: Any) -> None:
        numbers: dict[str, list[int]] = {}
        for worker in audience:
            numbers.setdefault(worker.host, []).append(worker.number)
        for host in numbers.keys() & self._agents.keys():
            self._agents[host].send("for ranks", workers=numbers[host], message=message)

    def _lose_host(self, agent: AgentLink, reason: str, code: int | None = None) -> None:
        """`code` is given if the command cannot be started there."""
        self._retire(agent)
        if code is None:
            agent.cut()
        if not self._generation and (code or not (agent.has_answered or self.is_elastic)):
            raise LaunchError(f"cannot start ranks on {agent.host}: {reason}", code or 1)
        fate = f"was lost with {agent.host} ({reason})"
        for worker in [each for each in self._workers.values() if each.host == agent.host]:
            self._lose(worker, Exit(worker.number, time.monotonic(), 1, fate=fate))

    def _retire(self, agent: AgentLink) -> None:
        agent.send("end", grace=0)
        self._retired.append(self._agents.pop(agent.host))

    def _lose(self, worker: Worker, end: Exit) -> None:
        del self._workers[worker.number]
        if worker in self._members:
            self._members.remove(worker)
            # Of an ordinary end the side channel tells the others, who may still finish a step.
            stops = bool(end.fate or (end.code and self.is_elastic))
            self._tell(self._members, kind="broken", reason=self._name(worker, end), stops=stops)
        self._on_exit(end)

    def _name(self, worker: Worker, event: object) -> str:
        noun = "worker" if self.is_elastic else "rank"
        return f"{noun} {worker.number} on {worker.host} {event}"

    def _review(self) -> None:
        if time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + self._heartbeat.interval
            for agent in list(self._agents.values()):
                if silence := agent.beat():
                    self._lose_host(agent, silence)
        self._arrange()

    def _arrange(self) -> None:
        workers = list(self._workers.values())
        waiting = [each for each in workers if each.ready_since]
        if not waiting:
            return
        if self._exits:
            first = next(iter(self._exits.values()))
            for worker in waiting:
                self._folder.record_blame(worker.number, first.rank)
            fate = first.fate or "exited without calling init()"
            self._refuse(waiting, f"rank {first.rank} {fate}")
        elif len(waiting) == len(workers):
            self._announce(workers)
        elif self._has_waited_too_long(waiting):
            late = name_ranks(each.number for each in workers if not each.ready_since)
            self._refuse(
                waiting,
                f"{late} did not call init() within {self._start_timeout} s. Every rank must; if "
                "they are only slow to start, raise HPCDL_START_TIMEOUT",
            )

    def _has_waited_too_long(self, waiting: Sequence[Worker]) -> bool:
        since = min(each.ready_since or 0 for each in waiting)
        return time.monotonic() > since + self._start_timeout

    def _refuse(self, waiting: Sequence[Worker], reason: str) -> None:
        self._tell(waiting, kind="refused", reason=reason)
        for worker in waiting:
            worker.ready_since = None

    def _announce(self, workers: list[Worker]) -> None:
        self._generation += 1
        self._tell(
            workers,
            kind="world",
            generation=self._generation,
            workers=[each.number for each in workers],
            hosts=[each.host for each in workers],
            slots=[each.slot for each in workers],
            programs=[each.programs for each in workers],
            secret=secrets.token_hex(32),
            has_newcomers=not set(workers) <= set(self._members),
        )
        self._members = workers
        for worker in workers:
            worker.ready_since = None

    def _forward(self, number: int) -> list[int]:
        for agent in self._agents.values():
            agent.send("signal", number=number)
        return []

    def _suspend(self) -> None:
        for agent in self._agents.values():
            agent.send("suspend", on=True)
        time.sleep(0.2)  # for that to get out
        signals.suspend([])
        for agent in self._agents.values():
            agent.send("suspend", on=False)

    def _end_agents(self) -> None:
        for agent in self._agents.values():
            agent.send("end", grace=self._terminate_grace(not self._workers))
        deadline = time.monotonic() + _END_SECONDS
        for agent in (*self._agents.values(), *self._retired):
            agent.wait(deadline - time.monotonic())


def _master_for(hosts: Sequence[str]) -> dict[str, str]:
    """Where the ranks of a plain `torch.distributed` script meet."""
    if all(map(is_this_machine, hosts)):
        return loopback_master()
    is_loopback = hosts[0] == "localhost" or hosts[0].startswith("127.")
    address = socket.gethostname() if is_loopback else hosts[0]
    return {"MASTER_ADDR": address, "MASTER_PORT": str(secrets.choice(_MASTER_PORTS))}
