"""`examples/group_by.py` reads tables as spreadsheets save them, or says what is wrong."""

import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = str(Path(__file__).parents[2] / "examples" / "group_by.py")
CLEAN = "department,age,salary\nBüro,41,1200\nNA,39,3000\nBüro,60,45000\n"
TABLE = {"department": ["Büro", "NA", "Büro"], "age": [41, 39, 60], "salary": [1200, 3000, 45000]}


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(SCRIPT)


def saved(folder, text, encoding="utf-8"):
    (path := folder / "staff.csv").write_bytes(text.encode(encoding))
    return path


def test_it_answers_from_the_stored_file(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT, str(saved(tmp_path, CLEAN)), "--simulate"])
    runpy.run_path(SCRIPT, run_name="__main__")
    printed = capsys.readouterr().out
    assert "Stored 3 rows" in printed
    assert "Büro: 2 aged 40 or more, paid 46200 in all\nNA: 0 aged 40 or more, paid 0" in printed


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN.replace(",", ";").replace("45000", "45.000,00"), "cp1252"),
        (CLEAN.replace("\n", "\r"), "mac-roman"),
        (CLEAN.replace("salary", "salary,note").replace("1200", '1200,"a, b,\nc, d, e"'), "utf-8"),
        ("Staff, 2026\n\n" + CLEAN.replace("\n", ",,\n") + ",,,,\n", "utf-8"),
        (CLEAN.replace("salary", "salary,note").replace("00\n", "00,,\n"), "utf-8"),
        (CLEAN.replace("age,salary", " Age , SALARY").replace("1200", '"1,200.00"'), "utf-8"),
    ],
)
def test_a_spreadsheets_file_gives_the_clean_table(example, tmp_path, text, encoding):
    assert example["read_table"](saved(tmp_path, text, encoding)) == TABLE


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("1200", "1.200", r"Line 2: The salary '1.200'.*--thousands"),
        ("1200", "1200.5", "not a whole number"),
        ("1200", "-1200", "not a whole number"),
        ("1200", "1,200", "Line 2: It has more cells"),
        ("NA,39", "Total,", "Line 3: It has no age"),
        ("NA,39", '"NA,39', "Line 3: A quote is misplaced or never closed"),
        ("y\nBüro,41,1200\nNA,39,3000", 'y,note\nBüro,41,1200,"\nNA,39,3000,"', "Line 2: A quote"),
        ("salary", "pay", "No row names the columns"),
        ("salary", "pay,note", "The nearest lacks salary"),
        ("department", "PK\x03\x04", r"a workbook, such as \.xlsx"),
        ("y\nBüro,41,1200", "y,note\nBüro,41,1,200,", "Line 2: It has more cells"),
        ("NA,39,3000", "Büro Total,41,1200", "Line 3: 'Büro Total' looks like a row of totals"),
        ("NA,39,3000", "Total Büro,41,1200", "'Total Büro' looks like a row of totals"),
        ("45000\n", "45000\nGesamt,47,49200\n", "last row, 'Gesamt', holds the total"),
        ("salary", "salary,age", "Two columns are called age"),
    ],
)
def test_what_would_need_a_guess_is_refused(example, tmp_path, old, new, cause):
    with pytest.raises(example["TableError"], match=cause):
        example["read_table"](saved(tmp_path, CLEAN.replace(old, new)))


def test_staff_are_not_taken_for_totals_or_for_split_numbers(example, tmp_path):
    text = "department,age,salary,room,\na,30,100,101,\nb,31,200,,,\nTotal Rewards,32,300,,\n"
    assert example["read_table"](saved(tmp_path, text))["salary"] == [100, 200, 300]


@pytest.mark.parametrize("name", ["€", "مبيعات"])
def test_valid_utf_8_is_never_taken_for_another_encoding(example, tmp_path, name):
    assert (
        example["read_table"](saved(tmp_path, CLEAN.replace("Büro", name)))["department"][0] == name
    )


def test_a_guessed_encoding_is_announced_and_can_be_named(example, tmp_path, capsys):
    path = saved(tmp_path, CLEAN.replace("Büro", "Продажи"), "cp1251")
    example["read_table"](path)
    assert "Read as windows-1252" in capsys.readouterr().out
    assert example["read_table"](path, "cp1251")["department"][0] == "Продажи"
    with pytest.raises(example["TableError"], match="Name its --encoding"):
        example["read_table"](path, "utf-8-sig")


def test_the_separator_of_thousands_can_be_named(example, tmp_path):
    path = saved(tmp_path, CLEAN.replace("1200", "1.200"))
    assert example["read_table"](path, thousands=".") == TABLE
