"""Times the cases of this package's modules, or those whose names hold the first argument.

A module's `CASES` maps a name to a function from a number of rows to a `Work`.
"""

import pkgutil
import sys
from importlib import import_module

from benchmarks import families
from benchmarks.timing import number, print_header, print_machine, print_row

N_ROWS = (100, 10_000)


def cases():
    for module in pkgutil.iter_modules(families.__path__):
        if module.name != "__main__":
            yield from import_module(f"{families.__name__}.{module.name}").CASES.items()


def main(wanted=""):
    print_machine("shap")
    print_header("Model", "Fastest peer", *(f"{n:,} rows: ms, and times as fast" for n in N_ROWS))
    for name, make in cases():
        if wanted in name:
            peers, cells = [], []
            for n_rows in N_ROWS:
                own, theirs = make(n_rows).compare(threads=1)
                peers.append(min(theirs, key=theirs.get))
                cells.append(f"{number(1e3 * own)}, {number(theirs[peers[-1]] / own)}x")
            print_row(name, ", then ".join(dict.fromkeys(peers)), *cells)


if __name__ == "__main__":
    main(*sys.argv[1:])
