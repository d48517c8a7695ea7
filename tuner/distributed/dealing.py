"""Share rows among workers. Every rank works out the same answer, so nothing is communicated."""

from collections.abc import Hashable, Sequence


def deal(sizes: Sequence[int], workers: int, kinship: Sequence[Hashable] | None = None) -> list[list[int]]:
    """Return each worker's row indices, longest first, with about as many tokens for each.

    Rows of equal `kinship` stay next to each other, and on one worker where that keeps the shares even.
    """
    families: dict[Hashable, list[int]] = {}
    for index in range(len(sizes)):
        families.setdefault(kinship[index] if kinship else index, []).append(index)
    units = sorted(families.values(), key=lambda family: -max(sizes[index] for index in family))
    if len(units) % workers or len({len(unit) for unit in units}) > 1:
        units = [[index] for unit in units for index in unit]
    shares: list[list[int]] = [[] for _ in range(workers)]
    for position, unit in enumerate(units):
        lap, place = divmod(position, workers)
        shares[workers - 1 - place if lap % 2 else place] += unit
    return shares


def even_out(batches: list[list[int]], sizes: Sequence[int]) -> list[list[int]]:
    """As many batches, with about as many tokens in each. Where nothing is padded, that lowers the peak for free."""
    indices = [index for batch in batches for index in batch]
    return [[indices[place] for place in share] for share in deal([sizes[index] for index in indices], len(batches))]


def cut(indices: list[int], sizes: Sequence[int], rows: int | None, tokens: int | None = None) -> list[list[int]]:
    """Cut a share into batches of at most `rows` rows and `tokens` tokens, padding counted. A longer row goes alone."""
    batches: list[list[int]] = []
    width = 0
    for index in indices:
        width = max(width, sizes[index])
        count = len(batches[-1]) + 1 if batches else 0
        if not batches or (rows and count > rows) or (tokens and count * width > tokens):
            batches.append([])
            width = sizes[index]
        batches[-1].append(index)
    return batches
