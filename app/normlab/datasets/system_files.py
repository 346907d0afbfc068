"""What macOS, Windows and other tools leave in a folder unasked."""

SYSTEM_FILES = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "icon\r"}


def is_system_file(relative_path: str) -> bool:
    return any(
        part.startswith(".") or part in SYSTEM_FILES or part.endswith(":zone.identifier")
        for part in relative_path.lower().split("/")
    )
