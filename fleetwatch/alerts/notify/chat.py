"""Chat and mail, through apprise."""

import logging
import re
import threading
from functools import cache
from typing import TYPE_CHECKING

from fleetwatch.alerts.notify import http, text
from fleetwatch.alerts.notify.notifier import Misconfigured, Notifier, Undelivered
from fleetwatch.model.notifications import Message

if TYPE_CHECKING:
    from apprise import NotifyBase

_last = threading.local()
_loading = threading.Lock()  # apprise finds its services on first use


class Chat(Notifier, frozen=True, kw_only=True):
    one_each = True

    apprise: str

    def check(self) -> None:
        if not re.match(r"\w+://", self.apprise):
            raise Misconfigured("`apprise` is not an address such as slack://… or mailtos://…")

    def prepare(self) -> None:
        self._service()

    def _service(self) -> "NotifyBase":
        with _loading:
            import apprise

            _silence()
            asset = apprise.AppriseAsset(
                app_id="fleetwatch", app_desc="fleetwatch", image_url_mask="", image_url_logo="", http_redirects=False
            )
            try:
                service = apprise.Apprise.instantiate(self.apprise, asset=asset)
            except Exception:  # its text may quote the address
                service = None
        if service is None:
            raise Misconfigured("apprise cannot use the address in `apprise`")
        service.socket_connect_timeout = service.socket_read_timeout = self.timeout_s
        return service

    def send(self, message: Message) -> None:
        from apprise import NotifyFormat, NotifyType, OverflowMode

        service = self._service()
        markdown = service.resolve_format(NotifyFormat.TEXT) == NotifyFormat.MARKDOWN
        lines = list(map(text.inert, text.lines(message)))
        for link in text.links(message):
            lines.append(("[{}]({})" if markdown else "{}: {}").format(text.inert(link.text), link.url))
        firing = NotifyType.FAILURE if message.alert.action == "pause" else NotifyType.WARNING
        title = text.inert(text.title(message))
        _last.status = None
        if not service.notify(
            title=title,
            body=("\n\n" if markdown else "\n").join(lines) or title,
            body_format=NotifyFormat.MARKDOWN if markdown else NotifyFormat.TEXT,
            notify_type={"fired": firing, "resolved": NotifyType.SUCCESS, "notice": NotifyType.INFO}[message.kind],
            overflow=None if "overflow=" in self.apprise else OverflowMode.SPLIT,  # a service refuses what is too long
        ):
            raise http.refusal(_last.status) if _last.status else Undelivered("apprise could not deliver it")


class _StatusOnly(logging.Handler):
    """apprise 2.4 returns only true or false. The status is in its log, beside addresses and replies."""

    def emit(self, record: logging.LogRecord) -> None:
        if found := re.search(r"error=([345]\d\d)\.?$", record.getMessage()):
            _last.status = int(found[1])


@cache
def _silence() -> None:
    log = logging.getLogger("apprise")
    log.propagate = False
    log.setLevel(logging.WARNING)
    log.addHandler(_StatusOnly())
    logging.getLogger("urllib3").setLevel(logging.CRITICAL)
