"""Downloading one file from the first mirror that serves a valid copy."""

import base64
import io
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from http.client import HTTPException, InvalidURL
from pathlib import Path
from typing import IO

from mnist_bp import __version__
from mnist_bp.data.catalog import FILE_SIZES
from mnist_bp.data.files import ARCHIVE_ERRORS, decompress_stream
from mnist_bp.errors import UserError
from mnist_bp.utils.text import redact_urls

MIN_BYTES_PER_SECOND = 1000  # a slower transfer counts as stalled
CHUNK_BYTES = 2**16
RETRY_SECONDS, MAX_RETRY_SECONDS = (0.25, 1.0, 3.0), 60
CERTIFICATE_HINT = (
    "Python cannot verify HTTPS certificates. Install the ca-certificates package (on macOS, run Python's "
    "'Install Certificates.command'), or set SSL_CERT_FILE to a certificate bundle."
)


class MirrorError(Exception):
    """A mirror's response is invalid."""


def download_file(
    path: Path,
    mirrors: Iterable[str],
    read_verified: Callable[[IO[bytes]], bytes | None],
    timeout: float,
    on_progress: Callable[[int, int | None], None],
) -> tuple[str, bytes]:
    """Return the mirror that succeeded, and the verified, decompressed content for `path`."""
    failures, hints = [], []
    for mirror in mirrors:
        url = f"{redact_urls(mirror).rstrip('/')}/{path.name}.gz"
        try:
            fetch = partial(_fetch_body, _create_request(mirror, url), FILE_SIZES[path.name], timeout, on_progress)
            return mirror, _verify_body(_retry_transient_failures(fetch), read_verified)
        except urllib.error.HTTPError as error:
            failures.append(f"  {url}: HTTP {error.code} {error.reason}")
        except (MirrorError, OSError, HTTPException, ValueError) as error:
            reason = error.reason if isinstance(error, urllib.error.URLError) else error
            failures.append(f"  {url}: {'the URL is invalid' if isinstance(error, InvalidURL) else reason}")
            if isinstance(reason, ssl.SSLCertVerificationError):
                hints = [CERTIFICATE_HINT]
    lines = [
        f"No mirror could supply {path.name}.gz:",
        *failures,
        *hints,
        "Retry later, or specify another source with --mirror URL.",
        f"Or copy these files to {path.parent.absolute()} manually:",
        *(f"  {filename}.gz" for filename in FILE_SIZES),
        "To work offline, train with --data sample.",
    ]
    raise UserError("\n".join(lines))


def _create_request(mirror: str, url: str) -> urllib.request.Request:
    """`url` lacks the credentials and the query of `mirror`, so that messages can show it."""
    parts, headers = urllib.parse.urlsplit(mirror), {"User-Agent": f"mnist-bp/{__version__}"}
    request = urllib.request.Request(f"{url}?{parts.query}" if parts.query else url, headers=headers)
    if parts.username:
        credentials = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(credentials).decode()}")
    return request


def _retry_transient_failures(fetch: Callable[[], bytes]) -> bytes:
    """A server that asks for a longer wait than MAX_RETRY_SECONDS is given up, in favor of the next mirror."""
    for delay in RETRY_SECONDS:
        try:
            return fetch()
        except urllib.error.HTTPError as error:
            delay = max(delay, _parse_retry_after(error.headers.get("Retry-After", "")))
            if (error.code != 429 and error.code < 500) or delay > MAX_RETRY_SECONDS:
                raise
        except OSError as error:
            if not isinstance(getattr(error, "reason", error), ConnectionResetError):
                raise
        time.sleep(delay)
    return fetch()


def _parse_retry_after(value: str) -> float:
    """The header holds either seconds or a date."""
    with suppress(ValueError):
        return int(value) if value.isdecimal() else parsedate_to_datetime(value).timestamp() - time.time()
    return 0


def _fetch_body(
    request: urllib.request.Request, max_size: int, timeout: float, on_progress: Callable[[int, int | None], None]
) -> bytes:
    body = bytearray()
    with urllib.request.urlopen(request, timeout=timeout) as response:
        content_length = int(response.headers.get("Content-Length", 0)) or None
        start_time = time.monotonic()
        while chunk := response.read1(CHUNK_BYTES):
            body += chunk
            on_progress(len(body), content_length)
            if body[:64].lstrip().startswith(b"<"):
                raise MirrorError("the response is an HTML page")
            if len(body) > max_size + CHUNK_BYTES:
                raise MirrorError(f"the response exceeds the expected {max_size:,} bytes")
            if time.monotonic() - start_time > timeout + len(body) / MIN_BYTES_PER_SECOND:
                raise MirrorError("the transfer stalled")
    if content_length and len(body) < content_length:
        raise MirrorError(f"the response was truncated after {len(body):,} of {content_length:,} bytes")
    return bytes(body)


def _verify_body(body: bytes, read_verified: Callable[[IO[bytes]], bytes | None]) -> bytes:
    try:
        content = read_verified(decompress_stream(io.BytesIO(body)))
    except ARCHIVE_ERRORS as error:
        raise MirrorError("the archive is truncated or corrupt") from error
    if content is None:
        raise MirrorError("the SHA-256 checksum does not match")
    return content
