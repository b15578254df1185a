"""`jaxserve batch`: every line gets one row, whatever happens to the file or the job."""

import dataclasses
import errno
import itertools
import json
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest

from jaxserve.checkpoint.source import Source
from jaxserve.cli.main import main
from jaxserve.offline import batch_engine, batch_mark, batch_output
from jaxserve.offline.batch_input import open_input
from tests.frontend.protocols.test_tools import ADD
from tests.helpers.awkward import Awkward, chain_of_refs
from tests.helpers.media_cases import decision_body
from tests.helpers.random_qwen3_5 import TINY_D3
from tests.helpers.serving import COUNT, DATA, EXPECTED, ROOT, TINY, chat_body, few_programs
from tests.helpers.smollm import REVISION, SMOLLM


def openai_line(custom_id, url, body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def jsonl(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


LINES = [
    {"custom_id": f"é{n}", "prompt": f"a\u2028b {n}", "max_tokens": 3, "temperature": 2}
    for n in range(6)
]


class Job:
    def __init__(self, folder, capsys):
        self.input, self.output, self._capsys = folder / "in.jsonl", folder / "out.jsonl", capsys

    def run(self, content=None, *flags):
        if content is not None:
            self.input.write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(
            ["batch", "-i", str(self.input), "-o", str(self.output), "--model", str(TINY), *flags]
        )
        self.stderr = self._capsys.readouterr().err
        return status

    def rows(self):
        rows = list(map(json.loads, self.output.read_bytes().splitlines()))
        assert len({row["custom_id"] for row in rows}) == len(rows)
        return {row["custom_id"]: row for row in rows}

    def texts(self):
        return {
            name: row["response"]["body"]["choices"][0]["text"] for name, row in self.rows().items()
        }


@pytest.fixture
def job(tiny, tmp_path, capsys):
    """On the shared engine, as if it had been started with a seed."""
    engine = tiny.engine
    with (
        mock.patch.object(batch_engine, "Core"),
        mock.patch.object(batch_engine, "connect", return_value=engine),
        mock.patch.object(engine, "config", dataclasses.replace(engine.config, seed=1)),
    ):
        yield Job(tmp_path, capsys)


def test_lines_are_read_as_the_server_reads_requests(job):
    body = {"prompt": "a", "extra_body": {"regex": "[a-z]{9}", "random_seed": 5}, "temperature": 9}
    urls = ["/completions", "v1/completions/", "https://example.com/v1/completions"]
    lines = [openai_line(url, url, body) | {"method": "post"} for url in urls]
    assert job.run(jsonl(lines)) == 0
    (text,) = set(job.texts().values())
    assert (len(text), text.isalpha()) == (9, True)


def test_bad_lines_become_error_rows_once_and_the_job_goes_on(job):
    chat = "/v1/chat/completions"
    lines = [
        openai_line("chat", chat, chat_body(COUNT["messages"])),
        openai_line("tools", chat, chat_body(EXPECTED[4]["messages"], tools=[ADD])),
        chat_body(COUNT["messages"], reasoning_compression={"chunk_tokens": 9}, max_tokens=12),
        openai_line("stream", chat, chat_body("a", stream=True)),
        openai_line("long", "/v1/completions", {"prompt": [7] * 600}),
        openai_line("route", "/v1/embeddings", {}),
        {"custom_id": [1], "prompt": "a"},
        {"text": "a"},
    ]
    for _ in range(2):
        assert job.run(jsonl(lines).encode() + b'\n{"prompt": \n{"prompt": "\xff"}\n') == 3
        rows = job.rows()
        errors = {name: row["error"]["line"] for name, row in rows.items() if row["error"]}
        assert errors == {"stream": 4, "long": 5, "route": 6} | {
            f"line-{n}": n for n in (7, 8, 10, 11)
        }
        assert "3 succeeded, 7 failed" in job.stderr
    assert "10 from earlier runs" in job.stderr
    bodies = {name: row["response"]["body"] for name, row in rows.items()}
    assert bodies["chat"]["choices"][0]["message"]["content"] == "I reached 29."
    assert bodies["tools"]["choices"][0]["finish_reason"] == "tool_calls"
    assert bodies["line-3"]["reasoning_compression"]["thinking_tokens"] == 12
    assert (rows["long"]["response"]["status_code"], bodies["long"]["error"]["param"]) == (
        400,
        "prompt",
    )


def test_a_kill_at_any_byte_resumes_to_the_same_rows(job):
    assert job.run(jsonl(LINES)) == 0
    whole, wanted = job.output.read_bytes(), job.texts()
    first = whole.index(b"\n")
    cuts = [0, 1, 12, 30, first - 1, first, first + 1, first + 2, len(whole) - 1]
    for content in [*(whole[:cut] for cut in cuts), whole[: first + 9] + b"\0" * 99]:
        job.output.write_bytes(content)
        assert (job.run(), job.texts()) == (0, wanted)


def test_a_full_disk_is_reported_and_resumable(job):
    def fill_up_once(output, *args, start=batch_output.BatchOutput.__init__):
        start(output, *args)
        file, calls = output._file, itertools.count()

        def write(content):
            if (call := next(calls)) == 2:
                raise OSError(errno.ENOSPC, "No space left")
            return file.write(content[:40] if call == 1 else content)

        output._file = mock.Mock(write=write)

    with mock.patch.object(batch_output.BatchOutput, "__init__", fill_up_once):
        assert (job.run(jsonl(LINES)), "No space left" in job.stderr) == (1, True)
    assert (job.run(), len(job.rows())) == (0, 6)


def test_shards_add_up_to_the_whole(job):
    job.run(jsonl(LINES))
    wanted = job.texts()
    job.output.unlink()
    for shard, count in [("2/4", 1), ("0/4", 3), ("1/4", 5), ("3/4", 6)]:
        assert (job.run(None, "--shard", shard), len(job.rows())) == (0, count)
    assert job.texts() == wanted


def test_files_as_people_save_them_give_the_clean_result(job):
    clean = jsonl(LINES)
    job.run(clean)
    wanted, windows = job.texts(), clean.replace("\n", "\r\n")
    spaced, joined = "\n" + clean.replace("\n", "\n \n"), clean.replace("\n{", "\n\ufeff{")
    encoded = [windows.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")]
    for content in [*encoded, clean.strip(), spaced, joined, clean.replace("\n", "\r")]:
        job.output.unlink()
        assert (job.run(content), job.texts()) == (0, wanted)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(LINES), "a JSON array"),
        (json.dumps(LINES, indent=2), "jq -c '.[]'"),
        (json.dumps(LINES[0], indent=2), "indented JSON"),
        ("\n", "has no requests"),
        (b"\x1f\x8b\x08\x00", "ended before the end-of-stream"),
        (jsonl(LINES + LINES[1:2]), "'é1' (lines 2 and 7)"),
        (jsonl([LINES[0] | {"model": "gpt-4o"}]), "--served-model-name gpt-4o"),
        (None, "No such file"),
    ],
)
def test_an_input_that_cannot_work_is_refused_before_any_output(job, content, message):
    assert (job.run(content), message in job.stderr, job.output.exists()) == (1, True, False)


def test_an_output_that_is_not_this_jobs_is_left_alone(job):
    job.run(jsonl(LINES[:1]))
    row = job.output.read_bytes()
    for content in [row, row.strip(), b"notes", b"notes\n" + row[:20]]:
        job.output.write_bytes(content)
        assert job.run(jsonl([LINES[0] | {"prompt": "other"}])) == 1
        assert ("not the result" in job.stderr, job.output.read_bytes()) == (True, content)
    job.output.unlink()
    with batch_output.open_output(job.output, {}, None, allows_other_model=False):
        assert (job.run(), "another job is writing" in job.stderr) == (1, True)
    job.output.unlink()
    job.output.symlink_to(job.input)
    assert (job.run(), "is the input" in job.stderr) == (1, True)


def test_a_line_that_would_overflow_the_stack_gets_its_row(job):
    deep = {"prompt": "a", "structured_outputs": {"json": chain_of_refs(20_000)}}
    assert (job.run(jsonl([LINES[0], deep, LINES[1]])), len(job.rows())) == (3, 3)
    assert "nested too deeply" in job.rows()["line-2"]["error"]["message"]


def test_awkward_lines_each_get_one_row_and_no_server_error(job):
    lines = [openai_line(str(seed), *Awkward(seed, 50).request()) for seed in range(400, 550)]
    assert job.run("\n".join(map(json.dumps, lines))) == 3
    statuses = [row["response"]["status_code"] for row in job.rows().values()]
    assert (len(statuses), set(statuses)) == (150, {200, 400})


def new_weights(model, adapter):
    data = bytearray((path := model / "model.safetensors").read_bytes())
    data[-1] ^= 1
    stamps = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(stamps.st_atime_ns, stamps.st_mtime_ns))


CHANGES = {
    "weights in the same folder": new_weights,
    "a template": lambda model, _: (model / "chat_template.jinja").write_text("a") and None,
    "an adapter": lambda _, adapter: (adapter / "adapter_config.json").write_text("{ }") and None,
    "a seed": lambda *_: ["--seed", "2"],
    "quantisation": lambda *_: ["--quantization", "int8"],
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_model_may_not_resume_a_job_unless_it_is_allowed(job, tmp_path, change):
    model, adapter = shutil.copytree(TINY, tmp_path / "model"), tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text("{}")
    flags = ["--model", str(model), "--enable-lora", "--lora-modules", f"a={adapter}"]
    job.run(jsonl(LINES[:2]), *flags)
    rows = job.output.read_bytes()
    flags += CHANGES[change](model, adapter) or []
    assert (job.run(jsonl(LINES), *flags), job.output.read_bytes()) == (1, rows)
    assert "--allow-other-model" in job.stderr
    assert (job.run(None, *flags, "--allow-other-model"), len(job.rows())) == (0, 6)


def test_a_job_resumes_from_a_copy_of_its_model_with_flags_that_change_only_speed(job, tmp_path):
    job.run(jsonl(LINES[:2]))
    flags = ["--model", str(shutil.copytree(TINY, tmp_path / "copy")), "--draft", "ngram"]
    assert (job.run(jsonl(LINES), *flags, "--max-num-seqs", "3"), len(job.rows())) == (0, 6)


def test_a_hub_branch_that_has_moved_is_another_model(job):
    for commit, lines, status in [("a1", LINES[:2], 0), ("b2", LINES, 1), ("a1", LINES, 0)]:
        snapshot = mock.Mock(return_value=Path("snapshots", commit))
        with mock.patch.multiple(Source, folder_with=snapshot, gguf_file=None):
            assert job.run(jsonl(lines), "--model", "some/model") == status


def test_every_input_file_is_answered(job, tmp_path):
    (other := tmp_path / "other.jsonl").write_text(jsonl([*LINES[3:], {"prompt": "b"}]))
    assert job.run(jsonl([*LINES[:3], {"prompt": "a"}]), "-i", str(other)) == 0
    assert len(job.rows()) == 8
    other.write_text(jsonl(LINES[:1]))
    assert (job.run(None, "-i", str(other)), "repeats custom_id" in job.stderr) == (1, True)


def test_an_output_of_the_second_format_resumes(job):
    rows = (DATA / "batch-format-2" / "output.jsonl").read_bytes()
    lines = (DATA / "batch-format-1" / "input.jsonl").read_bytes()
    job.output.write_bytes(rows)
    with mock.patch.object(batch_mark, "fingerprint", return_value=""):
        assert (job.run(lines, "--model", SMOLLM), "another --model" in job.stderr) == (1, True)
        assert job.run(lines, "--model", SMOLLM, "--revision", REVISION) == 3
    assert (job.output.read_bytes().startswith(rows), len(job.rows())) == (True, 3)


def test_an_output_of_the_first_format_resumes(job, monkeypatch):
    monkeypatch.chdir(ROOT)
    rows, lines = ((DATA / "batch-format-1" / f"{n}put.jsonl").read_bytes() for n in ("out", "in"))
    job.output.write_bytes(rows)
    assert (job.run(lines, "--model", str(TINY_D3)), "another --model" in job.stderr) == (1, True)
    assert (job.run(lines, "--model", str(TINY)), [*job.rows()]) == (3, ["bad", "a", "c"])
    assert job.output.read_bytes().startswith(rows)


def test_damaged_lines_never_disturb_their_neighbours(tmp_path):
    rng, good = random.Random(0), json.dumps(LINES[0]).encode()
    damaged = []
    for _ in range(500):
        line = bytearray(json.dumps(openai_line(None, "/v1/completions", {"prompt": [1]})).encode())
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(line))
            line[at : at + rng.randint(0, 9)] = rng.choice(
                [b"[", b"{}", b"\0", b"\xff", b'"', b"1", b""]
            )
        damaged += [good, bytes(line)]
    (tmp_path / "in").write_bytes(b"\n".join(damaged))
    with open_input(tmp_path / "in") as lines:
        assert {lines[index].custom_id for index in range(0, 1000, 2)} == {"é0"}
        for index in range(1, 1000, 2):
            try:
                assert isinstance(lines[index].request()[1], dict)
            except ValueError as error:
                assert error.status == 400  # noqa: PT017


def test_decisions_and_a_trace(tmp_path, capsys):
    job = Job(tmp_path, capsys)
    lines = [openai_line("d", "/v1/systemone", decision_body("text")), {"questions": {"q": 1}}]
    flags = ["--model", str(TINY_D3), "--max-model-len", "1024", "--max-num-batched-tokens", "1024"]
    with few_programs():
        assert (
            job.run(jsonl(lines), *flags, "--max-num-seqs", "8", "--profile-dir", str(tmp_path))
            == 3
        )
    bodies = [row["response"]["body"] for _, row in sorted(job.rows().items())]
    assert (bodies[0]["model"], [*bodies[1]["detail"]]) == ("tiny-d3", ["invalid_questions"])
    assert len([*tmp_path.glob("plugins/profile/*/*.xplane.pb")]) == 1
