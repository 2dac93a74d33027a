"""Start-up without MPI: the ranks find each other through the store, and Gloo joins the nodes."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from typing import Any

from hpcdl import _core
from hpcdl.common.errors import InitError
from hpcdl.control import messages
from hpcdl.control.secondary_failure import Reporter
from hpcdl.control.store import Store
from hpcdl.runtime import driver_link
from hpcdl.runtime.bootstrap import rendezvous_server
from hpcdl.runtime.bootstrap.engine_builder import Bootstrap, Layout, gather_layout
from hpcdl.runtime.bootstrap.host_links import HostLinks, UnreachableError
from hpcdl.runtime.bootstrap.node_meeting import Links
from hpcdl.runtime.discovery import Launch
from hpcdl.runtime.session import Session

# Failures in a row for which the driver knew no reason, before this rank gives up.
_ATTEMPTS = 5


class _OverStore(Bootstrap):
    _store: Store

    def connect_nodes(
        self, layout: Layout, undo: contextlib.ExitStack
    ) -> tuple[_core.Transport | None, Links]:
        if not any(layout.first_ranks):
            return None, {}
        transport_type = _load_gloo()
        mesh = HostLinks(self._store, layout.first_ranks, layout.hosts, layout.secret)
        undo.callback(mesh.close)
        address = mesh.choose_address(on_one_machine=len(set(layout.machines)) == 1)
        transport = transport_type(self._store, address, layout.secret, mesh.close)
        undo.callback(transport.abort)
        links = {peer: undo.enter_context(link) for peer, link in mesh.take_side_channel().items()}
        mesh.watch(transport.fail)
        return _core.Transport(transport), links


class ThroughRendezvousServer(_OverStore):
    """Under torchrun or srun, where one of the ranks serves the store."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    def start(self, tuning: dict[str, int]) -> Session:
        _load_gloo()
        with rendezvous_server.connect(self._launch) as (self._store, self._secret):
            return super().start(tuning)

    def find_layout(self, tuning: dict[str, int]) -> Layout:
        return gather_layout(self._store.rank, self._store.gather, tuning, self._secret)


class ThroughDriver(_OverStore):
    """In an elastic job it tries each world that the driver announces, until one holds."""

    def __init__(self, configuration: messages.LaunchConfiguration) -> None:
        if configuration.several_machines:
            _load_gloo()  # before a running job is interrupted for this rank
        self._driver, self._is_elastic = driver_link.link(), configuration.elastic
        # An elastic job outlives a failure, so only a stall is news to its driver.
        stalled = functools.partial(self._driver.send, messages.Stalled())
        self.reporter = Reporter(on_stall=stalled) if self._is_elastic else self._driver.reporter

    def start(self, tuning: dict[str, int]) -> Session:
        failures = 0
        while True:
            self._world, self._store = self._driver.next_world()
            try:
                started = super().start(tuning)
            except UnreachableError as error:
                if error.is_odd_one_out or not self._is_elastic:
                    raise
            except (InitError, OSError) as error:
                failures += not self._store.why_cancelled
                if failures == _ATTEMPTS or not self._is_elastic:
                    raise
                if not self._store.why_cancelled:
                    reason = str(error).encode(errors="backslashreplace").decode()
                    self._driver.send(messages.JoinFailed(self._world.generation, reason))
            else:
                self._driver.guard(started.engine)
                self._driver.send(messages.Joined(self._world.generation))
                _export_place(started)
                # Scripts choose their GPU by local rank, so a newcomer must not get a survivor's.
                started.slots = self._world.slots if self._is_elastic else None
                return started

    def find_layout(self, tuning: dict[str, int]) -> Layout:
        store, world = self._store, self._world
        return gather_layout(store.rank, store.gather, tuning, world.secret, world.hosts)

    def connect_nodes(
        self, layout: Layout, undo: contextlib.ExitStack
    ) -> tuple[_core.Transport | None, Links]:
        network, links = super().connect_nodes(layout, undo)
        if self._is_elastic:
            self._driver.note_side_channel(links.values())
            undo.callback(self._driver.cut_side_channel)
        return network, links

    def check_peer(self, peer: int) -> None:
        self._store.check()


def _load_gloo() -> Any:
    try:
        return importlib.import_module("hpcdl.runtime.bootstrap.gloo").GlooTransport
    except ImportError as error:
        raise InitError(
            f"between hosts, hpcdl needs an MPI or PyTorch's Gloo, and here there is no Gloo "
            f"({error}). Install the extra hpcdl[gloo]. With TensorFlow or MXNet, torch's CPU "
            "build is enough"
        ) from None


def _export_place(started: Session) -> None:
    for names, value in (
        (("HPCDL_RANK", "RANK", "HOROVOD_RANK"), started.rank),
        (("HPCDL_SIZE", "WORLD_SIZE", "HOROVOD_SIZE"), len(started.hosts)),
    ):
        os.environ.update({name: str(value) for name in names if name in os.environ})
