from headspan._arrays import Array, Settings

__version__: str

def attend(
    q: Array, k: Array, v: Array, mask: Array | None, out: Array, settings: Settings, /
) -> None: ...
