"""Consistency checks of a model that is being loaded or imported."""


class ModelIntegrityError(Exception):
    """A failed consistency check. The loader or importer catches it and adds the file name."""


def require_valid(condition: object, message: str) -> None:
    if not condition:
        raise ModelIntegrityError(message)
