"""The collector's private socket, for `pbtwist shell`, `tail`, `top`, `rejects`, `discard` and `backup`.

Each side writes lines of JSON. The client's first line names a command; the rest is up to that command.
"""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
from twisted.internet.defer import CancelledError, DeferredQueue
from twisted.internet.error import CannotListenError
from twisted.internet.interfaces import IPushProducer
from twisted.internet.protocol import Factory, connectionDone
from twisted.protocols.basic import LineOnlyReceiver
from twisted.python.failure import Failure
from zope.interface import implementer

from pbtwist.core.errors import SetupError
from pbtwist.runtime.component import Component, Context
from pbtwist.runtime.datadir import CONTROL_SOCKET


@implementer(IPushProducer)
class Client(LineOnlyReceiver):
    """One connection. Its command is cancelled when it goes."""

    delimiter = b"\n"
    MAX_LENGTH = 16 << 20
    transport: Any

    def __init__(self, socket: "ControlSocket") -> None:
        self._socket = socket
        self._requests: DeferredQueue[bytes] = DeferredQueue()
        self.behind = False
        """The client has yet to read what it was sent. A command that streams should skip, not queue."""

    def connectionMade(self) -> None:
        self.transport.registerProducer(self, True)
        self._task = self._socket.run(self._serve())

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
            if (name := request.pop("command")) not in self._socket.commands:
                raise SetupError(f"the collector has no command {name!r}; restart it if pbtwist has been upgraded")
            await self._socket.commands[name](self, **request)
            self.send({"done": True})
        except CancelledError:
            raise
        except Exception as error:
            self.send({"error": str(error) if isinstance(error, SetupError) else f"the command failed: {error!r}"})
        finally:
            self.transport.unregisterProducer()
            self.transport.loseConnection()


class ControlSocket(Component):
    """A command is a coroutine function that takes the Client, and the request's other members by name."""

    title = "the control socket"

    def __init__(self, context: Context, commands: Mapping[str, Callable[..., Awaitable[None]]]) -> None:
        super().__init__(context)
        self.commands = commands
        self._path = context.config.data_dir / CONTROL_SOCKET

    def claim(self) -> None:
        factory: Any = Factory.forProtocol(lambda: Client(self))
        factory.noisy = False
        factory.logPrefix = lambda: self.title
        self._path.unlink(missing_ok=True)  # A crash has left it. The folder's lock says that nobody is listening.
        try:
            with contextlib.chdir(self._path.parent):  # A socket's path may have only about 100 bytes.
                self._port: Any = self.reactor.listenUNIX(CONTROL_SOCKET, factory, 50, 0o600, False)
        except CannotListenError as error:
            raise SetupError(f"can't make the socket {self._path}: {error.socketError.strerror}") from None

    async def stop(self) -> None:
        self._port.stopReading()  # stopListening would remove the relative path, from another folder.
        self._path.unlink(missing_ok=True)
