"""Benchmarks print Markdown tables, ready for the docs."""


def show(header, rows):
    def cell(value):
        if isinstance(value, float):
            return (
                f"{value:,.0f}"
                if abs(value) >= 100
                else f"{value:.{1 if abs(value) >= 10 else 2 if abs(value) >= 1.1 else 4}f}"
            )
        return f"{value:,}" if isinstance(value, int) else str(value)

    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(cell, row)), "|")
    print(flush=True)
