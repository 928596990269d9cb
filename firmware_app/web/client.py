"""HTTP client of a running daemon, for `followcam ctl`."""

import contextlib
import http.client
import json
import socket
from pathlib import Path
from typing import Any
from urllib.parse import quote

from firmware_app.errors import FollowcamError
from firmware_app.storage.state import load_token
from firmware_app.web.settings import WebSettings

_WILDCARD_TO_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def build_page_url(settings: WebSettings) -> str:
    """Return the page's URL without the token, with a wildcard host resolved to a LAN address."""
    host = settings.host
    if host in _WILDCARD_TO_LOOPBACK:
        host = socket.gethostname()
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as route:
            route.connect(("192.0.2.1", 9))  # sends nothing, but selects the outbound interface
            host = route.getsockname()[0]
    return f"http://{f'[{host}]' if ':' in host else host}:{settings.port}/"


class ApiClient:
    """Sends authenticated requests to the daemon that `settings` describes."""

    def __init__(self, settings: WebSettings, state_dir: Path) -> None:
        self._settings = settings
        self._host = _WILDCARD_TO_LOOPBACK.get(settings.host, settings.host)
        self._port = settings.port
        self._token = settings.token or load_token(state_dir, create=False)

    @property
    def page_url(self) -> str:
        return f"{build_page_url(self._settings)}?token={quote(self._token, safe='')}"

    def get(self, name: str) -> bytes:
        return self._send_request("GET", name, None)

    def post(self, name: str, fields: dict[str, Any]) -> Any:
        return json.loads(self._send_request("POST", name, json.dumps(fields)))

    def _send_request(self, method: str, name: str, body: str | None) -> bytes:
        # Not urllib, which would send the token through any proxy named in the environment.
        connection = http.client.HTTPConnection(self._host, self._port, timeout=5)
        address = f"{self._host}:{self._port}"
        try:
            connection.request(
                method, f"/api/{name}", body, {"Authorization": f"Bearer {self._token}"}
            )
            response = connection.getresponse()
            content = response.read()
            error_message = json.loads(content)["error"] if response.status != 200 else None
        except (OSError, http.client.HTTPException, ValueError, LookupError):
            raise FollowcamError(
                f"followcam does not answer at {address}. Start it, and give its --config."
            ) from None
        finally:
            connection.close()
        if response.status == 401:
            raise FollowcamError(f"The daemon at {address} has another token. Give its --config.")
        if error_message:
            raise FollowcamError(error_message)
        return content
