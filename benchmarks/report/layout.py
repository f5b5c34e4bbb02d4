"""Picks columns out of stored results, and sets them side by side as Markdown."""

from typing import NamedTuple

from benchmarks import stored


class Column(NamedTuple):
    """A column of a table in the docs."""

    cells: dict[str, str]  # by the label of the row
    machines: list[str]


class Results:
    """One stored table, with its rows by their labels."""

    def __init__(self, benchmark, device, title):
        table = stored.load(benchmark, device)[title]
        name = table.machine.partition(",")[0]
        self.machine = name.removesuffix(" 80GB HBM3")  # an H100's name also gives its memory
        self.rows = {}
        for row in table.rows:
            label = next(iter(row.values()))
            self.rows[label] = row

    def measured(self, name):
        """Returns each shape's value in a column, without the mean and the worst."""
        return {label: row[name] for label, row in self.rows.items() if label not in ("mean", "worst")}

    def mean(self, name):
        return self.rows["mean"][name]

    def worst(self, name):
        return self.rows["worst"][name]

    def column(self, *names, divisor=1, separator=" / "):
        """Returns a column whose cells each hold the named values of one row. The mean is in bold."""
        cells = {}
        for label, row in self.rows.items():
            if label == "worst" or not all(name in row for name in names):
                continue
            cell = separator.join(_written(name, row[name], divisor) for name in names)
            cells[_without_brackets(label)] = f"**{cell}**" if label == "mean" else cell
        return Column(cells, [self.machine])

    def transposed(self, labels):
        """Returns the only row as a column. `labels` maps each label of the new rows to a name in the old one."""
        (row,) = self.rows.values()
        return Column({label: _written(name, row[name]) for label, name in labels.items()}, [self.machine])


def on_gpu(benchmark, title):
    return Results(benchmark, "cuda", title)


def on_cpu(benchmark, title):
    return Results(benchmark, "cpu", title)


def stacked(columns):
    """Joins columns end to end. `columns` maps what goes before each one's labels to that column."""
    cells = {}
    machines = []
    for prefix, column in columns.items():
        cells |= {prefix + label: cell for label, cell in column.cells.items()}
        machines += column.machines
    return Column(cells, machines)


def means_and_worst(tables, name):
    """Returns a column with a row for each of several tables: a ratio's mean, and in brackets its worst."""
    cells = {}
    for label, results in tables.items():
        cells[label] = f"{stored.figure(results.mean(name))}× ({stored.figure(results.worst(name))})"
    return Column(cells, [results.machine for results in tables.values()])


def table(first_heading, *columns):
    """Returns a table of (heading, column) pairs, and under it the machines that they were measured on."""
    labels = {}
    machines = {}
    for _, column in columns:
        labels |= column.cells
        machines |= dict.fromkeys(column.machines)
    headings = [first_heading, *[heading for heading, _ in columns]]
    rows = [[label, *[column.cells.get(label, "") for _, column in columns]] for label in labels]
    return f"{markdown(headings, rows)}\n\n*Measured on: {'; '.join(machines)}.*"


def markdown(headings, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    lines.insert(1, "|" + "---|" * len(headings))
    return "\n".join(lines)


def _without_brackets(label):
    """Returns a shape that was stored as a tuple as bare numbers, and any other label as it is."""
    return label[1:-1] if label.startswith("(") else label


def _written(name, value, divisor=1):
    if isinstance(value, str):
        return value
    unit = "×" if name.endswith("×") else ""
    return stored.figure(value / divisor) + unit
