"""A filtered group-by over an encrypted table, with an encrypted query parameter:

SELECT department, COUNT(*), SUM(salary) FROM staff WHERE age >= ? GROUP BY department

The table comes from a CSV file with those three columns, or else is made up. It is encrypted and
packed a page at a time, and saved. The server answers from the saved file, a tile at a time. It
learns the numbers of rows and of departments, and how many bits each column needs.
"""

import argparse
import csv
import functools
import io
import re
import sys
import tempfile
import time
import unicodedata
from pathlib import Path

import ftfy
import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import jaxfhe

COLUMNS = "department", "age", "salary"
PAGE_ROWS = 1024

# 1234, or 1,234.00 and its kin. But 1,234 is not here, since its mark may be a decimal one.
WHOLE_NUMBER = re.compile(
    r"(\d+|\d{1,3}(?:[\s'\u2019]\d{3})+)(?:[.,]00?)?"
    r"|(\d{1,3}(?:,\d{3})+)\.00?|(\d{1,3}(?:\.\d{3})+),00?"
)

TOTAL = re.compile(r"(.*\s|sub-?)?(totals?|sum|average)\W*", re.IGNORECASE)
SUBTOTAL = re.compile(r"^(sub-?)?totals?\W+", re.IGNORECASE)  # before a department's name
WORKBOOKS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"  # how .xlsx and .ods files begin, and .xls


class TableError(Exception):
    """The file does not hold a table that can be read without guessing."""


def query(table, least_age, departments):
    """What the server computes. It is ordinary `jax.numpy`."""
    members = table["department"].astype(int)[:, None] == jnp.arange(departments)
    members &= (table["age"].astype(int) >= least_age)[:, None]
    return members.sum(0), jnp.where(members, table["salary"].astype(int)[:, None], 0).sum(0)


def read_table(path, encoding=None, thousands=""):
    """The three columns of a CSV file, as lists."""
    data = path.read_bytes()
    if data.startswith(WORKBOOKS):
        raise TableError("It is a workbook, such as .xlsx, or an archive. Save the sheet as CSV.")
    try:
        text, used = (data.decode(encoding), None) if encoding else ftfy.guess_bytes(data)
    except (UnicodeError, LookupError) as error:
        raise TableError(f"It cannot be decoded ({error}). Name its --encoding.") from None
    if used and not used.startswith("utf"):
        print(f"Read as {used.removeprefix('sloppy-')}. If names look wrong, give the --encoding.")
    lines = io.StringIO(unicodedata.normalize("NFC", text.removeprefix("\ufeff")), newline="")
    header, delimiter, above = find_header(lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    table = {name: [] for name in COLUMNS}
    start = above + 1
    try:
        for row in reader:
            for name, cell in named_cells(row, header, delimiter).items():
                table[name].append(cell if name == "department" else number(name, cell, thousands))
            start = above + reader.line_num + 1
    except TableError as error:
        raise TableError(f"Line {start}: {error}") from None
    except csv.Error as error:
        raise TableError(f"Line {start}: A quote is misplaced or never closed ({error}).") from None
    if not table["age"]:
        raise TableError("It has no rows below its header.")
    names = set(table["department"])
    if subtotals := sorted(name for name in names if SUBTOTAL.sub("", name) in names - {name}):
        raise TableError(f"{subtotals[0]!r} looks like a row of totals. Remove that row.")
    if ends_in_totals(table):
        raise TableError(
            f"Its last row, {table['department'][-1]!r}, holds the total of the salaries above it. "
            "Remove that row, or move it up if it is a person's."
        )
    return table


def find_header(lines):
    """Reads up to the first row that names all the columns. Gives it, its delimiter and line."""
    nearest = COLUMNS
    for delimiter in ",;\t|":
        lines.seek(0)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            header = [cell.strip().casefold() for cell in row]
            nearest = min(nearest, [name for name in COLUMNS if name not in header], key=len)
            if not nearest:
                if twice := [name for name in COLUMNS if header.count(name) > 1]:
                    raise TableError(f"Two columns are called {twice[0]}. Rename one.")
                return header, delimiter, reader.line_num
    cause = f" The nearest lacks {' and '.join(nearest)}." if nearest != COLUMNS else ""
    raise TableError(f"No row names the columns {', '.join(COLUMNS)}.{cause}")


def named_cells(row, header, delimiter):
    """The text in each of the columns; nothing for an empty row."""
    cells = [cell.strip() for cell in row]
    if not any(cells):
        return {}
    last = max(index for index, name in enumerate(header) if name)
    if any(cells[last + 1 :]) or (delimiter == "," and splits_a_number(cells, header)):
        raise TableError("It has more cells than the header. Put quotes around commas.")
    for line in (line for cell in row for line in cell.splitlines()[1:]):
        inner = dict(zip(header, line.split(delimiter)))
        if all(inner.get(name, "").strip().isdecimal() for name in COLUMNS[1:]):
            raise TableError("A quote makes the next rows part of one cell. Remove or double it.")
    named = {name: dict(zip(header, cells)).get(name) for name in COLUMNS}
    if missing := [name for name in COLUMNS if not named[name]]:
        raise TableError(f"It has no {missing[0]}. Fill it in, or remove a row of totals or notes.")
    if TOTAL.fullmatch(named["department"]):
        raise TableError(
            f"{named['department']!r} looks like a row of totals. Remove or rename it."
        )
    return named


def splits_a_number(cells, header):
    """Whether 5,200 may have become two cells. Spare empty cells alone are common, and harmless."""
    return len(cells) > len(header) and any(
        name != "age" and re.fullmatch(r"\d{1,3},\d{3}(\.\d+)?", f"{cell},{following}")
        for name, cell, following in zip(header, cells, cells[1:])
    )


def ends_in_totals(table):
    """Whether the last row sums the others, in any language. Two salaries may do so by chance."""
    (*ages, age), (*salaries, salary) = table["age"], table["salary"]
    is_telling = len(ages) > 2 or (len(ages) == 2 and age == sum(ages))
    return is_telling and salary == sum(salaries) > max(salaries)


def number(name, cell, thousands):
    plain = re.sub(rf"{re.escape(thousands)}(?=\d{{3}}(?!\d))", "", cell) if thousands else cell
    match = WHOLE_NUMBER.fullmatch(plain)
    digits = re.sub(r"\D", "", match[match.lastindex]) if match else ""
    if not 0 < len(digits.lstrip("0") or digits[:1]) <= 9:
        raise TableError(
            f"The {name} {cell!r} is not a whole number from 0 to 999999999. Remove any unit or "
            "exponent, and if a mark in it separates thousands, name that with --thousands."
        )
    return int(digits)


def made_up(rows):
    rng = np.random.default_rng(0)
    return {
        "department": rng.choice(["design", "legal", "sales", "support"], rows).tolist(),
        "age": rng.integers(18, 70, rows),
        "salary": rng.integers(2_000, 12_000, rows),
    }


def encrypted_as_needed(client, values, greatest):
    """A column costs only its bits, so it gets the narrowest type that holds it."""
    bits = max(int(greatest).bit_length(), 1)
    return client.encrypt(values, f"uint{bits + bits % 2}")


def store(client, server, columns, path, page_rows):
    """Saves the columns packed. Only one page of them is ever held at its full size."""
    pages = {name: [] for name in columns}
    for start in tqdm(range(0, len(columns["age"]), page_rows), "Packing", unit=" pages"):
        for name, column in columns.items():
            page = encrypted_as_needed(client, column[start : start + page_rows], column.max())
            pages[name].append(jaxfhe.compress(server, page))
    jaxfhe.save(path, {name: jaxfhe.concatenate(own) for name, own in pages.items()})


def answer(client, server, table, least_age=40, page_rows=PAGE_ROWS, calls=1):
    """Prints the result for each department, and returns the seconds that the last call took."""
    names, codes = np.unique(table["department"], return_inverse=True)
    columns = {"department": codes, **{name: np.array(table[name]) for name in COLUMNS[1:]}}
    with tempfile.TemporaryDirectory() as folder:
        store(client, server, columns, path := Path(folder, "staff.jaxfhe"), page_rows)
        print(f"Stored {len(codes):,} rows in {path.stat().st_size:,} bytes.")
        stored = jaxfhe.load(path)

    function = functools.partial(query, departments=len(names))
    lifted = jaxfhe.lift(function, x64=True, progress=True)  # Sums then have 64 bits.
    hidden_age = client.encrypt(least_age, np.uint8)
    print(jaxfhe.cost(lifted, server, stored, hidden_age))
    for _ in range(calls):  # Only the first compiles.
        start = time.perf_counter()
        reply = jax.block_until_ready(lifted(server, stored, hidden_age))
        seconds = time.perf_counter() - start

    for code, (count, total) in enumerate(zip(*client.decrypt(reply))):
        salaries = columns["salary"][(codes == code) & (columns["age"] >= least_age)]
        np.testing.assert_equal((count, total), (len(salaries), salaries.sum()))
        print(f"{names[code]}: {count} aged {least_age} or more, paid {total} in all")
    print("That equals the clear query.")
    return seconds


def main(client, server, rows=16, pages=2):
    return answer(client, server, made_up(rows * pages), page_rows=rows, calls=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", nargs="?", type=Path, help="CSV, with a header")
    parser.add_argument("--least-age", type=int, default=40, choices=range(256), metavar="YEARS")
    parser.add_argument("--encoding", help="by default UTF-8, UTF-16, Windows-1252 or Mac Roman")
    parser.add_argument("--thousands", default="", choices=[",", "."], help="the file's separator")
    parser.add_argument("--rows", type=int, default=16, help="in each page of a made-up table")
    parser.add_argument("--pages", type=int, default=2, help="of a made-up table")
    parser.add_argument("--simulate", action="store_true", help="use toy keys that hide nothing")
    options = parser.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal cannot show
    if min(options.rows, options.pages) < 1:
        parser.error("--rows and --pages must be at least 1")
    if options.file:
        try:
            staff, rows = read_table(options.file, options.encoding, options.thousands), PAGE_ROWS
        except (TableError, OSError, csv.Error) as error:
            raise SystemExit(f"error: {options.file}: {error}") from None
    else:
        staff, rows = made_up(options.rows * options.pages), options.rows
    # Simulated data cannot be saved, so the quick keys here are real ones that are far too small.
    params = jaxfhe.params.INSECURE_TEST if options.simulate else jaxfhe.params.DEFAULT
    answer(*jaxfhe.generate_keys(params, compression=True), staff, options.least_age, rows)
