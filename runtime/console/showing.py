"""`tellask show`."""


def show(store: str | None, session: str | None, output: str | None) -> None:
    raise NotImplementedError
