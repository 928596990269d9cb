"""Opens a network camera: transport, timeouts and TLS."""

import contextlib
import socket
import ssl
from typing import Any
from urllib.parse import urlsplit

import av

from firmware_app.camera.decoder import LENIENT_METADATA_OPTIONS
from firmware_app.camera.settings import REDACTED, CameraSettings, escape_credentials, redact_source
from firmware_app.errors import FollowcamError, LoginError

# FFmpeg polls a socket before it times out, so a stall of this process is not a timeout.
_SOCKET_TIMEOUT_S = 5
# PyAV's timeout counts such a stall. It is for a camera that sends only control packets.
_PACKET_TIMEOUT_S = 60.0
_TLS_PORTS = {"https": 443, "rtmps": 443, "rtsps": 322}
_AMBIGUOUS_HOST_ADVICE = (
    " The host is ambiguous: write rtsp://user:password@host:port/path, "
    "and escape any / or ? in the password as %2F or %3F."
)


class UnreachableError(FollowcamError):
    """The connection timed out, so trying another RTSP transport would not help."""


def open_stream(settings: CameraSettings, rtsp_transport: str) -> Any:
    """Open `settings.source` as a PyAV container. Errors show only the redacted address."""
    address = escape_credentials(settings.source)
    scheme = address.partition("://")[0]
    timeout_us = str(_SOCKET_TIMEOUT_S * 1_000_000)
    options = {
        "rtsp_transport": rtsp_transport,
        "probesize": "32768",
        "analyzeduration": "100000",
        "rw_timeout": timeout_us,
        "tls_verify": str(int(settings.tls_verify)),
        "ca_file": _get_ca_file(),
    }
    if not scheme.startswith("rtmp"):  # for RTMP this option means "listen"
        options["timeout"] = timeout_us
    try:
        return av.open(
            address, options=options, timeout=_PACKET_TIMEOUT_S, **LENIENT_METADATA_OPTIONS
        )
    except av.FFmpegError as error:
        name = redact_source(settings.source)
        prefix = f"Cannot open the stream at {name}"
        advice = "Check the address, path and password in camera.source."
        advice += _AMBIGUOUS_HOST_ADVICE * name.endswith(REDACTED)
        if isinstance(error, av.HTTPUnauthorizedError):
            raise LoginError(f"{prefix}: {error.strerror}. {advice}") from None
        if isinstance(error, av.ExitError | TimeoutError):
            raise UnreachableError(f"{prefix}: the connection timed out. {advice}") from None
        if scheme in _TLS_PORTS and settings.tls_verify and (cause := _check_certificate(address)):
            raise FollowcamError(
                f"{prefix}: its TLS certificate is not trusted ({cause}). Add it to the system's "
                "trust store, or set camera.tls_verify to false to accept any certificate."
            ) from None
        raise FollowcamError(f"{prefix}: {error.strerror}. {advice}") from None


def _get_ca_file() -> str:
    return ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt"


def _check_certificate(address: str) -> str | None:
    """Return why TLS verification fails, or None. FFmpeg reports only an I/O error."""
    with contextlib.suppress(OSError, ValueError):
        url = urlsplit(address)
        context = ssl.create_default_context(cafile=_get_ca_file())
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # as in FFmpeg
        endpoint = url.hostname, url.port or _TLS_PORTS[url.scheme]
        with socket.create_connection(endpoint, _SOCKET_TIMEOUT_S) as connection:
            try:
                context.wrap_socket(connection, server_hostname=url.hostname).close()
            except ssl.SSLCertVerificationError as error:
                return error.verify_message.partition(",")[0]  # the rest quotes the host
    return None
