"""What it takes to subscribe to one gNMI target, and how to say why that failed."""

import socket
import ssl
import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from pbtwist.config.subscribe import Subscribe, host_and_port
from pbtwist.runtime.client_tls import client_context, wrong_name
from pbtwist.wire.gnmi_paths import parse_path
from pbtwist.wire.grpc import Ending, GrpcClient
from pbtwist.wire.http2 import FIRST_WINDOW
from pbtwist.wire.vendors import GnmiStream, SubscribeRequest

PATIENCE = 10
"""A target has this many seconds to accept a connection, and as many to start speaking gRPC on it."""

_PROBE_AFTER, _DEAD_AFTER = 30, 60
"""After so many seconds of silence, a target is first asked for a sign of life, and then given up."""

_MISSED_SAMPLES = 3

_PATH = "/gnmi.gNMI/Subscribe"

_NO_ANSWER = Ending("timeout", f"it didn't answer within {PATIENCE} s")

_ADVICE = {
    "unauthenticated": "check `user` and `password_file`",
    "permission_denied": "check `user` and `password_file`, and what that user may read",
    "invalid_argument": "check `paths`, `encoding`, `mode` and `interval`",
    "not_found": "check `paths`",
    "unimplemented": "check `encoding` and `mode`, and that this is the port of gNMI",
}


class SubscriptionRequest:
    """All that the targets of one `[[subscribe]]` share. Making it reads files, and may raise SetupError."""

    def __init__(self, settings: Subscribe) -> None:
        self.settings = replace(settings, targets=())
        self.login = settings.login()
        self.tls: ssl.SSLContext | None = None
        if files := settings.tls_files:
            self.tls = client_context(files.ca, files.cert, files.key, password="")
            self.tls.set_alpn_protocols(["h2"])
        each = {"mode": settings.effective_mode.upper(), "sample_interval": round((settings.interval or 0) * 1e9)}
        subscriptions = [{"path": parse_path(path), **each} for path in settings.paths]
        wanted = {"subscription": subscriptions, "mode": "STREAM", "encoding": settings.encoding.upper()}
        self.message: bytes = SubscribeRequest(subscribe=wanted).SerializeToString()


@dataclass(frozen=True)
class Dial:
    target: str
    request: SubscriptionRequest = field(repr=False)

    @property
    def address(self) -> tuple[str, int]:
        return host_and_port(self.target)

    @property
    def server_name(self) -> str:
        return self.request.settings.server_name or self.address[0].partition("%")[0].removesuffix(".")

    def make_client(self) -> GrpcClient:
        request = self.request
        metadata = GnmiStream(self.target, request.settings.mode == "on_change").to_metadata()
        url = ("https" if request.tls else "http", self.target, _PATH)
        return GrpcClient(url, request.login, request.message, metadata)

    def explain(self, client: GrpcClient | None, error: BaseException | None) -> Ending:
        """Say why an attempt is over. There is no `client` if no connection was made."""
        reason, detail = self._cause(client, error)
        return Ending(reason, detail[:500] + (f"; {_ADVICE[reason]}" if reason in _ADVICE else ""))

    def _cause(self, client: GrpcClient | None, error: BaseException | None) -> Ending:
        if client is None:
            return Ending("unreachable", f"can't connect: {getattr(error, 'strerror', None) or error}")
        if client.ending:
            return client.ending._replace(detail=self._without_password(client.ending.detail))
        if client.error:
            return Ending("protocol", client.error)
        if isinstance(error, ssl.SSLCertVerificationError):
            if wrong := wrong_name(error, self.server_name):
                return Ending("tls", f"{wrong}; set `server_name` to a name that it is for")
            return Ending("tls", f"its certificate is not trusted: {error.verify_message}; check `tls.ca`")
        if client.http.greeted:
            detail = f"the connection closed: {client.http.farewell}".removesuffix(": ")
            return Ending("closed", self._without_password(detail))
        if getattr(error, "reason", None) == "WRONG_VERSION_NUMBER":
            return Ending("tls", "it doesn't speak TLS; turn that on there, or accept plain text with `tls = false`")
        hint = "it may want a client certificate, in `tls.cert`" if self.request.tls else "it may need TLS"
        if isinstance(error, ssl.SSLError):
            return Ending("tls", f"TLS failed with {error.reason}; {hint}")
        if isinstance(error, TimeoutError):
            return _NO_ANSWER
        return Ending("closed", f"it closed the connection before it spoke gRPC; {hint}")

    def _without_password(self, detail: str) -> str:
        """The device's own words follow the colon, and may quote the login. A gap in ours would give it away."""
        ours, colon, its = detail.partition(": ")
        password = self.request.login.get("password")
        return ours + colon + (its.replace(password, "(the password)") if password else its)

    def try_out(self, seconds: float) -> Ending | bool:
        """Subscribe until the first values, and block meanwhile. Say whether they came in time, or what went wrong."""
        client = None
        try:
            with socket.create_connection(self.address, PATIENCE) as tcp:
                client, tls = self.make_client(), self.request.tls
                with tls.wrap_socket(tcp, server_hostname=self.server_name) if tls else tcp as sock:
                    if _await_values(client, sock, seconds):
                        return True
        except OSError as error:
            if not (isinstance(error, TimeoutError) and client and client.http.greeted):
                return self.explain(client, error)
            return False
        return self.explain(client, None)


class Watchdog:
    """It notices a target that hangs. It counts its own looks, so that a stall of the collector blames no target."""

    def __init__(self, client: GrpcClient, interval: float | None) -> None:
        self.silent = 0
        """The target has sent nothing at all for at most this many seconds. The caller clears it at each read."""
        self._client, self._interval = client, interval
        self._data_bytes = self._without_data = 0

    def look(self, is_paused: bool) -> None:
        """This is called every PATIENCE seconds. It may give the client a probe to send, or end its call."""
        client = self._client
        is_due = not is_paused and (client.has_values or not client.data_bytes)  # Some paths have nothing to sample.
        self._without_data = self._without_data + PATIENCE if is_due and client.data_bytes == self._data_bytes else 0
        self._data_bytes = client.data_bytes
        self.silent += PATIENCE
        if client.ending or client.error:
            return
        if not client.http.greeted:
            client.ending = _NO_ANSWER
        elif self.silent >= _DEAD_AFTER:
            client.ending = Ending("timeout", "it has stopped answering")
        elif self._interval and self._without_data >= _MISSED_SAMPLES * self._interval + _DEAD_AFTER:
            client.ending = Ending("timeout", "it still answers, but its samples don't come")
        elif self.silent == _PROBE_AFTER:
            client.probe()


def _await_values(client: GrpcClient, sock: socket.socket, seconds: float) -> bool:
    began = time.monotonic()
    while not (client.ending or client.error):
        list(client.take(1))
        if client.has_values:
            return True
        client.http.grant(FIRST_WINDOW)
        sock.settimeout(max(0.001, began + (seconds if client.http.greeted else PATIENCE) - time.monotonic()))
        sock.sendall(client.http.outgoing())
        if not (data := sock.recv(1 << 16)):
            break
        client.receive(data, time.monotonic())
        if time.monotonic() > began + PATIENCE + seconds:
            raise TimeoutError
    return False
