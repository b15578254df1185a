"""`jaxserve batch --prompt-column`: each row of a data set is answered once, in order."""

import csv
import dataclasses
import datetime
import gzip
import io
import json
import re
import sqlite3
import subprocess
import sys
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxserve.cli.main import main
from jaxserve.errors import StartError
from jaxserve.offline import batch_engine, progress
from jaxserve.offline.dataset import journal, reading
from tests.helpers.serving import COUNT, ROOT, TINY, wait_until

ADDED = ["response", "finish_reason", "error"]
QUESTIONS = [f"Count from {n} to {n + 3}." for n in range(1, 6)] + ['Say "é",\nplease; now']
# The other columns would be refused or obeyed as fields of a request.
ROWS = [
    {"id": f"00{n}", "question": text, "model": "gpt", "format": "x", "input": "", "n": "9"}
    for n, text in enumerate(QUESTIONS)
]
SHORT = "--temperature", "0", "--max-tokens", "40", "--reasoning-effort", "none"


def as_csv(rows, **options):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=4)
    return file.getvalue()


def read(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".csv":
        return [*csv.DictReader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline=""))]
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [*map(json.loads, content.splitlines())]


class Job:
    def __init__(self, folder, capsys, core):
        self.folder, self._capsys, self.core = folder, capsys, core

    def run(self, content, *flags, name="in.jsonl", output="out.parquet", column="question"):
        source, self.output = self.folder / name, self.folder / output
        source.write_bytes(content if isinstance(content, bytes) else content.encode())
        flags = *flags, *(("--prompt-column", column) if column else ())
        status = main(
            ["batch", "--model", str(TINY), "-i", str(source), "-o", str(self.output), *flags]
        )
        self.stderr = self._capsys.readouterr().err
        return status

    def rows(self):
        return read(self.output)


@pytest.fixture
def job(tiny, tmp_path, capsys, monkeypatch):
    """On the shared engine, as if it had been started with a seed."""
    monkeypatch.setattr(reading, "BLOCK_ROWS", 4)
    engine = tiny.engine
    with (
        mock.patch.object(batch_engine, "Core") as core,
        mock.patch.object(batch_engine, "connect", return_value=engine),
        mock.patch.object(engine, "config", dataclasses.replace(engine.config, seed=1)),
    ):
        yield Job(tmp_path, capsys, core)


def reply(tiny, messages, **fields):
    body = {"messages": messages, "temperature": 0} | fields
    (choice,) = tiny.json("/v1/chat/completions", body)["choices"]
    return {"response": choice["message"]["content"], "finish_reason": choice["finish_reason"]}


def user(text):
    return [{"role": "user", "content": text}]


FORMS = {
    "in.parquet": as_parquet(ROWS),
    "in.jsonl": as_jsonl(ROWS),
    "in.jsonl.gz": gzip.compress(as_jsonl(ROWS).encode()),
    "windows.json": as_jsonl(ROWS).replace("\n", "\r\n\r\n").encode("utf-16"),
    "in.csv": as_csv(ROWS),
    "excel.csv": ("sep=;\r\n" + as_csv(ROWS, delimiter=";") + ";;;;;\r\n").encode("utf-8-sig"),
    "typed.csv": as_csv(ROWS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "unicode.txt": as_csv(ROWS, delimiter="\t").encode("utf-16"),
    "in.csv.gz": gzip.compress(("\n" + as_csv(ROWS, delimiter=";")).encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows_in_order_with_all_columns(job, tiny, name):
    options = {"max_tokens": 40, "reasoning_effort": "none"}
    wanted = [row | reply(tiny, user(row["question"]), **options) for row in ROWS]
    for output, no_error in (("a.parquet", None), ("a.jsonl.gz", None), ("a.csv", "")):
        assert job.run(FORMS[name], *SHORT, name=name, output=output) == 0
        assert job.rows() == [row | {"error": no_error} for row in wanted]
        assert [*job.rows()[0]] == [*ROWS[0], *ADDED]


def test_a_column_holds_text_messages_or_ids_and_a_row_runs_to_its_end(job, tiny):
    system = {"role": "system", "content": "Be brief."}
    prompts = [QUESTIONS[0], [system, *user(QUESTIONS[1])], COUNT["prompt_ids"], None, 7, [10**6]]
    lines = as_jsonl({"question": prompt} for prompt in prompts) + '{"question": "torn\n[1]\n'
    assert job.run(lines, "--temperature", "0", output="out.jsonl") == 3
    text, messages, ids, *bad = job.rows()
    assert text.items() >= reply(tiny, user(prompts[0])).items()
    assert messages.items() >= reply(tiny, prompts[1]).items()
    assert (ids["response"].endswith("I reached 29."), ids["finish_reason"]) == (True, "stop")
    causes = "is empty", "not text, messages or", "not in the vocabulary", "line 7", "line 8"
    assert [cause in row["error"] for cause, row in zip(causes, bad, strict=True)] == [True] * 5
    assert "3 succeeded, 5 failed" in job.stderr
    assert "The first error is on row 4: question: is empty" in job.stderr


def test_raw_system_and_schema(job, tiny):
    rows = as_jsonl(ROWS[:1])
    assert job.run(rows, "--raw", "--temperature", "0", "--max-tokens", "9", output="a.jsonl") == 0
    body = {"prompt": QUESTIONS[0], "temperature": 0, "max_tokens": 9}
    assert job.rows()[0]["response"] == tiny.json("/v1/completions", body)["choices"][0]["text"]

    with mock.patch.object(tiny.engine, "submit", wraps=tiny.engine.submit) as submit:
        assert job.run(rows, *SHORT, "--system", "Be brief.", output="b.jsonl") == 0
    assert "system\nBe brief." in tiny.engine.tokenizer.decode(submit.call_args[0][0][0].prompt_ids)

    (schema := job.folder / "schema.json").write_text('{"enum": ["yes", "no"]}', "utf-16")
    assert job.run(rows, *SHORT, "--json-schema", str(schema), output="c.jsonl") == 0
    assert json.loads(job.rows()[0]["response"]) in ("yes", "no")
    assert job.run(rows, "--json-schema", '{"type": "text"}', output="d.jsonl") == 1
    assert "would fail every row" in job.stderr
    assert job.run(rows, *SHORT, output="d.jsonl") == 0


def test_the_flags_are_defaults_for_a_file_of_requests_too(job):
    lines = as_jsonl([{"prompt": "a"}, {"prompt": "b", "max_tokens": 2}])
    options = {"output": "out.jsonl", "column": None, "name": "in.gz"}
    flags = "--max-tokens", "5", "--min-tokens", "2", "--temperature", "9"
    assert job.run(gzip.compress(lines.encode()), *flags, **options) == 0
    assert sorted(x["response"]["body"]["usage"]["completion_tokens"] for x in job.rows()) == [2, 5]
    assert job.run(lines, "--max-tokens", "6", **options) == 1
    assert "other flags that change replies" in job.stderr


def test_parquet_keeps_its_types_and_json_gets_them(job):
    table = pa.table(
        {
            "question": [[{"role": "user", "content": "Hi", "name": None}]],
            "response": pa.array([1], pa.int8()),
            "when": pa.array([10**18 + 1], pa.timestamp("ns")),
            "day": [datetime.date(2026, 1, 2)],
            "blob": [b"\xff"],
            "score": [float("nan")],
        }
    )
    pq.write_table(table, file := io.BytesIO())
    assert job.run(file.getvalue(), *SHORT, name="in.parquet") == 0
    written = pq.read_table(job.output)
    assert written.schema.types[:6] == table.schema.types
    assert written.column("input_response").to_pylist() == [1]
    assert written.column("when").equals(table.column("when"))
    assert job.run(file.getvalue(), *SHORT, name="in.parquet", output="out.jsonl") == 0
    wanted = {"when": "2001-09-09 01:46:40.000000001", "day": "2026-01-02", "score": None}
    assert job.rows()[0].items() >= wanted.items()


def test_json_columns_of_no_one_type_become_text_in_parquet(job):
    rows = [{"question": "a", "late": None, "mixed": 1, "empty": {}, "wide": 2**60 + 1}] * 4
    rows += [{"question": "\ud83d", "late": [1], "mixed": "b", "wide": 0.5, "new": {"a": True}}]
    assert job.run("\n".join(map(json.dumps, rows)), "--max-tokens", "1") == 0
    first, *_, last = job.rows()
    assert [first[x] for x in ("mixed", "empty", "wide", "new")] == [
        "1",
        "{}",
        str(2**60 + 1),
        None,
    ]
    assert [last[x] for x in ("question", "late", "new")] == ["\ufffd", [1], {"a": True}]


def test_text_stays_text_in_a_spreadsheet(job):
    cells = ["=1+1", " @SUM(A1)", "-2+cmd", "\tx", "-5", "+1.5e3", "a;=1"]
    rows = as_jsonl({"question": "a", "=note": cell} for cell in cells)
    flags = "--json-schema", '{"const": -1}', "--reasoning-effort", "none"
    assert job.run(rows, *flags, output="out.csv") == 0
    assert [row["'=note"] for row in job.rows()] == [*(f"'{x}" for x in cells[:4]), *cells[4:]]
    assert job.output.read_bytes().startswith(b"\xef\xbb\xbf")
    assert b'"a;=1"' in job.output.read_bytes()


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (
            as_csv(ROWS),
            {"column": "prompt"},
            "no column 'prompt'; its columns are 'id', 'question'",
        ),
        (as_parquet(ROWS), {"column": None, "name": "a.parquet"}, "needs --prompt-column; its col"),
        (as_jsonl(ROWS), {"column": None}, "the output is plain JSON lines"),
        (as_jsonl(ROWS), {"output": "out.xlsx"}, "must end in .parquet"),
        (as_jsonl(ROWS), {"column": "input", "name": "a.jsonl"}, "no row has a usable prompt"),
        ('id,question\n1,"open\n2,b\n', {}, "line 2 of .* is not valid CSV"),
        ("id,question\n1,a\n2,b,c\n", {}, "line 3 .* has 3 values, and the header 2"),
        ("question,question\na,b\n", {}, "two columns called 'question'"),
        ("question\ncafé au lait\n".encode("cp1252"), {}, "save it as UTF-8"),
        ("question\n", {}, "has no rows"),
        (json.dumps(ROWS), {"name": "a.json"}, "jq -c"),
        (as_parquet(ROWS)[:-9], {}, "cannot read"),
        (gzip.compress(as_csv(ROWS).encode())[:-9], {}, "cannot read"),
    ],
    ids=range(13),
)
def test_a_bad_input_is_refused_before_the_model_loads(job, content, options, cause):
    assert job.run(content, **{"name": "data"} | options) == 1
    assert re.search(cause, job.stderr)
    assert not job.core.called
    assert not job.output.exists()


def test_shards_and_several_files_give_the_rows_of_one_job(job):
    rows, flags = (
        [ROWS[0] | {"id": n} for n in range(11)],
        ("--temperature", "3", "--max-tokens", "9"),
    )
    flags += ("--raw",)
    assert job.run(as_parquet(rows), *flags) == 0
    whole = job.rows()
    assert len({row["response"] for row in whole}) > 5  # equal prompts get their own seeds
    (rest := job.folder / "rest.parquet").write_bytes(as_parquet(rows[5:]))
    for at in range(3):
        more = "-i", str(rest), "--shard", f"{at}/3"
        assert job.run(as_parquet(rows[:5]), *flags, *more, output=f"all/{at}.parquet") == 0
        assert job.rows() == whole[at::3]
    assert pq.read_table(job.folder / "all").num_rows == 11


@pytest.mark.parametrize(
    ("text", "questions"),
    [
        ('id\tq\n1\t"Hello\n2\tb\n3\tit is 5"\n', ['"Hello', "b", 'it is 5"']),
        ('id\tq\n1\t"Hi" means?\n2\t"a ""b"""\n', ['"Hi" means?', 'a "b"']),
        ('id\tq\n1\t"two\nlines"\n', ["two\nlines"]),
        ("q\nHello, you\n", ["Hello, you"]),
        ("id (a, b, c)\tq\n1\tx\n", ["x"]),
    ],
)
def test_tsv_with_and_without_quoting(tmp_path, text, questions):
    (path := tmp_path / "a.tsv").write_text(text)
    with reading.open_data_set([path]) as data:
        assert [*data.prompts(slice(0, None, 1), "q")] == questions


def test_columns_that_python_or_arrow_lack_a_form_for_pass_through(job):
    nested = pa.array([{"at": [1500]}] * 3, pa.struct({"at": pa.list_(pa.timestamp("ns"))}))
    columns = {"question": pa.array(["a", "b", "c"], pa.string_view()), "nested": nested}
    pq.write_table(
        pa.table(columns | {"took": pa.array([1500] * 3, "duration[ns]")}), file := io.BytesIO()
    )
    assert job.run(file.getvalue(), "--max-tokens", "1", "--shard", "0/2", output="a.jsonl") == 0
    passed = [(row["question"], row["took"], row["nested"]["at"][0][-4:]) for row in job.rows()]
    assert passed == [("a", "1500", "1500"), ("c", "1500", "1500")]
    assert job.run(as_jsonl([{"question": "a", "x": x} for x in (1.5, True)]), *SHORT) == 0
    assert [row["x"] for row in job.rows()] == ["1.5", "true"]


def test_a_raw_row_keeps_to_the_models_limit(job, tiny):
    with mock.patch.object(
        tiny.engine, "text", dataclasses.replace(tiny.engine.text, default_max_tokens=1)
    ):
        assert job.run(as_jsonl([{"question": "1, 2, 3,"}]), "--raw", "--temperature", "0") == 0
    assert len(job.rows()[0]["response"]) < 5


def test_a_file_that_appears_before_a_resume_is_not_overwritten(job):
    with mock.patch("jaxserve.offline.dataset.job.write_output", side_effect=StartError("full")):
        assert job.run(as_jsonl(ROWS), *SHORT) == 1
    job.output.write_text("mine")
    assert (job.run(as_jsonl(ROWS), *SHORT), job.output.read_text()) == (1, "mine")
    job.output.unlink()
    assert (job.run(as_jsonl(ROWS), *SHORT), "6 from earlier runs" in job.stderr) == (0, True), (
        job.stderr
    )


def test_a_finished_job_is_left_alone_and_no_other_file_is_overwritten(job):
    rows = as_jsonl(ROWS)
    assert job.run(rows, *SHORT) == 0
    written = job.output.read_bytes()
    job.core.reset_mock()
    assert (job.run(rows, *SHORT), "6 from earlier runs" in job.stderr) == (0, True)
    assert (job.run(rows, *SHORT, "--top-k", "3"), "other flags" in job.stderr) == (1, True)
    assert (job.run(rows * 2, *SHORT), "another input" in job.stderr) == (1, True)
    (job.folder / "mine.csv").write_text("mine")
    assert (job.run(rows, output="mine.csv"), "is not this job's" in job.stderr) == (1, True)
    assert ((job.folder / "out.parquet").read_bytes(), job.core.called) == (written, False)
    (job.folder / "out.parquet").unlink()
    assert (job.run(rows * 2, *SHORT), len(job.rows())) == (0, 12)


def test_a_journal_that_is_in_use_or_from_a_later_release_is_refused(job):
    with journal.open_journal(job.folder / "out.parquet"):
        assert (job.run(as_jsonl(ROWS)), "another job is writing" in job.stderr) == (1, True)
    database = sqlite3.connect(job.folder / ".out.parquet.journal")
    database.execute("PRAGMA user_version = 2")
    database.close()
    assert (job.run(as_jsonl(ROWS)), "from a later release" in job.stderr) == (1, True)


def test_off_a_terminal_progress_is_a_line_every_so_often(job, monkeypatch):
    assert job.run(as_jsonl(ROWS), *SHORT) == 0
    assert (job.stderr.count("of 6 rows"), "\r" in job.stderr) == (1, False)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    assert job.run(as_jsonl(ROWS), *SHORT, output="again.parquet") == 0
    assert "\n3 of 6 rows (50%)" in job.stderr


def test_a_killed_job_resumes_with_each_row_once(tmp_path):
    rows = [{"id": n, "question": f"Count from {n % 9} to {n % 9 + 9}."} for n in range(120)]
    (tmp_path / "in.parquet").write_bytes(as_parquet(rows))
    command = [
        sys.executable,
        "-m",
        "jaxserve",
        "batch",
        "--model",
        TINY,
        "-i",
        tmp_path / "in.parquet",
    ]
    command += ["-o", tmp_path / "out.parquet", "--prompt-column", "question", "--temperature", "0"]
    command += ["--max-num-seqs", "1", "--max-num-batched-tokens", "1"]
    log = tmp_path / ".out.parquet.journal-wal"
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            wait_until(lambda: process.poll() or (log.exists() and log.stat().st_size > 10**5), 180)
        finally:
            process.kill()
    assert not (tmp_path / "out.parquet").exists()
    stderr = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stderr
    assert 0 < int(re.search(r"(\d+) from earlier runs", stderr)[1]) < 120
    answers = read(tmp_path / "out.parquet")
    assert [row["id"] for row in answers] == [*range(120)]
    assert len({(row["question"], row["response"]) for row in answers}) == 9
