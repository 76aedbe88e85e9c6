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
from pbtwist.wire.vendors import GnmiStream, SubscribeRequest

PATIENCE = 10
"""A target has this many seconds to accept a connection, and as many to start speaking gRPC on it."""

_PATH = "/gnmi.gNMI/Subscribe"

_ADVICE = {
    "unauthenticated": "check `user` and `password_file`",
    "permission_denied": "check `user` and `password_file`, and what that user may read",
    "invalid_argument": "check `paths`, `encoding`, `mode` and `interval`",
    "not_found": "check `paths`",
    "unimplemented": "check `encoding` and `mode`, and that this is the port of gNMI",
}


class Request:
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
    request: Request = field(repr=False)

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
        if password := self.request.login.get("password"):  # A device may quote the login that it refuses.
            detail = detail.replace(password, "(the password)")
        return Ending(reason, detail[:500] + (f"; {_ADVICE[reason]}" if reason in _ADVICE else ""))

    def _cause(self, client: GrpcClient | None, error: BaseException | None) -> Ending:
        if client is None:
            return Ending("unreachable", f"can't connect: {getattr(error, 'strerror', None) or error}")
        if client.ending or client.error:
            return client.ending or Ending("protocol", str(client.error))
        if isinstance(error, ssl.SSLCertVerificationError):
            if wrong := wrong_name(error, self.server_name):
                return Ending("tls", f"{wrong}; set `server_name` to a name that it is for")
            return Ending("tls", f"its certificate is not trusted: {error.verify_message}; check `tls.ca`")
        if client.http.greeted:
            return Ending("closed", f"the connection closed: {client.http.farewell}".removesuffix(": "))
        if getattr(error, "reason", None) == "WRONG_VERSION_NUMBER":
            return Ending("tls", "it doesn't speak TLS; turn that on there, or accept plain text with `tls = false`")
        hint = "it may want a client certificate, in `tls.cert`" if self.request.tls else "it may need TLS"
        if isinstance(error, ssl.SSLError):
            return Ending("tls", f"TLS failed with {error.reason}; {hint}")
        if isinstance(error, TimeoutError):
            return Ending("timeout", f"it didn't answer within {PATIENCE} s")
        return Ending("closed", f"it closed the connection before it spoke gRPC; {hint}")

    def try_out(self, seconds: float) -> Ending | bool:
        """Subscribe until the first response, and block meanwhile. Say whether one came in time, or what went wrong."""
        client = None
        try:
            with socket.create_connection(self.address, PATIENCE) as tcp:
                client, tls = self.make_client(), self.request.tls
                with tls.wrap_socket(tcp, server_hostname=self.server_name) if tls else tcp as sock:
                    if _await_response(client, sock, seconds):
                        return True
        except OSError as error:
            if not (isinstance(error, TimeoutError) and client and client.http.greeted):
                return self.explain(client, error)
            return False
        return self.explain(client, None)


def _await_response(client: GrpcClient, sock: socket.socket, seconds: float) -> bool:
    began = time.monotonic()
    while not (client.ending or client.error):
        if client.has_data:
            return True
        sock.settimeout(max(0.001, began + (seconds if client.http.greeted else PATIENCE) - time.monotonic()))
        sock.sendall(client.http.outgoing())
        if not (data := sock.recv(1 << 16)):
            break
        client.receive(data, time.monotonic())
        if time.monotonic() > began + PATIENCE + seconds:
            raise TimeoutError
    return False
