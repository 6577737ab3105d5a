"""Text, JSON and tables as people save them."""

import csv
import json
import random

import pytest

from tests.ingest.support import column, compressed, refusal, sentences, served, served_by_id, write, write_csv

TABLE = [{"text": "first, é", "label": 1}, {"text": "second", "label": 0}, {"text": "third", "label": 1}]
CLEAN = 'text,label\n"first, é",1\nsecond,0\nthird,1\n'
SEMICOLONS = "text;label\nfirst, é;1\nsecond;0\nthird;1\n"
SAVED_TABLES = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN[:-1],
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "empty rows": CLEAN.replace("1\n", "1\n,\n"),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "bars": SEMICOLONS.replace(";", "|"),
    "Excel's hint": "sep=;\n" + SEMICOLONS,
    "title": "Reviews of March\n\n" + CLEAN,
    "padded title": "Reviews of March,\n,\n" + CLEAN,
    "title with commas": "Reviews, March, 2024\n" + SEMICOLONS,
    "spaces around names": CLEAN.replace("text,label", " text , label"),
    "spaces around numbers": CLEAN.replace(",1", ", 1 "),
    "spaces after commas": 'label, text\n1, "first, é"\n0, second\n1, third\n',
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "an index": ',text,label\n0,"first, é",1\n1,second,0\n2,third,1\n',
    "joined files": CLEAN.replace("third", "\ufefftext,label\nthird"),
}


@pytest.mark.parametrize("columns", [None, ["text", "label"]])
@pytest.mark.parametrize("name", SAVED_TABLES)
def test_a_table_as_people_save_it_gives_the_clean_rows(name, columns, tmp_path):
    assert served(write(tmp_path / "Ünï data.CSV", SAVED_TABLES[name]), columns=columns) == TABLE


def test_a_header_may_differ_from_the_job_in_letter_case(tmp_path):
    path = write(tmp_path / "a.csv", CLEAN.replace("text,label", "Text,LABEL"))
    assert served(path, columns=["text", "label"]) == TABLE


def test_a_table_with_no_header_needs_names(tmp_path):
    path = write(tmp_path / "a.csv", CLEAN.partition("\n")[2])
    assert "column_names" in refusal(path)
    assert "column_names" in refusal(path, columns=["text"])
    assert served(path, column_names=["text", "label"]) == TABLE


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(encoding, tmp_path):
    path = write(tmp_path / "a.csv", CLEAN.encode(encoding))
    assert "`encoding" in refusal(path)
    assert served(path, encoding=encoding) == TABLE


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("a,b,1", "line 3: it has 3 cells and the table has 2"),
        ("alone", "line 3: it has 1 cell and the table has 2; complete or remove ['alone']"),
        ('"Hello" he said,1', "line 3: its quotes or line ends are misplaced"),
        ("x,n/a", "line 3: column 'label' holds 'n/a'"),
        ("x,", "line 3: column 'label' is empty"),
        ('x,"1,000"', "line 3: column 'label' holds '1,000'"),
        ("x,99999999999999999999", "dtype: string"),
    ],
)
def test_a_broken_row_of_a_table_is_placed_or_skipped(line, complaint, tmp_path):
    path = write(tmp_path / "a.csv", CLEAN.replace("second,0", line))
    columns = {"text": {}, "label": {"dtype": "int64"}}
    assert complaint in refusal(path, columns=columns)
    assert served_by_id(path, columns=columns, on_error="skip") == {0: TABLE[0], 2: TABLE[2]}


def test_a_quote_that_swallows_rows_is_never_skipped(tmp_path):
    path = write(tmp_path / "a.csv", CLEAN.replace("second", '"second'))
    assert "line 3: its quotes" in refusal(path, on_error="skip")


def test_a_decimal_comma_must_be_named(tmp_path):
    path = write(tmp_path / "a.csv", "name;score\na;0,5\nb;1,25\nc;2\n")
    assert "line 2: column 'score' holds '0,5'; if the comma is its decimal mark, set `decimal: \",\"`" in refusal(path)
    assert column("score", path, decimal=",") == [0.5, 1.25, 2.0]


def test_codes_and_dates_stay_text(tmp_path):
    path = write(tmp_path / "a.csv", "n,zip,day\n1,01234,01.02.2024\n2,99999,05.03.2024\n")
    assert served(path) == [
        {"n": 1, "zip": "01234", "day": "01.02.2024"},
        {"n": 2, "zip": "99999", "day": "05.03.2024"},
    ]


def test_lists_as_numpy_prints_them_are_read_unless_abridged(tmp_path):
    assert column("x", write(tmp_path / "a.csv", 'x,y\n"[ 1 22\n -3]",a\n[],b\n[4],c\n')) == [[1, 22, -3], [], [4]]
    assert "line 3" in refusal(write(tmp_path / "b.csv", "x,y\n[1 2],a\n[1 2 ... 8 9],b\n[3],c\n"))


def test_quotes_between_tabs_are_text_unless_a_writer_put_them_there(tmp_path):
    texts = ['"Hello"', '"Come in', 'now," he said', 'a 5" disk']
    raw = write(tmp_path / "raw.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    quoted = write_csv(tmp_path / "quoted.tsv", [{"text": text, "label": 1} for text in texts], delimiter="\t")
    assert column("text", raw) == column("text", quoted) == texts


def test_quotes_between_tabs_that_could_be_either_need_a_setting(tmp_path):
    path = write(tmp_path / "a.tsv", 'text\tlabel\nplain\t0\n"Hello, you"\t1\n')
    assert "line 3: the quotes" in refusal(path)
    assert column("text", path, quotes=True)[1] == "Hello, you"
    assert column("text", path, quotes=False)[1] == '"Hello, you"'


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("delimiter", ",\t")
def test_random_cells_survive_being_cut_into_pieces(delimiter, seed, tmp_path, small_pieces):
    chance = random.Random(seed)
    marks = ["a", "é", '"', '""', ",", "\t", "\n", "\r\n", " ", ";"]
    rows = [{"n": n, "text": "x".join(chance.choices(marks, k=chance.randint(0, 30)))} for n in range(300)]
    quoting = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC])
    assert served(write_csv(tmp_path / "a.csv", rows, delimiter=delimiter, quoting=quoting)) == rows


def test_a_line_of_text_is_a_row_just_as_typed(tmp_path):
    lines = ["  indented ", "007", "1.50", '"quoted", and\ttabbed', "one\rline\u2028only\x0c"]
    path = write(tmp_path / "a.txt", "\ufeff" + "\r\n\r\n \r\n".join(lines))
    assert column("text", path) == lines


def test_json_lines_pass_over_marks_blanks_and_fields_that_are_not_used(tmp_path):
    lines = ['{"n": 1, "meta": 5}', "", '\ufeff{"meta": {"a": [null]}, "n": 2}', '  {"n": 3, "meta": "2024-05-01"} ']
    assert column("n", write(tmp_path / "a.jsonl", "\ufeff" + "\r\n".join(lines)), columns=["n"]) == [1, 2, 3]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"ids": [1, 2', "it is not valid JSON"),
        (b"[1, 2]", "it holds [1, 2]; make each row an object"),
        (b'{"idz": [1]}', "it has no field 'ids', only 'idz'"),
        (b'{"ids": null}', "column 'ids' is null"),
        (b'{"ids": [1, null]}', "column 'ids' has a null in its list"),
        (b'{"ids": "1 2"}', "column 'ids' holds text"),
        (b'{"ids": [1, "2"]}', "column 'ids' holds a list of mixed values"),
        (b'{"ids": [18446744073709551616]}', "column 'ids' holds a list, each an integer too large"),
        (b'{"ids": [1], "x": "\xe9"}', "it is not UTF-8 text"),
    ],
)
def test_a_broken_line_of_json_is_placed_or_skipped(line, complaint, tmp_path):
    path = write(tmp_path / "a.jsonl", b'{"ids": [1]}\n\n' + line + b'\n{"ids": [3, 4]}\n{"ids": []}\n')
    assert f"{path}, line 3: {complaint}" in refusal(path, columns=["ids"])
    assert served_by_id(path, columns=["ids"], on_error="skip") == {0: {"ids": [1]}, 2: {"ids": [3, 4]}, 3: {"ids": []}}


UNREADABLE = {
    "half of a surrogate pair": r'"The flood \ud83c"',
    "surrogate pair, \\udc00": r'[{"a": "] \" \uDC00"}]',
    "a number of over": "-" + "9" * 5000,
    "digits": "9" * 4301 + ".5e3",
    "values nested": "[" * 250 + "]" * 250,
    "nested over": '{"]": [' * 30_000 + "1" + "]}" * 30_000,
}
LAYOUTS = {"a.jsonl": "\n".join, "a.json": lambda rows: "[" + ",\n".join(rows) + "]"}


@pytest.mark.parametrize("name", LAYOUTS)
def test_fields_that_the_job_does_not_name_may_hold_any_json(name, tmp_path, small_pieces):
    values = [*UNREADABLE.values(), "NaN", "-Infinity", "1e999", "9" * 4299, r'{"\ud83c": 1}']
    rows = [r'{"x": %s, "a": {"text": "\ud83c\udf0a \\ud83c", "x": %s}, "n": 1.5}' % (each, each) for each in values]  # noqa: UP031
    found = served(write(tmp_path / name, LAYOUTS[name](rows)), columns={"text": {"from": "a.text"}, "n": {}})
    assert found == [{"text": "🌊 \\ud83c", "n": 1.5}] * len(values)


@pytest.mark.parametrize("columns", [None, ["text"]])
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("what", UNREADABLE)
def test_a_value_that_cannot_be_read_breaks_its_row_if_it_is_used(what, name, columns, tmp_path):
    path = write(tmp_path / name, LAYOUTS[name](['{"text": "a"}', f'{{"text": {UNREADABLE[what]}}}', '{"text": "c"}']))
    assert "field 'text' holds" in (message := refusal(path, columns=columns)) and what in message
    assert served_by_id(path, columns=columns, on_error="skip") == {0: {"text": "a"}, 2: {"text": "c"}}


@pytest.mark.parametrize("line", [r'{"n": 1, "x": "\ud83c', r'{"n": 1, "x": "\ud83c",}', '{"n": 1, "x": ' + "[" * 5000])
@pytest.mark.parametrize("name", LAYOUTS)
def test_json_that_is_cut_short_stays_broken_beside_such_values(line, name, tmp_path):
    assert "not valid JSON" in refusal(write(tmp_path / name, LAYOUTS[name](['{"n": 0}', line])), columns=["n"])


def test_numbers_in_quotes_are_text_unless_they_are_labels_or_have_a_dtype(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"id": "12", "label": "1", "x": ["3", "4"]}')
    columns = {"id": {}, "label": {}, "x": {"dtype": "int32"}}
    assert served(path, columns=columns) == [{"id": "12", "label": 1, "x": [3, 4]}]


def test_a_fault_in_a_json_array_has_its_line(tmp_path, small_pieces):
    content = json.dumps([{"n": n} for n in range(500)], indent=1).replace('"n": 400', '"n": four')
    assert "line 1203: not valid JSON" in refusal(write(tmp_path / "a.json", content))


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_a_line_of_five_megabytes_is_read_and_one_past_the_limit_is_refused(name, tmp_path, set_sizes):
    texts = ["short", "word, " * 900_000, "last"]
    rows = [json.dumps({"text": text}) for text in texts]
    content = {
        "a.txt": "\n".join(texts),
        "a.jsonl": "\n".join(rows),
        "a.json": "[" + ",\n".join(rows) + "]",
        "a.csv": "text\n" + "\n".join(f'"{text}"' for text in texts),
    }[name]
    assert column("text", write(tmp_path / name, content)) == texts
    set_sizes(max_line_bytes=2**20)
    line = 3 if name == "a.csv" else 2
    assert f"line {line}: the row is longer than the limit of 1 MiB" in refusal(write(tmp_path / f"b{name}", content))


@pytest.mark.parametrize("cut", [False, True])
def test_aligned_files_keep_their_lines_together(cut, tmp_path, request):
    if cut:
        request.getfixturevalue("small_pieces")
    german, english = sentences(300, seed=1), sentences(300, seed=2)
    german[7], english[9], german[11], english[11] = "", "a\rb", "", " "
    compressed(write(tmp_path / "train.de-en.de", "\n".join(german) + "\n\n\n"), "gzip", "gz")
    compressed(write(tmp_path / "train.de-en.en", "\ufeff" + "\r\n".join(english)), "gzip", "gz")
    expected = [{"de": de, "en": en} for de, en in zip(german, english) if de or en.strip()]
    columns = {"de": {"dtype": "string"}, "en": {"dtype": "string"}}
    for path in tmp_path, tmp_path / "train.*", tmp_path / "train.de-en.en.gz":
        assert served(path, aligned=["de", "en"], columns=columns) == expected


def test_aligned_files_must_both_exist_and_be_as_long(tmp_path):
    german = write(tmp_path / "train.de", "eins\nzwei\n")
    assert f"has no {tmp_path}/train.en" in refusal(german, aligned=["de", "en"])
    write(tmp_path / "train.en", "one\ntwo\n\nfour\n")
    assert f"{german} has 2, {tmp_path}/train.en has 4" in refusal(german, aligned=["de", "en"], on_error="skip")
