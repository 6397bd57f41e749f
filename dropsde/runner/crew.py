"""The workers of a cluster as they come and go, each examined before it gets work."""

import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed import Client, Future, KilledWorker

from dropsde.errors import Failure, InputError
from dropsde.runner.worker import Needs, Profile, ask_to_pause, examine, on_threads

NOTICE_SECONDS = 10.0
_ROLL_CALL_SECONDS, _POLL_SECONDS = 0.25, 0.01
_log = logging.getLogger("dropsde")


class WorkerLostError(Exception):
    """The worker was gone before it gave its answer."""


@dataclass
class Assignment:
    """A call that is bound to one worker, so that Dask never moves it to an unexamined one."""

    crew: "Crew"
    address: str
    future: Future

    @property
    def is_over(self) -> bool:
        return self.future.done() or self.address not in self.crew.present

    def result(self) -> Any:
        # Dask would wait forever for a result that was lost with its worker.
        patience = 5
        while self.future.done() and not self.future.cancelled():
            try:
                return self.future.result(patience)
            except KilledWorker:
                break
            except TimeoutError:
                if self.future.status == "error":
                    raise
                patience *= 2
        self.close()
        raise WorkerLostError

    def close(self) -> None:
        """Cancel the call, if it is still under way."""
        if not self.future.done() and self.crew.client.status == "running":
            with suppress(OSError):
                self.future.cancel()

    def ask_to_pause(self) -> None:
        with suppress(OSError):  # The worker has just gone.
            self.crew.client.run(ask_to_pause, self.future.key, workers=[self.address])


class Crew:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.present: set[str] = set()
        self.examining: dict[str, Assignment] = {}
        self._profiles: dict[str, Profile] = {}
        self._needs: Needs | None = None
        self._called = 0.0
        # When a worker was last seen, or infinity once the wait has been announced.
        self._last_seen = time.monotonic()

    @property
    def ready(self) -> list[str]:
        return [address for address, each in self._profiles.items() if not each.objection]

    def require(self, needs: Needs) -> None:
        """Examine every worker again, and each that joins later."""
        self._needs, self._profiles, self.examining = needs, {}, {}

    def submit(self, address: str, function: Callable[..., Any], *arguments: Any) -> Assignment:
        return self._bind(
            address, function, on_threads, self._threads(address), function, *arguments
        )

    def wait_for_one(self) -> str:
        self.poll()
        while not self.ready:
            self.poll()
        return self.ready[0]

    def poll(self) -> None:
        """Wait a moment, and note who has come and gone. Raise if nobody can do the work."""
        time.sleep(_POLL_SECONDS)
        if time.monotonic() > self._called + _ROLL_CALL_SECONDS:
            self._call_the_roll()
        for address in self.present - self._profiles.keys() - self.examining.keys():
            self.examining[address] = self._bind(address, examine, examine, self._needs)
        for address in [address for address, each in self.examining.items() if each.is_over]:
            self._admit(address)

    def _call_the_roll(self) -> None:
        try:
            self.present = set(self.client.nthreads())
        except (OSError, RuntimeError, AttributeError):  # A closed client has no scheduler to ask.
            raise InputError(
                "The scheduler has stopped. Start it again, and the same command resumes."
            ) from None
        self._called = now = time.monotonic()
        self._profiles = {k: each for k, each in self._profiles.items() if k in self.present}
        if self._profiles and not (self.ready or self.examining):
            address, profile = next(iter(self._profiles.items()))
            raise InputError(f"The worker at {address} {profile.objection}")
        if self.present:
            if self._last_seen > now:
                _log.warning("A worker has joined, and the run goes on.")
            self._last_seen = now
        elif now > self._last_seen + NOTICE_SECONDS:
            self._last_seen = float("inf")
            _log.warning(
                "The cluster has no worker, so the run waits for one. If a queue's jobs have "
                "reached their walltime, submit more; `cluster.adapt` does so by itself."
            )

    def _admit(self, address: str) -> None:
        try:
            profile = self.examining.pop(address).result()
        except WorkerLostError:
            return
        except Exception as error:
            cause = Failure.of(error).summary
            profile = Profile(f"cannot run dropsde ({cause}). Install the same version there.")
        self._profiles[address] = profile
        if profile.objection and (self.ready or self.examining):
            _log.warning("The worker at %s gets no work. It %s", address, profile.objection)

    def _threads(self, address: str) -> int | None:
        """Share a machine's cores between the workers that may run on them."""
        own = self._profiles[address]
        if (own.host, own.process) == (socket.gethostname(), os.getpid()):
            return None  # The caller's own process keeps its setting.
        sharing = sum(
            each.host == own.host and not each.cores.isdisjoint(own.cores)
            for each in self._profiles.values()
        )
        return own.given_threads or max(1, min(own.granted_cores, own.usable_cores // sharing))

    def _bind(
        self, address: str, named: Callable[..., Any], function: Callable[..., Any], *arguments: Any
    ) -> Assignment:
        # A closure, so that Dask pickles the call whole, with any functions of the user's in it.
        def on_worker() -> Any:
            return function(*arguments)

        on_worker.__name__ = getattr(named, "__name__", "call").strip("_")
        return Assignment(
            self, address, self.client.submit(on_worker, workers=[address], pure=False)
        )
