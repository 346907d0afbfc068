"""Files in requests and in answers."""

import re
from pathlib import Path

from fastapi import HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from normlab.errors import Conflict
from normlab.records import StoredFile
from normlab.service.store.files import Storage

BINARY = "application/octet-stream"


async def save_body(request: Request, target: Path) -> None:
    with target.open("wb") as file:
        async for chunk in request.stream():
            await run_in_threadpool(file.write, chunk)


def send_stored_file(
    request: Request,
    storage: Storage,
    folder: str,
    file: StoredFile,
    *,
    save_as: str,
    media_type: str,
    remedy: str,
) -> Response:
    """With `Range` and `If-None-Match`. `remedy` is what to do if the file has been lost."""
    etag = f'"{file.sha256}"'
    headers = {
        "ETag": etag,
        "Cache-Control": "private, no-cache",
        "Accept-Ranges": "bytes",
        "X-Content-Type-Options": "nosniff",
        "Content-Disposition": f'attachment; filename="{save_as}"',
    }
    if etag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)

    key = f"{folder}/{file.name}"
    if not storage.has_whole(folder, file):
        raise Conflict(f"{file.name} is missing from storage or damaged. {remedy}")
    is_same_file = request.headers.get("if-range", etag) == etag
    part = _requested_part(request.headers.get("range", ""), file.size) if is_same_file else None
    sent = part or range(file.size)
    headers["Content-Length"] = str(len(sent))
    if part:
        headers["Content-Range"] = f"bytes {part[0]}-{part[-1]}/{file.size}"
    content = storage.read(key, sent.start, sent.stop) if request.method == "GET" else iter(())
    return StreamingResponse(content, 206 if part else 200, headers, media_type)


def _requested_part(header: str, size: int) -> range | None:
    """The bytes that a `Range` header asks for. Any form but a single range gets the whole file."""
    match = re.fullmatch(r"bytes=([0-9]{0,19})-([0-9]{0,19})", header)
    if match is None or not any(match.groups()):
        return None
    first, last = match.groups()
    if first:
        part = range(int(first), min(int(last) + 1, size) if last else size)
    else:
        part = range(max(size - int(last), 0), size)
    if not part:
        raise HTTPException(416, f"The file has {size:,} bytes.", {"Content-Range": f"bytes */{size}"})
    return part
