"""The page, served as one response with inline CSS and scripts."""

import base64
import hashlib
from pathlib import Path

from aiohttp import web

_DIRECTORY = Path(__file__).parent
_SCRIPTS = {
    "page": (
        "common",
        "status",
        "live_image",
        "steering",
        "zone_map",
        "archive",
        "identities",
        "settings",
        "start",
    )
}


def _compute_csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def render_page(name: str, status: int = 200) -> web.Response:
    """Return `name`.html, with a Content-Security-Policy that allows only its inline code."""
    html = (_DIRECTORY / f"{name}.html").read_text("utf-8")
    style = (_DIRECTORY / "page.css").read_text("utf-8")
    script = "\n".join(
        (_DIRECTORY / f"{each}.js").read_text("utf-8") for each in _SCRIPTS.get(name, ())
    )
    policy = (
        "default-src 'none'; connect-src 'self'; img-src 'self' data:; media-src 'self'; "
        f"frame-ancestors 'none'; form-action 'self'; style-src {_compute_csp_hash(style)}; "
        f"script-src {_compute_csp_hash(script)}"
    )
    html = html.replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
    headers = {"Content-Security-Policy": policy}
    return web.Response(text=html, status=status, content_type="text/html", headers=headers)
