"""The collector's private socket, for `pbtwist shell`, `tail`, `top` and `rejects`.

Each side writes lines of JSON. The client's first line names a command; the rest is up to that command.
"""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from twisted.application.service import Service
from twisted.internet.defer import DeferredQueue
from twisted.internet.error import CannotListenError
from twisted.internet.interfaces import IPushProducer
from twisted.internet.protocol import Factory, connectionDone
from twisted.protocols.basic import LineOnlyReceiver
from twisted.python.failure import Failure
from zope.interface import implementer

from pbtwist.core.errors import SetupError
from pbtwist.runtime.datadir import CONTROL_SOCKET
from pbtwist.runtime.tasks import Reactor, background


@implementer(IPushProducer)
class Client(LineOnlyReceiver):
    """One connection. Its command is cancelled when it goes."""

    delimiter = b"\n"
    MAX_LENGTH = 16 << 20
    transport: Any

    def __init__(self, commands: Mapping[str, Callable[..., Any]]) -> None:
        self._commands = commands
        self._requests: DeferredQueue[bytes] = DeferredQueue()
        self.behind = False
        """The client has yet to read what it was sent. A command that streams should skip, not queue."""

    def connectionMade(self) -> None:
        self.transport.registerProducer(self, True)
        self._task = background(self._serve(), "A command on the control socket")

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._task.cancel()

    def lineReceived(self, line: bytes) -> None:
        self._requests.put(line)

    async def receive(self) -> Any:
        return msgspec.json.decode(await self._requests.get())

    def send(self, reply: object) -> None:
        self.transport.write(msgspec.json.encode(reply) + b"\n")

    def pauseProducing(self) -> None:
        self.behind = True

    def resumeProducing(self) -> None:
        self.behind = False

    stopProducing = pauseProducing

    async def _serve(self) -> None:
        try:
            request = await self.receive()
            await self._commands[request.pop("command")](self, **request)
            self.send({"done": True})
        except SetupError as error:
            self.send({"error": str(error)})
        finally:
            self.transport.unregisterProducer()
            self.transport.loseConnection()


class ControlService(Service):
    """A command is a coroutine function that takes the Client, and the request's other members by name."""

    def __init__(self, reactor: Reactor, folder: Path, commands: Mapping[str, Callable[..., Any]]) -> None:
        factory: Factory[Client] = Factory.forProtocol(lambda: Client(commands))
        factory.noisy = False
        factory.logPrefix = lambda: "the control socket"  # type: ignore[method-assign]
        self._path = path = folder / CONTROL_SOCKET
        path.unlink(missing_ok=True)  # left by a crash; the folder's lock says that nobody is listening
        try:
            with contextlib.chdir(folder):  # a socket's path may have only about 100 bytes
                self._port = reactor.listenUNIX(CONTROL_SOCKET, factory, mode=0o600)
        except CannotListenError as error:
            raise SetupError(f"can't make the socket {path}: {error.socketError.strerror}") from None

    def stopService(self) -> None:
        super().stopService()
        self._port.stopReading()  # stopListening would remove the relative path, from another folder
        self._path.unlink(missing_ok=True)
