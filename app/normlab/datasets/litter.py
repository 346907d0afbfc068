"""What macOS, Windows and other tools leave in a folder unasked."""

LITTER = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "icon\r"}


def is_litter(relative_path: str) -> bool:
    return any(
        part.startswith(".") or part in LITTER or part.endswith(":zone.identifier")
        for part in relative_path.lower().split("/")
    )
