"""Tells systemd when the collector has started and when it begins to stop, by the protocol of `sd_notify`."""

import os
import socket

from pbtwist.runtime.component import Component


class SystemdNotifier(Component):
    """It starts last, so by then the data is open and every port takes messages.

    A store or a broker that is away does not hold it back. The journal covers for those, and systemd would kill a
    collector that waited for them.
    """

    title = "the notices to systemd"

    def start(self) -> None:
        self.reactor.callWhenRunning(self._notify, "READY=1")

    async def stop(self) -> None:
        self._notify("STOPPING=1")

    def _notify(self, state: str) -> None:
        if not (address := os.environ.get("NOTIFY_SOCKET")):
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.settimeout(5)
                sock.sendto(state.encode(), "\0" + address[1:] if address.startswith("@") else address)
        except OSError as error:
            self.log.warn(
                "Can't tell systemd {state} at {address}: {why}", state=state, address=address, why=str(error)
            )
