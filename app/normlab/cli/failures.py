"""What a user reads in place of a traceback."""


def explain(error: Exception) -> str:
    from normlab.errors import NormlabError

    if isinstance(error, NormlabError):
        return f"Error: {error}"
    raise error
