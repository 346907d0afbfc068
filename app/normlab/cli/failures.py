"""What a user reads in place of a traceback."""


def explain(error: Exception) -> str | None:
    """None for an error that is normlab's own fault, whose traceback is worth having."""
    from normlab.errors import Invalid, NormlabError

    if isinstance(error, Invalid) and len(error.faults) > 1:
        return "\n  ".join([f"Error: {len(error.faults)} things to correct:", *map(str, error.faults)])
    if isinstance(error, OSError) and error.filename:
        return f"Error: {error.filename}: {error.strerror}"
    return f"Error: {error}" if isinstance(error, NormlabError | OSError) else None
