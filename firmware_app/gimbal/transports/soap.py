"""A minimal SOAP client for ONVIF's Device, Media and PTZ services."""

import base64
import contextlib
import hashlib
import math
import os
import time
from datetime import datetime, timedelta, timezone
from urllib.parse import quote, unquote, urlsplit
from xml.etree.ElementTree import Element, ParseError, fromstring
from xml.sax.saxutils import escape

import requests
from requests.auth import HTTPDigestAuth

from firmware_app.camera.settings import escape_credentials, redact_source
from firmware_app.errors import FollowcamError, LoginError

_ONVIF = "http://www.onvif.org"
SCHEMA = f"{_ONVIF}/ver10/schema"
_SERVICES = {
    "Device": f"{_ONVIF}/ver10/device/wsdl",
    "Media": f"{_ONVIF}/ver10/media/wsdl",
    "Media2": f"{_ONVIF}/ver20/media/wsdl",
    "PTZ": f"{_ONVIF}/ver20/ptz/wsdl",
}
_WSS = "http://docs.oasis-open.org/wss/2004/01/oasis-200401-wss"
_TIMEOUT_S = 3.0
_MAX_REPLY_BYTES = 1 << 20
_CLOCK_FIELDS = "Year", "Month", "Day", "Hour", "Minute", "Second"
_PREFERRED_WIDTH_PX = 1280
_STREAM_SETUP = (
    f'<StreamSetup><Stream xmlns="{SCHEMA}">RTP-Unicast</Stream>'
    f'<Transport xmlns="{SCHEMA}"><Protocol>RTSP</Protocol></Transport></StreamSetup>'
)


class OnvifError(FollowcamError):
    """The server replied, but with a SOAP fault or without the requested ONVIF service."""


def _find_configuration(profile: Element, kind: str) -> Element | None:
    """Returns the `kind` configuration of a Media or Media2 `profile`, or None."""
    paths = f"{{*}}{kind}Configuration", f"{{*}}Configurations/{{*}}{kind}"
    return next((each for path in paths for each in profile.iterfind(path)), None)


def _format_token(tag: str, element: Element) -> str:
    return f"<{tag}>{escape(element.get('token', ''))}</{tag}>"


def _select_stream_profile(profiles: list[Element], ptz_profile: Element) -> Element:
    """The profile of the same sensor that is nearest to undistorted 720p H.264."""
    candidates = []
    source = ptz_profile.findtext(".//{*}SourceToken")
    for profile in profiles:
        encoder = _find_configuration(profile, "VideoEncoder")
        if encoder is not None and profile.findtext(".//{*}SourceToken") == source:
            with contextlib.suppress(ValueError):  # no valid resolution
                log_width, log_height = (
                    math.log2(int(encoder.findtext(f"{{*}}Resolution/{{*}}{side}", "")))
                    for side in ("Width", "Height")
                )
                is_h264 = encoder.findtext("{*}Encoding") == "H264"
                candidates.append((log_width, log_width - log_height, is_h264, profile))
    if not candidates:
        return ptz_profile
    sensor_log_aspect = max(each[:2] for each in candidates)[1]

    def compute_cost(candidate: tuple[float, float, bool, Element]) -> tuple[float, float]:
        """Another codec costs as much as a factor of 2 in width. A tie goes to the smaller."""
        log_width, log_aspect, is_h264, _ = candidate
        size_cost = abs(log_width - math.log2(_PREFERRED_WIDTH_PX))
        cost = size_cost + 2 * abs(log_aspect - sensor_log_aspect) + (not is_h264)
        return round(cost, 2), log_width

    return min(candidates, key=compute_cost)[-1]


class OnvifCamera:
    """An HTTP session with one camera, with WS-Security and HTTP digest authentication."""

    def __init__(self, address: str, username: str | None, password: str | None) -> None:
        """Queries the clock, the service addresses and the first profile that has PTZ."""
        parts = urlsplit(escape_credentials(address))
        self._name = redact_source(address)
        self._origin = parts._replace(netloc=parts.netloc.rpartition("@")[2])
        self._username = username or unquote(parts.username or "")
        self._password = password or unquote(parts.password or "")
        self._session = requests.Session()
        self._session.trust_env = False  # ignore proxy settings
        self._session.auth = HTTPDigestAuth(self._username, self._password)  # on a 401
        path = parts.path if parts.path.strip("/") else "/onvif/device_service"
        self._addresses = {"Device": self._origin._replace(path=path).geturl()}
        self._clock = datetime.now(timezone.utc), time.monotonic()
        self.read_clock()
        self._find_services()
        self._is_media2 = "Media2" in self._addresses and "Media" not in self._addresses
        reply = self._call_media("GetProfiles", "", "<Type>All</Type>")
        profiles = reply.findall(".//{*}Profiles")
        pairs = ((each, _find_configuration(each, "PTZ")) for each in profiles)
        steerable = [(each, ptz) for each, ptz in pairs if ptz is not None]
        if "PTZ" not in self._addresses or not steerable:
            raise FollowcamError(
                f"The camera at {self._name} has no PTZ profile. Set gimbal.protocol to digital."
            )
        profile, configuration = steerable[0]
        self.profile_token = _format_token("ProfileToken", profile)
        self.configuration_token = _format_token("ConfigurationToken", configuration)
        self._stream_profile = _select_stream_profile(profiles, profile)

    def close(self) -> None:
        self._session.close()

    def read_clock(self) -> None:
        """Reads the camera's clock, which the timestamp of a WS-Security token must match."""
        with contextlib.suppress(OnvifError, LoginError, ValueError):
            reply = self.call_service("Device", "GetSystemDateAndTime", signed=False)
            timestamp = " ".join(
                reply.findtext(f".//{{*}}UTCDateTime//{{*}}{field}", "") for field in _CLOCK_FIELDS
            )
            self._clock = datetime.strptime(timestamp, "%Y %m %d %H %M %S"), time.monotonic()

    def get_stream_uri(self) -> str:
        """Returns the RTSP URI of the selected profile, including the credentials."""
        token = _format_token("ProfileToken", self._stream_profile)
        reply = self._call_media(
            "GetStreamUri", _STREAM_SETUP + token, f"<Protocol>RTSP</Protocol>{token}"
        )
        parts = urlsplit(reply.findtext(".//{*}Uri", "").strip())
        host = self._origin.netloc.removesuffix(f":{self._origin.port}")
        login = f"{quote(self._username, '')}:{quote(self._password, '')}@" * bool(self._username)
        return parts._replace(netloc=login + host + f":{parts.port}" * bool(parts.port)).geturl()

    def call_service(
        self, service: str, action: str, content: str = "", signed: bool = True
    ) -> Element:
        """Posts a SOAP request and returns the parsed reply. `signed` adds WS-Security."""
        if service not in self._addresses:
            raise OnvifError(f"The camera at {self._name} has no ONVIF {service} service.")
        namespace = _SERVICES[service]
        header = self._build_security_header() if signed and self._username else ""
        envelope = (
            f'<s:Envelope xmlns:s="http://www.w3.org/2003/05/soap-envelope">{header}'
            f'<s:Body><{action} xmlns="{namespace}">{content}</{action}></s:Body></s:Envelope>'
        )
        content_type = f'application/soap+xml; charset=utf-8; action="{namespace}/{action}"'
        status, body = self._post_request(self._addresses[service], envelope.encode(), content_type)
        if status in (401, 403) or b"NotAuthorized" in body or b"FailedAuthentication" in body:
            raise LoginError(
                f"The camera at {self._name} refuses the user name or password. Check those under "
                "gimbal.options. Many cameras need a separate ONVIF account, made in their app."
            )
        try:
            reply = fromstring(body or b"<empty/>")
        except ParseError:
            reply = Element("other")
        if (reason := reply.findtext(".//{*}Fault//{*}Text")) is not None:
            raise OnvifError(f"The camera refuses {action}: {reason[:80]!r}.")
        if status != 200 or reply.tag == "other":
            raise OnvifError(
                f"The reply from {self._name} is not ONVIF. Turn ONVIF on in the camera's "
                "settings, and check its port: often 80, 2020 or 8000."
            )
        return reply

    def _call_media(self, action: str, content: str, media2_content: str) -> Element:
        if self._is_media2:
            return self.call_service("Media2", action, media2_content)
        return self.call_service("Media", action, content)

    def _post_request(self, address: str, body: bytes, content_type: str) -> tuple[int, bytes]:
        try:
            with self._session.post(
                address,
                body,
                headers={"Content-Type": content_type},
                timeout=_TIMEOUT_S,
                allow_redirects=False,
                stream=True,
            ) as reply:
                content = b""
                for chunk in reply.iter_content(1 << 16):
                    if len(content := content + chunk) > _MAX_REPLY_BYTES:
                        break
                return reply.status_code, content
        except requests.exceptions.SSLError:
            cause = "has a certificate that is not trusted. Use its http:// address"
        except (OSError, ValueError):
            cause = "does not answer. Check its power, and its address and ONVIF port"
        raise FollowcamError(f"The camera at {self._name} {cause}.")

    def _build_security_header(self) -> str:
        """Returns a WS-Security UsernameToken with a password digest, on the camera's clock."""
        camera_time, read_s = self._clock
        created = f"{camera_time + timedelta(seconds=time.monotonic() - read_s):%Y-%m-%dT%H:%M:%SZ}"
        nonce = os.urandom(16)
        digest = hashlib.sha1(nonce + created.encode() + self._password.encode()).digest()
        return (
            f'<s:Header><Security xmlns="{_WSS}-wssecurity-secext-1.0.xsd"><UsernameToken>'
            f"<Username>{escape(self._username)}</Username>"
            f'<Password Type="{_WSS}-username-token-profile-1.0#PasswordDigest">'
            f"{base64.b64encode(digest).decode()}</Password>"
            f'<Nonce EncodingType="{_WSS}-soap-message-security-1.0#Base64Binary">'
            f"{base64.b64encode(nonce).decode()}</Nonce>"
            f'<Created xmlns="{_WSS}-wssecurity-utility-1.0.xsd">{created}</Created>'
            "</UsernameToken></Security></s:Header>"
        )

    def _find_services(self) -> None:
        """Older cameras have only GetCapabilities, and only GetServices lists Media2."""
        urls: dict[str, str | None] = {}
        with contextlib.suppress(OnvifError):
            reply = self.call_service("Device", "GetCapabilities", "<Category>All</Category>")
            urls = {name: reply.findtext(f".//{{*}}{name}/{{*}}XAddr") for name in _SERVICES}
        if not urls.get("Media"):
            reply = self.call_service(
                "Device", "GetServices", "<IncludeCapability>false</IncludeCapability>"
            )
            services = reply.iterfind(".//{*}Service")
            by_namespace = {s.findtext("{*}Namespace"): s.findtext("{*}XAddr") for s in services}
            urls = {
                name: by_namespace.get(namespace) or urls.get(name)
                for name, namespace in _SERVICES.items()
            }
        for name in ("Media", "Media2", "PTZ"):
            if address := urls[name]:
                # Behind NAT it lists its private address. Send credentials to no other host.
                parts = urlsplit(address.strip())
                base = parts if parts.hostname == self._origin.hostname else self._origin
                self._addresses[name] = base._replace(path=parts.path).geturl()
