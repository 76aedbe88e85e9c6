"""conch's manhole, for holders of an authorised key. There are no passwords."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from twisted.conch.checkers import IAuthorizedKeysDB, SSHPublicKeyChecker
from twisted.conch.insults.insults import ServerProtocol
from twisted.conch.manhole import Manhole
from twisted.conch.manhole_ssh import ConchFactory, TerminalRealm, TerminalSession
from twisted.conch.ssh.keys import FingerprintFormats, Key
from twisted.cred.portal import Portal
from zope.interface import implementer

from pbtwist.config.files import read_text
from pbtwist.config.settings import Config
from pbtwist.core.errors import SetupError
from pbtwist.ops.manhole import ShellName, banner, namespace
from pbtwist.runtime.component import Apply, Component, Context
from pbtwist.runtime.datadir import sync
from pbtwist.runtime.ports import service_port


def read_authorized_keys(path: Path) -> list[Key]:
    keys = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            try:
                keys.append(Key.fromString(line.strip().encode(), "public_openssh"))
            except Exception:  # conch raises whatever it meets.
                raise SetupError(
                    f"{path}, line {number}, is not an OpenSSH public key; options before a key are not supported"
                ) from None
    return keys


class _Prompt(Manhole):
    def __init__(self, shell_names: Mapping[str, ShellName]) -> None:
        super().__init__(namespace(shell_names))
        self._banner = banner(shell_names)

    def initializeScreen(self) -> None:
        self.terminal.write(self._banner.encode() + b"\n")
        super().initializeScreen()

    def lineReceived(self, line: bytes) -> None:
        try:
            super().lineReceived(line)
        except SystemExit:
            self.handle_QUIT()


class _Session(TerminalSession):
    """conch's own raises at the end of input and on a resize, which drops the connection with its output unsent."""

    def openShell(self, proto: Any) -> None:
        self._channel = proto
        super().openShell(proto)

    def eofReceived(self) -> None:
        self._channel.loseConnection()

    def windowChanged(self, newWindowSize: object) -> None:
        pass


@implementer(IAuthorizedKeysDB)
class SshManhole(Component):
    title = "the SSH manhole"
    _keys: list[Key]

    def __init__(self, context: Context, shell_names: Mapping[str, ShellName]) -> None:
        realm = TerminalRealm()
        realm.sessionFactory = _Session
        realm.chainedProtocolFactory = lambda: ServerProtocol(_Prompt, shell_names)  # type: ignore[assignment,misc]
        self._factory: Any = ConchFactory(Portal(realm, [SSHPublicKeyChecker(self)]))  # type: ignore[arg-type]
        super().__init__(
            context, service_port(context, context.config.manhole.ssh, self._factory.buildProtocol, self.title)
        )

    def prepare(self, config: Config) -> Apply:
        keys = read_authorized_keys(config.manhole.authorized_keys) if config.manhole.authorized_keys else []
        return lambda: setattr(self, "_keys", keys)

    def check(self) -> str:
        return f"it has {len(self._keys)} authorised keys"

    def claim(self) -> None:
        self._host_key = key = _host_key(self.context.config.data_dir / "ssh_host_key")
        self._factory.publicKeys, self._factory.privateKeys = {key.sshType(): key.public()}, {key.sshType(): key}

    def start(self) -> None:
        self._factory.doStart()
        fingerprint = self._host_key.fingerprint(FingerprintFormats.SHA256_BASE64).rstrip("=")
        self.log.info("The SSH manhole's host key is SHA256:{fingerprint}", fingerprint=fingerprint)

    def getAuthorizedKeys(self, avatarId: bytes) -> list[Key]:
        return self._keys


def _host_key(path: Path) -> Key:
    if not path.exists():
        fresh = path.with_suffix(".new")
        fresh.write_bytes(Key(Ed25519PrivateKey.generate()).toString("openssh"))
        sync(fresh)  # Otherwise a loss of power could leave an empty key, and the collector would not start again.
        fresh.rename(path)
    try:
        return Key.fromFile(path)
    except Exception:  # conch raises whatever it meets.
        raise SetupError(f"can't read the SSH host key {path}; remove it to get a new one") from None
