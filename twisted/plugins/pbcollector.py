import signal

from twisted.application.service import ServiceMaker


class _CollectorMaker(ServiceMaker):
    @property
    def options(self):
        """This is the first that twistd asks of the plugin that it is to run. SIGHUP waits until that has started."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        from pbtwist.runtime.process import hide_unused_modules

        hide_unused_modules()
        return super().options


pbcollector = _CollectorMaker(
    "pbtwist",
    "pbtwist.tap",
    "Collect protobuf telemetry into queryable rows, and VES events into Kafka.",
    "pbcollector",
)
