"""Token counts as four kinds that do not overlap."""

from fleetwatch.model.events import Usage


def split_by_cache(
    prompt: int | None,
    read: int | None,
    written: int | None,
    output: int | None,
    *,
    for_an_hour: int = 0,
    may_omit_writes: bool = False,
) -> Usage:
    """`prompt` holds the cached tokens too, unless it is too small to, as Anthropic's own count mostly is.

    `may_omit_writes`: it may hold the reads alone. LiteLLM has counted both ways.
    """
    if read is not None or written is not None:
        read, written = read or 0, written or 0
        if prompt is not None and prompt >= read + written:
            prompt -= read + written
        elif prompt is not None and prompt >= read and may_omit_writes:
            prompt -= read
    return Usage(input=prompt, cache_read=read, cache_write=written, output=output, cache_write_1h=for_an_hour)
