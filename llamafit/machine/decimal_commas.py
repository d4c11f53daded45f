"""Says how a decimal comma was read."""

from collections.abc import Iterator

from llamafit.core.options import Options


def comma_warnings(options: Options, cards: int) -> Iterator[str]:
    """How a size such as 20,6G was read, where a list is as likely."""
    for option, size in options.decimal_commas:
        whole, _, rest = size.partition(",")
        unit = rest.lstrip("0123456789")
        fraction = rest.removesuffix(unit)
        if fraction.startswith("0"):
            continue
        if option == "--vram" and cards <= len(options.vram):
            continue  # every card has its value
        if option == "--gpu" and fraction == "5":
            continue  # half a GiB is likelier than a card of 5
        yield (
            f"{option} {size} was read as one size, {whole}.{rest}. "
            f"For two cards, give each its unit: {whole}{unit},{rest}."
        )
