"""Result files of every release open without loss, and the reports and plots read them."""

import csv
import io
import re
from pathlib import Path

import pytest
from cases import ROOT

from bench import results
from bench.__main__ import main
from bench.report import CHAIN
from bench.results import Environment, Problem, Row, open_result_writer, read_results

OLD_DIRECTORY = Path(__file__).parent / "old_results"
OLD_FILES = sorted(str(path.relative_to(OLD_DIRECTORY)) for path in OLD_DIRECTORY.glob("*/*.csv"))
ENVIRONMENT = Environment("a GPU", "2", "3", "c")
NUM_COLUMNS = len(results.COLUMNS)


def write_attention_results(path, *measurements):
    """Write a row for each (batch, impl, median_us[, status]) of `measurements`."""
    with open_result_writer(path, ENVIRONMENT) as write_row:
        for batch, impl, median_us, *status in measurements:
            metrics = dict(median_us=median_us, p10_us=0.99 * median_us, p90_us=1.01 * median_us)
            problem = Problem("attention", "window_attention", batch, 64)
            write_row(Row(problem, impl, "graph", metrics, *status))
    return str(path)


def copy_old_file(name, directory, pattern="^", replacement=""):
    path = directory / Path(name).name
    path.write_text(re.sub(pattern, replacement, (OLD_DIRECTORY / name).read_text()))
    return path


def convert_to_old_record(row):
    """Invert the migration, so that a test can find every field of the old file."""
    record = row.key.to_dict() | dict(row.metrics) | row.environment._asdict()
    attention, _, head = row.impl.partition("+")
    arm = re.sub("-fence-(.*)", r", fence=\1", row.impl).replace("-unfenced", ", fence=None")
    return record | dict(
        status=row.status, correct=row.status == "ok", engine=row.problem.suite, arm=arm,
        scope=row.problem.op, draft=row.problem.op.removeprefix("step_"), attention=attention,
        head=head or attention, worst_error=row.metrics.get("error"),
    )  # fmt: skip


@pytest.mark.parametrize("name", OLD_FILES)
def test_read_results_keeps_every_field_of_old_file(name):
    with (OLD_DIRECTORY / name).open() as file:
        expected_records = list(csv.DictReader(file))
    rows = read_results([OLD_DIRECTORY / name])
    for row, expected_record in zip(rows, expected_records, strict=True):
        record = convert_to_old_record(row)
        for column, expected in expected_record.items():
            actual = record.get(column, "")
            assert actual == float(expected) if type(actual) is float else str(actual) == expected


@pytest.mark.parametrize("name", [name for name in OLD_FILES if name.startswith("0.2")])
def test_main_summarizes_old_file_and_compares_it_with_current_schema(name, capsys):
    old_path, new_path = OLD_DIRECTORY / name, ROOT / "bench/results" / Path(name).name
    assert main(["--summary", str(old_path)]) == 0
    assert main(["--compare", str(old_path), str(new_path)]) == 0
    num_rows = len(old_path.read_text().splitlines()) - 1
    assert f"0 regressions in {num_rows} common rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "status"),
    [
        ("0.2/engines-vllm.csv", ",True,N", ",False,N", "wrong"),
        ("0.2/whole_step.csv", ",True,", ",False,", "wrong"),
        ("0.2/layer.csv", ",True,", ",False,", "wrong"),
        ("0.2/overlap.csv", r",0\.00\d+,N", ",0.03,N", "wrong"),
        ("0.2/soak.csv", "818353,0", "818353,1", "wrong"),
        ("0.2/soak.csv", "1261.4,0", "1261.4,17", "failed: memory grew"),
    ],
)
def test_read_results_keeps_failure_of_old_file(tmp_path, name, pattern, replacement, status):
    rows = read_results([copy_old_file(name, tmp_path, pattern, replacement)])
    assert all(row.status.startswith(status) for row in rows)


def test_read_results_infers_engine_of_old_layer_file_from_scopes(tmp_path):
    interrupted = copy_old_file("0.2/layer.csv", tmp_path, ".*,step,.*\n", "")
    paths = OLD_DIRECTORY / "0.2/layer.csv", OLD_DIRECTORY / "0.2/tokenspeed.csv", interrupted
    suites = [{row.problem.suite for row in read_results([path])} for path in paths]
    assert suites == [{"trtllm"}, {"tokenspeed"}, {"layer"}]
    interrupted.write_text(paths[0].read_text() + paths[1].read_text())
    with pytest.raises(ValueError, match="scope: expected the rows of one engine"):
        read_results([interrupted])


@pytest.mark.parametrize(
    "path", sorted((ROOT / "bench/results").rglob("*.csv")), ids=lambda path: path.name
)
def test_committed_results_have_current_schema_and_pass(path):
    header, *lines = path.read_text().splitlines()
    columns = header.split(",")
    assert "suite" in columns and columns == [name for name in results.COLUMNS if name in columns]
    assert len(read_results([path])) == len(lines)
    assert main(["--summary", str(path)]) == 0


def resave(text, delimiter=",", convert_field=str, **options):
    output = io.StringIO()
    lines = ([convert_field(field) for field in line] for line in csv.reader(io.StringIO(text)))
    csv.writer(output, delimiter=delimiter, **options).writerows(lines)
    return output.getvalue()


def use_decimal_comma(field):
    return re.sub(r"^(\d+)\.([\de-]+)$", r"\1,\2", field)


SPREADSHEET_FORMATS = {
    "bom_crlf": lambda text: "\ufeff" + resave(text),
    "upper_case_booleans": lambda text: text.replace("True", "TRUE").replace("False", "FALSE"),
    "integers_as_floats": lambda text: resave(text, ",", lambda f: f + ".0" * f.isdecimal()),
    "semicolons": lambda text: resave(text, ";"),
    "semicolons_decimal_commas": lambda text: resave(text, ";", use_decimal_comma),
    "quoted_decimal_commas": lambda text: resave(text, ",", use_decimal_comma),
    "tabs": lambda text: resave(text, "\t"),
    "all_quoted": lambda text: resave(text, quoting=csv.QUOTE_ALL),
    "title_and_empty_rows": lambda text: f"Results,,\n,,\n{text},,,\n",
    "empty_columns": lambda text: text.replace("\n", ",,\n"),
}


@pytest.mark.parametrize("spreadsheet_format", SPREADSHEET_FORMATS)
def test_read_results_accepts_file_saved_by_spreadsheet(tmp_path, spreadsheet_format):
    saved = tmp_path / "saved.csv"
    for path in [*OLD_DIRECTORY.glob("*/*.csv"), ROOT / "bench/results/engines-vllm.csv"]:
        saved.write_bytes(SPREADSHEET_FORMATS[spreadsheet_format](path.read_text()).encode())
        assert read_results([saved]) == read_results([path])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("attention,", "Attention,", "suite: expected one of attention, .*, got 'Attention'"),
        ("window_attention", "window attention", "op: expected one of"),
        ("ours", "Ours", "impl: expected one of"),
        ("graph", "", "mode: expected one of"),
        ("graph", "loop", "mode: expected loop in overlap, soak and serving"),
        ("bfloat16", "bf16", "dtype: expected one of"),
        ("False", "FALSCH", "gemms: expected True or False, got 'FALSCH'"),
        (",ok,", ",OK,", "status: expected ok or wrong"),
        ("graph", "launches", "launches: expected a count, got ''"),
        (",64,", ",64.5,", "heads: expected a whole number"),
        (",64,", ",1.000,", "heads: expected a whole number without separators"),
        (",7,", ",,", "median_us: expected a positive time"),
        (",7,", ",nan,", "median_us: expected a positive time"),
        (",7,", ',"1,024",', "median_us: expected a number, without thousands .* got '1,024'"),
        (",7,", ",7,5,", f"expected {NUM_COLUMNS} fields, got {NUM_COLUMNS + 1}"),
        (",7,", ",", f"expected {NUM_COLUMNS} fields, got {NUM_COLUMNS - 1}"),
    ],
)
def test_read_results_names_line_and_column_of_invalid_field(tmp_path, old, new, message):
    path = Path(write_attention_results(tmp_path / "a.csv", (1, "ours", 5), (2, "ours", 7)))
    *lines, last_line = path.read_text().splitlines()
    path.write_text("\n".join([*lines, "", last_line.replace(old, new, 1)]))
    with pytest.raises(ValueError, match=f"a.csv, line 4: {message}"):
        read_results([path])


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("greedy", "Greedy", "line 2: draft: expected one of"),
        (",True,", ",WAHR,", "line 2: correct: expected True or False, got 'WAHR'"),
        ("p10_us", "p10", "header: expected the columns p10_us"),
        ("p10_us", "p90_us", "line 1: expected unique column names"),
        ("^(.*\n)(.*\n)", r"\2\1", "line 1: expected the header or a title"),
        ("^.*\n", "", "expected a result file"),
    ],
)
def test_read_results_names_defect_of_old_file(tmp_path, pattern, replacement, message):
    with pytest.raises(ValueError, match=message):
        read_results([copy_old_file("0.2/engines-vllm.csv", tmp_path, pattern, replacement)])


def test_open_result_writer_keeps_earlier_files(tmp_path):
    for batch in 1, 2, 3:
        write_attention_results(tmp_path / "sweep.csv", (batch, "ours", 5))
    batches = {path.name: read_results([path])[0].problem.batch for path in tmp_path.iterdir()}
    assert batches == {"sweep.1.csv": 1, "sweep.2.csv": 2, "sweep.csv": 3}


def test_summary_counts_only_passing_rows(tmp_path, capsys):
    chain = [(batch, CHAIN, 40) for batch in (1, 8, 200)]
    ours = [(1, "ours", 5), (8, "ours", 1, "wrong"), (200, "ours", 20)]
    path = write_attention_results(tmp_path / "a.csv", *chain, *ours, (200, "floor", 18))
    assert main(["--summary", path]) == 1
    output = " ".join(capsys.readouterr().out.split())
    assert "H 64 and 128 4.00x worst 2.00x at G200 H64 B5, of 2" in output
    assert "G 200 to 256 0.90 worst" in output
    assert "at G 1 5.00us" in output
    assert "G8 H64 B5 ours graph: wrong" in output
    assert "FlashMLA was not measured" not in output


def test_summary_reports_absent_flashmla(tmp_path, capsys):
    assert main(["--summary", write_attention_results(tmp_path / "a.csv", (1, "ours", 5))]) == 0
    assert "FlashMLA was not measured" in capsys.readouterr().out


def test_summary_joins_files_of_different_suites(capsys):
    assert main(["--summary", *map(str, (ROOT / "bench/results").glob("*.csv"))]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert re.search(r"vllm step_greedy, graph 5.35x worst 4.78x .*? 214 to 595 us saved", output)
    assert "attention over the chain, H 64 and 128 2.38x" in output


def test_summary_applies_filters(tmp_path, capsys):
    path = write_attention_results(tmp_path / "a.csv", (1, "ours", 5), (8, "ours", 1, "wrong"))
    assert main(["--summary", path, "--batch", "1"]) == 0
    with pytest.raises(SystemExit, match="2"):
        main(["--summary", path, "--batch", "2"])
    assert "passes all of the filters" in capsys.readouterr().err


def test_compare_ignores_slowdown_within_noise(tmp_path, capsys):
    old = write_attention_results(tmp_path / "old.csv", *[(g, "ours", 10) for g in (1, 2, 3, 4)])
    new = [(1, "ours", 10.4), (2, "ours", 12), (3, "ours", 5), (4, "ours", 10, "wrong")]
    assert main(["--compare", old, old]) == 0
    capsys.readouterr()
    assert main(["--compare", old, write_attention_results(tmp_path / "new.csv", *new)]) == 1
    wrong, slower, total = capsys.readouterr().out.splitlines()
    assert "G4 " in wrong
    assert "G2 " in slower
    assert slower.endswith("10 -> 12 us, 1.20x")
    assert total.startswith("2 regressions in 4 common rows")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(",12556,", ",14000,", "12556 -> 14000 us"), (",3,338,", ",4,338,", "3 -> 4 syncs")],
)
def test_compare_finds_overlap_regression(tmp_path, old, new, message, capsys):
    path = copy_old_file("0.2/overlap.csv", tmp_path, old, new)
    assert main(["--compare", str(OLD_DIRECTORY / "0.2/overlap.csv"), str(path)]) == 1
    output = capsys.readouterr().out
    assert message in output and "1 regressions in 14" in output


def test_compare_lists_missing_rows(tmp_path, capsys):
    rows = *[(batch, "ours", 10) for batch in (1, 2, 16)], (3, "ours", 1, "wrong")
    old = write_attention_results(tmp_path / "old.csv", *rows)
    new = write_attention_results(tmp_path / "new.csv", (1, "ours", 10))
    assert main(["--compare", old, new]) == 1
    *lines, total, hint = capsys.readouterr().out.splitlines()
    assert lines == [f"attention window_attention G{g} H64 B5 ours graph: missing" for g in (2, 16)]
    assert total.startswith("0 regressions in 1 common") and hint.startswith("2 rows are missing")
    assert main(["--compare", new, old]) == 0  # a longer sweep lacks nothing


@pytest.mark.parametrize(
    ("filters", "exit_status"),
    [("", 1), ("--quick", 0), ("--batch 1 16", 0), ("--batch 1 2", 1), ("--batch 1 3", 1)],
)
def test_compare_applies_filters(tmp_path, filters, exit_status):
    old = write_attention_results(tmp_path / "old.csv", *[(g, "ours", 10) for g in (1, 2, 3, 16)])
    rows = (1, "ours", 10), (3, "ours", 20), (16, "ours", 10)
    new = write_attention_results(tmp_path / "new.csv", *rows)
    assert main(["--compare", old, new, *filters.split()]) == exit_status


def test_compare_requires_flashmla_rows_only_if_new_file_has_some(tmp_path, capsys):
    rows = (1, "ours", 5), (1, CHAIN, 9), (2, CHAIN, 9)
    old = write_attention_results(tmp_path / "old.csv", *rows)
    assert main(["--compare", old, write_attention_results(tmp_path / "new.csv", *rows[:2])]) == 1
    assert main(["--compare", old, write_attention_results(tmp_path / "new.csv", *rows[:1])]) == 0
    assert "FlashMLA was not measured" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("plot", "name", "expected"),
    [
        ("plot_engines", "0.2/engines-vllm.csv", [268.66, 321.59, 54.804, 59.88]),
        ("plot_whole_step", "0.2/whole_step.csv", [618.15, 618.15, 30.304, 24.56, 171.42, 14.872]),
        ("plot_idle", "0.1/overlap.csv", [1078.9, 2491.6, 1.28]),
    ],
)
def test_plot_draws_every_bar_of_old_file_saved_by_spreadsheet(tmp_path, plot, name, expected):
    pytest.importorskip("matplotlib")
    from plots import draw

    text = SPREADSHEET_FORMATS["integers_as_floats"]((OLD_DIRECTORY / name).read_text())
    (tmp_path / "saved.csv").write_text(text.replace("True", "TRUE"))
    (axes,) = getattr(draw, plot)(read_results([tmp_path / "saved.csv"])).axes
    assert [bar.get_width() for bar in axes.patches] == pytest.approx(expected)
