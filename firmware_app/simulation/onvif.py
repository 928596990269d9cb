"""An ONVIF camera's SOAP services on loopback, as strict as a cheap camera's."""

import base64
import contextlib
import hashlib
import json
import math
import re
import socket
import threading
import time
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.request import parse_http_list, parse_keqv_list
from xml.etree.ElementTree import Element, fromstring

USERNAME = "viewer"
PASSWORD = "simulated<#1>"
_NAMESPACES = {
    "device_service": "ver10/device/wsdl",
    "media": "ver10/media/wsdl",
    "media2": "ver20/media/wsdl",
    "ptz": "ver20/ptz/wsdl",
}
_ENVELOPE = (
    '<s:Envelope xmlns:s="http://www.w3.org/2003/05/soap-envelope" '
    'xmlns:t="http://www.onvif.org/ver10/schema" xmlns:ter="http://www.onvif.org/ver10/error">'
    "<s:Body>{}</s:Body></s:Envelope>"
)
_PTZ_CONFIGURATION = "<t:Name>PTZ</t:Name><t:UseCount>1</t:UseCount><t:NodeToken>n</t:NodeToken>"


class _FaultError(Exception):
    pass


def _hash_md5(*parts: str) -> str:
    return hashlib.md5(":".join(parts).encode()).hexdigest()


def _format_profile(token: str, stream: tuple[str, int, int] | None, is_media2: bool) -> str:
    """Only the profile `main` has a PTZ configuration."""
    configurations = {}
    if stream:
        configurations["VideoEncoder"] = (
            "<t:Name>Encoder</t:Name><t:UseCount>1</t:UseCount><t:Encoding>{}</t:Encoding>"
            "<t:Resolution><t:Width>{}</t:Width><t:Height>{}</t:Height></t:Resolution>"
        ).format(*stream)
    if token == "main":
        configurations["PTZ"] = _PTZ_CONFIGURATION
    content = ""
    for kind, fields in configurations.items():
        tag = kind if is_media2 else f"t:{kind}Configuration"
        content += f'<{tag} token="{kind.lower()}">{fields}</{tag}>'
    content = f"<Configurations>{content}</Configurations>" if is_media2 else content
    return f'<Profiles token="{token}"><t:Name>{token}</t:Name>{content}</Profiles>'


class OnvifEndpoint:
    """Passes each PTZ request to the rig as a JSON line: three speeds and a timeout in seconds."""

    def __init__(self) -> None:
        # Variants, for a test to set.
        self.clock_error = timedelta(days=-9000)
        self.requires_http_digest = False
        self.has_zoom = True
        self.has_stop = True
        self.stops_on_zero_velocity = True
        self.stops_on_timeout = True
        self.min_timeout_s: int | None = 1  # None: it rejects any Timeout
        self.pending_faults: list[str] = []  # for the next PTZ commands, one each
        self.media_service = "media"  # or media2
        # By profile token: the codec, width and height.
        self.profiles: dict[str, tuple[str, int, int] | None] = {"still": None, "main": None}
        self.reply_delay_s = 0.02
        self.password = PASSWORD
        self.stream = "rtsp://192.0.2.1:554/{token}"
        self.is_up = True
        self.refused_logins = 0
        self.requests: list[bytes] | None = None  # if a list, it collects the request bodies

        self._moves, self._rig_end = socket.socketpair(type=socket.SOCK_DGRAM)
        self._rig_end.setblocking(False)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _SoapHandler)
        self._server.camera = self  # type: ignore[attr-defined]
        self.port = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def fileno(self) -> int:
        return self._rig_end.fileno()

    def receive(self) -> bytes:
        return self._rig_end.recv(4096)

    def send(self, data: bytes) -> None:
        """Discard `data`: the HTTP handler has already replied."""

    def close(self) -> None:
        self.is_up = False
        self._server.shutdown()
        self._server.server_close()
        self._moves.close()
        self._rig_end.close()

    def handle_request(self, service: str, body: bytes, headers: Any) -> tuple[int, str]:
        """Return the HTTP status and SOAP envelope that respond to a request."""
        if self.requests is not None:
            self.requests.append(body)
        request = fromstring(body)
        action = request.find("{*}Body")[0]  # type: ignore[index]
        namespace, name = action.tag[1:].split("}")
        try:
            if name != "GetSystemDateAndTime" and not self._is_authorized(request, headers):
                self.refused_logins += 1
                if self.requires_http_digest:
                    return 401, ""
                raise _FaultError("NotAuthorized")
            if namespace != f"http://www.onvif.org/{_NAMESPACES.get(service)}":
                raise _FaultError("ActionNotSupported")
            result = self._execute_action(name, action)
            reply = f'<{name}Response xmlns="{namespace}">{result}</{name}Response>'
        except _FaultError as error:
            code = (
                f"<s:Value>s:Sender</s:Value><s:Subcode><s:Value>ter:{error}</s:Value></s:Subcode>"
            )
            reason = f'<s:Reason><s:Text xml:lang="en">{error}</s:Text></s:Reason>'
            return 400, _ENVELOPE.format(f"<s:Fault><s:Code>{code}</s:Code>{reason}</s:Fault>")
        return 200, _ENVELOPE.format(reply)

    @property
    def _now(self) -> datetime:
        return datetime.now(timezone.utc) + self.clock_error

    def _is_authorized(self, request: Element, headers: Any) -> bool:
        """Check the HTTP digest, or else the WS-Security UsernameToken and its timestamp."""
        if self.requires_http_digest:
            fields = parse_keqv_list(parse_http_list(headers.get("Authorization", "")[7:]))
            parts = (fields.get(key, "") for key in ("nonce", "nc", "cnonce", "qop"))
            ha1 = _hash_md5(USERNAME, "camera", self.password)
            ha2 = _hash_md5("POST", fields.get("uri", ""))
            return fields.get("response") == _hash_md5(ha1, *parts, ha2)
        user, digest, nonce, created = (
            request.findtext(f".//{{*}}UsernameToken/{{*}}{name}", "")
            for name in ("Username", "Password", "Nonce", "Created")
        )
        expected_digest = hashlib.sha1(
            base64.b64decode(nonce) + (created + self.password).encode()
        ).digest()
        if (user, base64.b64decode(digest)) != (USERNAME, expected_digest):
            return False
        return abs(datetime.fromisoformat(f"{created[:19]}+00:00") - self._now).total_seconds() < 5

    def _execute_action(self, name: str, action: Element) -> str:
        if name == "GetSystemDateAndTime":
            return self._now.strftime(
                "<SystemDateAndTime><t:DateTimeType>Manual</t:DateTimeType><t:DaylightSavings>false"
                "</t:DaylightSavings><t:UTCDateTime><t:Time><t:Hour>%H</t:Hour><t:Minute>%M"
                "</t:Minute><t:Second>%S</t:Second></t:Time><t:Date><t:Year>%Y</t:Year><t:Month>%m"
                "</t:Month><t:Day>%d</t:Day></t:Date></t:UTCDateTime></SystemDateAndTime>"
            )
        is_media2 = self.media_service == "media2"
        if name == "GetCapabilities":
            media = f"<t:XAddr>{self.port}/onvif/media</t:XAddr><t:StreamingCapabilities/>"
            media = "" if is_media2 else f"<t:Media>{media}</t:Media>"
            ptz = f"<t:XAddr>{self.port}/onvif/ptz</t:XAddr>"
            return f"<Capabilities>{media}<t:PTZ>{ptz}</t:PTZ></Capabilities>"
        if name == "GetServices":
            return "".join(
                f"<Service><Namespace>http://www.onvif.org/{_NAMESPACES[service]}</Namespace>"
                f"<XAddr>{self.port}/onvif/{service}</XAddr></Service>"
                for service in ("device_service", self.media_service, "ptz")
            )
        if name == "GetProfiles":
            if is_media2 and action.findtext("{*}Type") != "All":
                return '<Profiles token="main"/>'  # configurations are listed only on request
            return "".join(_format_profile(*each, is_media2) for each in self.profiles.items())
        if name == "GetConfigurationOptions":
            limits = f"<t:Min>PT{self.min_timeout_s or 0}S</t:Min><t:Max>PT60S</t:Max>"
            timeout = f"<t:PTZTimeout>{limits}</t:PTZTimeout>"
            return f"<PTZConfigurationOptions>{timeout}</PTZConfigurationOptions>"
        token = action.findtext("{*}ProfileToken", "")
        if name == "GetStreamUri" and token in self.profiles:
            if action.find("{*}Protocol" if is_media2 else "{*}StreamSetup") is None:
                raise _FaultError("InvalidArgVal")
            uri = self.stream.replace("{token}", token)
            return (
                f"<Uri>{uri}</Uri>" if is_media2 else f"<MediaUri><t:Uri>{uri}</t:Uri></MediaUri>"
            )
        if token != "main":
            raise _FaultError("NoProfile")
        return self._execute_ptz_command(name, action)

    def _parse_timeout_s(self, action: Element) -> float:
        if (text := action.findtext("{*}Timeout")) is None:
            return math.inf
        match = re.fullmatch(r"PT(\d+)S", text)
        if not match or self.min_timeout_s is None or int(match[1]) < self.min_timeout_s:
            raise _FaultError("TimeoutNotSupported")
        return int(match[1]) if self.stops_on_timeout else math.inf

    def _execute_ptz_command(self, name: str, action: Element) -> str:
        if self.pending_faults:
            raise _FaultError(self.pending_faults.pop())
        if name == "Stop" and not self.has_stop:
            raise _FaultError("ActionNotSupported")
        pan_tilt, zoom = (action.find(f".//{{*}}{part}") for part in ("PanTilt", "Zoom"))
        if pan_tilt is None or (zoom is not None and not self.has_zoom):
            raise _FaultError("InvalidArgVal")
        texts = pan_tilt.get("x", 0), pan_tilt.get("y", 0), 0 if zoom is None else zoom.get("x", 0)
        speeds = list(map(float, texts))
        line = json.dumps([*speeds, self._parse_timeout_s(action)])
        if name != "Stop" and not (any(speeds) or self.stops_on_zero_velocity):
            return ""
        with contextlib.suppress(OSError):  # the endpoint is closed
            self._moves.send(f"{line}\n".encode())
        time.sleep(self.reply_delay_s)
        return ""


class _SoapHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        camera: OnvifEndpoint = self.server.camera  # type: ignore[attr-defined]
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not camera.is_up:
            self.close_connection = True
            return
        status, text = camera.handle_request(re.sub(".*/", "", self.path), body, self.headers)
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            if status == 401:
                self.send_header("WWW-Authenticate", 'Digest realm="camera", nonce="1", qop="auth"')
            self.send_header("Content-Type", "application/soap+xml")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_: Any) -> None:
        pass
