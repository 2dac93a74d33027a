"""The driver of a job of fixed size on this host. Its ranks find each other by themselves."""

from __future__ import annotations

import os
import threading
from typing import Callable, NoReturn

from hpcdl.control import messages
from hpcdl.control.messages import Message
from hpcdl.launch.agent.supervisor import Agent
from hpcdl.launch.driver.job import Driver


class AgentThread:
    """An agent in this process. It starts at once, and rank 0 gets the launcher's stdin."""

    def __init__(
        self,
        on_message: Callable[[AgentThread, Message], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        agent = Agent(lambda message: on_message(self, message))
        self.send = agent.receive

        def run() -> None:
            try:
                agent.run()
            except Exception as error:
                on_error(error)

        self._thread = threading.Thread(target=run, name="hpcdl-agent", daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> None:
        self._thread.join()  # It cannot be cut off, and limits its own waits.


class OneHostDriver(Driver[AgentThread]):
    def _connect(self, host: str) -> AgentThread:
        command = [os.fsencode(word) for word in self._plan.command]
        configure = messages.Configure(command, messages.pack_variables(self._plan.variables))
        agent = AgentThread(self._receive, lambda error: self._later(_raise, error))
        agent.send(configure)
        return agent


def _raise(error: Exception) -> NoReturn:
    raise error
