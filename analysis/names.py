"""Names from a model, where room is short."""


def shortened(name: str, columns: int) -> str:
    """Exporters put what tells two names apart at the end."""
    return name if len(name) <= columns else f"...{name[3 - columns :]}"
