"""CSV and JSON files as people save them, read without Spark."""

import csv
import io
import json
import math
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from zoo_spark_serving.core.errors import ConfigError
from zoo_spark_serving.files.selection import ModelNeeds, columns_of
from zoo_spark_serving.files.text.records import TextOptions, text_lines
from zoo_spark_serving.files.text.survey import survey_file
from zoo_spark_serving.files.text.table import PROBLEM, lay_out


def laid_out(format, *files, columns=("x", "y"), takes_text=False, verbatim=False, **options):
    """The layout and the batches of some files, whose bytes are split as Spark splits them."""
    wanted = columns if isinstance(columns, dict) else list(columns)
    options = TextOptions(format, tuple(columns_of(wanted)), **options)
    contents = {f"file{n}": data.encode() if isinstance(data, str) else data for n, data in enumerate(files)}

    def lines(name):
        return text_lines(contents[name].removesuffix(b"\n").split(b"\n"), options.encoding)

    surveys = [survey_file(name, lines(name), options, True) for name in contents]
    layout = lay_out(surveys, wanted, options, needs=ModelNeeds(takes_text), verbatim=verbatim)
    return layout, [batch for name in contents for batch in layout.batches(name, lines(name))]


def read(*files, **options):
    rows = pa.Table.from_batches(laid_out(*files, **options)[1]).to_pylist()
    return [{key: value for key, value in row.items() if key != PROBLEM or value} for row in rows]


ROWS = [
    {"id": 9007199254740993, "zip": "01234", "name": "Zoë", "x": 1.5, "y": 2},
    {"id": 2, "zip": "98765", "name": "Al", "x": -1250.25, "y": 3},
]
CSV = "id,zip,name,x,y\n9007199254740993,01234,Zoë,1.5,2\n2,98765,Al,-1250.25,3\n"
EUROPEAN = CSV.replace(",", ";").replace(".", ",")
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED_AS = {
    "plain": lambda text: text,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16-le": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16-unfinished": lambda text: ("\ufeff" + text.rstrip()).encode("utf-16-le"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank-lines": lambda text: "\n" + text.replace("\n", "\n  \n\n"),
    "unfinished": lambda text: text.rstrip(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize(("format", "text"), [("csv", CSV), ("csv", EUROPEAN), ("jsonl", JSONL)])
def test_encodings_and_line_ends(format, text, save):
    assert read(format, save(text)) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        "Scores, March\nExported by Al\n\n" + CSV,
        "sep=;\nScores;;;;\n" + EUROPEAN,
        EUROPEAN.replace("-1250", "\u22121.250"),
        EUROPEAN.replace("1250", "1\u00a0250"),
        CSV.replace("-1250.25", '"-1,250.25"').replace("1.5", "+15E-1"),
        CSV.replace(",", "\t"),
        CSV.replace(",", ", "),
        CSV.replace("\n", ",,\n") + ",,,,,,\n",
        CSV.replace("\n2,", "\n\ufeffid,zip,name,x,y\n2,"),
    ],
)
def test_csv_layouts(text):
    assert read("csv", text) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps(ROWS, indent=0),
        "\n".join(json.dumps(row, indent=4) for row in ROWS),
        "".join(json.dumps(row) for row in ROWS),
        "[" + ",\n ".join(json.dumps(dict(reversed(row.items()))) for row in ROWS) + "]",
    ],
)
def test_json_layouts(text):
    assert read("jsonl", text) == ROWS


def test_neither_a_title_nor_a_row_is_taken_for_the_header():
    assert read("csv", "p-values\np1,p2\n1,2\n", columns=["p*"]) == [{"p1": 1, "p2": 2}]
    rows = read("csv", "text\nfirst\ntext;or not\n", columns=["text"])
    assert rows == [{"text": "first"}, {"text": "text;or not"}]


def test_each_file_has_its_own_layout():
    assert read("csv", "x,y\n1.5,2\n", "Title\ny;x\n3;4,5\n") == [{"x": 1.5, "y": 2}, {"x": 4.5, "y": 3}]


def keyed(*records):
    return "".join(json.dumps(dict.fromkeys(keys.split(), 1)) + "\n" for keys in records)


@pytest.mark.parametrize(
    ("format", "files", "order", "note"),
    [
        ("jsonl", [keyed("f1 f3", "f1 f2 f3")], "f1 f2 f3", ""),
        ("jsonl", [keyed("fa", "fb fa")], "fb fa", ""),
        ("jsonl", [keyed(*["fa id fc"] * 5000, "fa fb id fc", "id fa fb fc")], "fa fb fc", ""),
        ("jsonl", [keyed("fc"), keyed("fc fa", "fa fb fc")], "fa fb fc", ""),
        ("csv", ["fa,fc\n1,3\n", "fa,fb,fc\n1,2,3\n"], "fa fb fc", ""),
        ("jsonl", [keyed("f10 f2 f1", "f2 f1 f10")], "f1 f2 f10", "so they go by number: f1,f2,f10"),
        ("csv", ["f2,f1\n2,1\n", "f1,f2\n1,2\n"], "f1 f2", "so they go by number"),
        ("jsonl", [keyed("f1 f10 f2")], "f1 f10 f2", "the file's order, not the numbers': f1,f10,f2"),
    ],
    ids=range(8),
)
def test_a_pattern_has_the_order_of_the_records_with_all_its_columns(caplog, format, files, order, note):
    assert laid_out(format, *files, columns=["f*"])[0].input == order.split()
    said = caplog.text
    assert note in said if note else not said


@pytest.mark.parametrize(
    ("format", "files"),
    [
        ("jsonl", [keyed("fa fb", "fb fa")]),
        ("jsonl", [keyed("fa", "fb")]),
        ("csv", ["fa,fb\n1,2\n", "fb,fa\n2,1\n"]),
    ],
)
def test_a_pattern_without_one_order_is_refused(format, files):
    with pytest.raises(ConfigError, match="list them in the model's order: fa,fb"):
        laid_out(format, *files, columns=["f*"])
    assert laid_out(format, *files, columns=["fb", "fa"])[0].input == ["fb", "fa"]


@pytest.mark.parametrize("text", ["x;y\n1.234;2\n", "x;y\n1.234;0,5\n", "x;y\n1,234;2\n", 'x,y\n"1,234",2\n'])
def test_an_open_decimal_mark_is_asked_for(text):
    with pytest.raises(ConfigError, match=r"line 2: '1.234' in column 'x' .* --decimal"):
        read("csv", text)
    assert {read("csv", text, decimal=mark)[0]["x"] for mark in ".,"} == {1.234, 1234}


def test_other_numbers_settle_the_decimal_mark():
    assert read("csv", "x;y\n" + "1.234;0,5\n" * 3) == [{"x": 1234, "y": 0.5}] * 3
    assert read("csv", "x;y\n" + "1.234;0.5\n" * 3) == [{"x": 1.234, "y": 0.5}] * 3


def as_csv(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(("usual", "stray"), [("1.125", "3,5"), ("1,125", "3.5"), ("1,125", "3,5")])
@pytest.mark.parametrize(("count", "strays"), [(1, 1), (200, 1), (200, 5), (5000, 1)])
def test_stray_cells_do_not_settle_the_decimal_mark(delimiter, usual, stray, count, strays):
    text = as_csv([("x", "y"), *[(usual, usual)] * count, *[(stray, 1)] * strays], delimiter=delimiter)
    with pytest.raises(ConfigError, match=r"line 2: .* --decimal"):
        read("csv", text)


def test_a_bare_point_between_commas_never_groups_thousands_unasked():
    text = "x,y\n" + '1.125,"3,5"\n' * 50
    with pytest.raises(ConfigError, match="--decimal"):
        read("csv", text)


@given(
    st.lists(st.integers(0, 10**7), min_size=1, max_size=40),
    st.sampled_from(["{:.3f}", "{:,.0f}", "{:,.2f}", "{:g}"]),
    st.booleans(),
    st.sampled_from(["3,5", "3.5", "1.234,5", "1,234.5"]),
)
def test_one_cell_changes_no_other_row(thousandths, spelling, is_european, stray):
    cells = [spelling.format(number / 1000) for number in thousandths]
    written = [cell.translate(str.maketrans(".,", ",.")) if is_european else cell for cell in cells]
    try:
        rows = read("csv", "\n".join(["x;y", *(f"{cell};1" for cell in [*written, stray])]))
    except ConfigError as error:
        assert "--decimal" in str(error)
        return
    assert all(
        row["x"] in (None, float(cell.replace(",", ""))) for row, cell in zip(rows, cells, strict=False)
    )


def test_a_decimal_comma_is_for_the_strings_in_json():
    assert read("jsonl", '{"x": "1,5", "y": 2.5}', decimal=",") == [{"x": 1.5, "y": 2.5}]


def test_a_file_that_mixes_decimal_marks_has_no_thousands():
    rows = read("csv", "x;y\n0.5;0.25\n1,5;1\n1,234;1\n")
    assert [row["x"] for row in rows] == [0.5, None, None]
    assert "'1,234', which is not a number" in rows[2][PROBLEM]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"1,2", "expected 3 fields, got 2; the text was: 1,2"),
        (b"b,1,2,3", "expected 3 fields, got 4; the text was: b,1,2,3"),
        (b'"b,1,2', 'a quote is not closed, or text follows it; the text was: "b,1,2'),
        (b"b,one,2", "column 'x' holds 'one', which is not a number"),
        (b"caf\xe9,1,2", "--encoding; the text was: caf\\xe9,1,2"),
    ],
)
def test_a_malformed_csv_line_costs_one_row(line, cause):
    before, bad, *after = read("csv", b"name,x,y\na,1,2\n" + line + b'\nc,3,4\n"d",5,6\n')
    assert bad[PROBLEM].startswith("file0, line 3: ")
    assert bad[PROBLEM].endswith(cause)
    assert [list(row.values()) for row in (before, *after)] == [["a", 1, 2], ["c", 3, 4], ["d", 5, 6]]


@pytest.mark.parametrize(
    "line",
    [
        '{"x": 1, "y": [2,',
        '{"x": 1, "y": "cut',
        "{",
        "words",
        "[1, 2]",
        '{"x": 1, "x": 2, "y": 3}',
        '{"x": 1, "y": 2, "z": "\\ud800"}',
        '{"x": ' + "[" * 100_000 + "}",
    ],
    ids=lambda line: line[:20],
)
def test_a_malformed_json_line_costs_one_row(line):
    before, bad, after = read("jsonl", f'{{"x": 1, "y": 2}}\n{line}\n{{"x": 3, "y": 4}}\n')
    assert bad[PROBLEM].startswith("file0, line 2: ")
    assert bad[PROBLEM].endswith(line)
    assert (before, after) == ({"x": 1, "y": 2}, {"x": 3, "y": 4})


def test_a_cut_record_in_a_pretty_array_costs_one_row():
    text = json.dumps([{"x": n, "y": n} for n in range(3)], indent=2).replace('"y": 1\n  },', '"y')
    assert [row["x"] for row in read("jsonl", text)] == [0, None, 2]


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ('[{"x":[1,2]},{"x":[1,"]},{"x":[3,4]}]', [[1, 2], None, [3, 4]]),
        ('[{"x":[1]},{"x":oops},{"x":[2]},{"x":[,]},{"x":[3]}]', [[1], None, [2], None, [3]]),
        ('[{"x":[1]}, null, {"x":[2]}]', [[1], None, [2]]),
        ('[{"x":oops},\n {"x":[1]},\n {"x":[2]}]', [None, [1], [2]]),
        ('[{\n  "x": oops,\n  "m": [9]\n}, {\n  "x": [1]\n}]', [None, [1]]),
        (json.dumps([{"x": [1], "m": [{"x": [9]}]}, {"x": [2]}], indent=0), [[1], [2]]),
    ],
)
def test_records_after_a_broken_one_are_read(text, found):
    rows = read("jsonl", text, columns=["x"])
    assert [row["x"] for row in rows] == found
    assert not any("more records" in row.get(PROBLEM, "") for row in rows)


@pytest.mark.parametrize(
    "rest",
    [
        '{"x":[2],"items":[{"x":[9]},{"x":[9]}]',
        '{"x":"a,"items":[{"x":[9]},{"x":[9]}]',
        '{"x":[2],"items":[{"x":[9]}},{"x":[9]}]}]',
        '{"x":[2],"items":"x":[9]},{"x":[9]}]}]',
        '{"x":[2],{"x":[3]}]',
    ],
)
def test_text_that_cannot_be_told_apart_is_said_to_hold_more(rest):
    first, bad = read("jsonl", '[{"x":[1]},' + rest, columns=["x"])
    assert first["x"] == [1]
    assert bad[PROBLEM].endswith(f"the unread text may hold more records; the text was: {rest}")


@pytest.mark.long
@pytest.mark.parametrize("indent", [None, 2])
def test_no_lost_character_makes_a_record_of_a_nested_object(indent):
    records = [{"x": n, "m": {"y": 9}, "items": [{"y": 9}, {"y": 9}], "s": "a"} for n in range(3)]
    text = json.dumps(records, indent=indent)
    for at in range(len(text)):
        rows = read("jsonl", '{"x": 7}\n' + text[:at] + text[at + 1 :], columns=["x"])
        assert "y" not in rows[0], at
        assert len(rows) >= 4 or any("more records" in row.get(PROBLEM, "") for row in rows), at


@pytest.mark.parametrize(
    ("text", "columns", "scored", "places"),
    [
        ("x,y\nx,y\n1,2\n", "xy", 1, {"the same as the header": ["f, line 2"]}),
        ('x,y\n,\n\n""\n1,2\n', "xy", 1, {"only empty cells": ["f, line 2", "f, line 4"]}),
        ('x\n""\n\n1\n', "x", 1, {"only empty cells": ["f, line 2", "f, line 3"]}),
        ("March\n\nx,y\n1,2\n", "xy", 1, {"above the header": ["f, line 1: 'March'"]}),
    ],
)
def test_rows_that_are_no_records_are_counted(text, columns, scored, places):
    survey = survey_file("f", text.splitlines(keepends=True), TextOptions("csv", tuple(columns)), True)
    assert (survey.rows, survey.places) == (scored, places)
    assert survey.skipped == {reason: len(found) for reason, found in places.items()}


@pytest.mark.parametrize(
    ("format", "text", "columns"),
    [
        ("csv", "x,y\n1e400,1\ninf,1\n", ["x", "y"]),
        ("jsonl", '{"x": -1E+400, "y": 1}\n{"x": Infinity, "y": 1}', ["x", "y"]),
        ("jsonl", '{"x": 1e400}\n{"x": Infinity}', ["x"]),
        ("jsonl", '{"x": [[1, 1e400]]}\n{"x": [[Infinity]], "kept": 1e400}', ["x"]),
        ("jsonl", '{"x": {"a": [1' + "0" * 400 + '.5]}}\n{"x": {"a": [Infinity]}}', ["x"]),
    ],
    ids=range(5),
)
def test_a_number_that_no_float_holds_is_its_rows_error(format, text, columns):
    bad, good = read(format, text, columns=columns)
    assert bad["x"] is None and "too large" in bad[PROBLEM]
    assert "inf" in str(good["x"]).lower() and PROBLEM not in good


def test_long_decimals_are_kept():
    long = "123456789012345.6789"
    assert read("csv", f"x,y,a\n1,2,{long}\n1,2,0.5\n")[0]["a"] == long
    text = f'{{"x": [{long}], "a": {long}, "b": {{"c": [{long}, 1.10]}}, "d": 1.10}}'
    assert read("jsonl", text, columns=["x"]) == [
        {"x": [float(long)], "a": long, "b": f'{{"c": [{long}, 1.10]}}', "d": 1.1}
    ]


@given(st.lists(st.builds("{}.{}".format, st.integers(-(10**17), 10**17), st.integers(0, 10**8)), min_size=1))
def test_a_kept_number_keeps_its_value(numerals):
    files = {
        "csv": "x,y,a\n" + "".join(f"1,2,{each}\n" for each in numerals),
        "jsonl": "".join(f'{{"x": 1, "y": 2, "a": {each}}}\n' for each in numerals),
    }
    for format, text in files.items():
        assert [Decimal(str(row["a"])) for row in read(format, text)] == list(map(Decimal, numerals))


def test_a_named_encoding():
    assert read("csv", CSV.encode("cp1252"), encoding="cp1252") == ROWS


def test_json_values_keep_their_types_or_become_text():
    text = (
        '{"v": [1, 2.5], "tags": {"a": 1}, "big": 9007199254740993, "huge": 123456789012345678901}\n'
        '{"v": [NaN, null], "tags": {"b": []}, "big": 0.5}\n'
    )
    first, second = read("jsonl", text, columns=["v"])
    assert first == {
        "v": [1, 2.5],
        "tags": {"a": 1, "b": None},
        "big": "9007199254740993",
        "huge": "123456789012345678901",
    }
    assert math.isnan(second["v"][0]) and second["v"][1] is None


def test_one_odd_value_turns_the_input_into_payloads():
    assert read("jsonl", '{"v": [1, 2]}\n{"v": [1, "a"]}', columns=["v"]) == [
        {"v": "[1, 2]"},
        {"v": '[1, "a"]'},
    ]


def test_without_columns_a_record_is_a_request():
    requests = [json.dumps({"instances": [{"x": [1]}]}, indent=1), "[1, 2]"]
    assert read("jsonl", "\n".join(requests), columns=[]) == [{"payload": text} for text in requests]


def test_csv_cells_are_not_respelt():
    text = "x,y,release,code,rate\n1,2,1.10,1e5,0.25\n"
    assert read("csv", text) == [{"x": 1, "y": 2, "release": "1.10", "code": "1e5", "rate": 0.25}]
    assert read("csv", "x\n007\n", columns=["x"], takes_text=True) == [{"x": "007"}]


@pytest.mark.parametrize(
    ("format", "text", "message"),
    [
        ("csv", "a,b\n1,2\n", "no header names 'x', 'y'.*starts with 'a,b'"),
        ("csv", "x,y,x\n1,2,3\n", "two columns are called 'x'"),
        ("csv", "x,y\n", "no rows"),
        ("csv", "x,y\n1,2\n".encode("utf-16-le"), "--encoding"),
        ("jsonl", "\n", "no rows"),
        ("jsonl", "x,y\n1,2\n", "no record could be read; file0, line 1: not valid JSON"),
        ("jsonl", '{"x": 1, "yy": 2}', "no column 'y'; did you mean 'yy'"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(format, text, message):
    with pytest.raises(ConfigError, match=message):
        read(format, text)


TEXT = st.text(st.sampled_from('ab ,;"\r\n{}[]\\é'), max_size=8)


@given(st.lists(st.tuples(TEXT, st.floats(allow_nan=False), st.integers(-(2**63), 2**63 - 1)), min_size=1))
def test_what_the_csv_module_writes_is_read_back(rows):
    layout, batches = laid_out("csv", as_csv([("name", "x", "y"), *rows]), verbatim=True)
    found, x, y = pa.Table.from_batches(batches).to_pylist(), layout.parsed["x"], layout.parsed["y"]
    assert [(row["name"] or "", row[x], row[y]) for row in found] == rows
    assert [(row["x"], row["y"]) for row in found] == [(str(x), str(y)) for _, x, y in rows]


@given(
    st.lists(st.fixed_dictionaries({"v": st.lists(TEXT, min_size=1)}), min_size=1),
    st.sampled_from([None, 0, 2]),
)
def test_what_the_json_module_writes_is_read_back(rows, indent):
    assert read("jsonl", json.dumps(rows, indent=indent), columns=["v"]) == rows
