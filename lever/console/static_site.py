"""The console's static content and security headers."""

from pathlib import Path

_STATIC_DIRECTORY = Path(__file__).with_name("static")
MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
SECURITY_HEADERS = {
    "content-security-policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "permissions-policy": "microphone=(self), camera=(), display-capture=(), geolocation=()",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}
LINK_EXPIRED_PAGE = b"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="/static/icon.svg" type="image/svg+xml">
<link rel="stylesheet" href="/static/style.css">
<title>lever: this link no longer works</title>
<main class="error-page">
<img src="/static/icon.svg" alt="" width="28" height="28">
<h1>This link no longer works</h1>
<p class="muted">A link opens the console once, within a few minutes.
This one was used or has expired, or the broker has restarted.
<p>Run <code>lever console</code> for a new one.
<p class="muted">If it is new and you did not open it, someone else may have.
<code>lever down</code> ends every session.
</main>
"""


def list_static_files() -> dict[str, Path]:
    """Return the static files by URL path. A request path is looked up here, and is never used as a file name."""
    files = (path for path in _STATIC_DIRECTORY.rglob("*") if path.suffix in MEDIA_TYPES)
    return {f"/static/{path.relative_to(_STATIC_DIRECTORY).as_posix()}": path for path in files}


def render_index(token: str | None) -> bytes:
    page = (_STATIC_DIRECTORY / "index.html").read_bytes()
    return page.replace(b"<!--session-->", f'<meta name="lever-session" content="{token}">'.encode()) if token else page
