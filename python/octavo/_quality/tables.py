"""The tables of a report."""

from collections.abc import Iterable, Sequence

from octavo._quality.retrieval import Retrieval
from octavo._quality.scores import Score, Scores

_LAYERS_SHOWN = 5


def print_scores(scores: dict[str, Scores]) -> None:
    def row(name: str, score: Score) -> list[str]:
        return [
            name,
            f"{score.first_position}-{score.last_position}",
            f"{score.tokens:,}",
            f"{score.perplexity:.3f}",
            f"{score.perplexity_change:+.2%}",
            f"{score.standard_error:.2%}",
            f"{score.kl_divergence:.5f}",
            f"{score.top1_agreement:.1%}",
        ]

    header = ["setting", "positions", "tokens", "perplexity", "change", "+/-", "KL", "top-1"]
    _print_table(header, (row(name, each.overall) for name, each in scores.items()))
    if any(len(each.by_position) > 1 for each in scores.values()):
        print("\nBy position:")
        _print_table(header, (row(name, s) for name in scores for s in scores[name].by_position))


def print_layers(divergences: list[float], tokens: int, wide_layers: list[int]) -> None:
    print(f"\nThe layers that cost most, each alone in e4m3, over the first {tokens} tokens:")
    total = sum(divergences) or 1
    worst = sorted(enumerate(divergences), key=lambda entry: -entry[1])[:_LAYERS_SHOWN]
    rows = (
        [
            f"{layer}{' (kept in 16 bits)' * (layer in wide_layers)}",
            f"{kl:.5f}",
            f"{kl / total:.0%}",
        ]
        for layer, kl in worst
    )
    _print_table(["layer", "KL", "share"], rows)


def print_retrieval(results: dict[str, list[Retrieval]], tokens: int) -> None:
    print(f"\nFacts planted in {tokens:,} tokens, by depth, with the right answer's probability:")
    depths = [f"{each.depth:.0%}" for each in next(iter(results.values()))]
    rows = (
        [name, *(f"{'found' if each.found else 'missed'} {each.probability:.2f}" for each in found)]
        for name, found in results.items()
    )
    _print_table(["setting", *depths], rows)


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, *rows]
    first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
    for label, *cells in lines:
        print(label.ljust(first), *map(str.rjust, cells, others), sep="  ")
