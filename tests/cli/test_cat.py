"""`cat --decode`, choosing samples, showing bytes, and what `inspect` says of masks and ids."""

import base64
import io
import json
import os
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import shardfmt
from shardfmt.cli import main
from tests.converters.chat_styles import small_tokenizer
from tests.converters.test_real_templates import FOLDER as TEMPLATES
from tests.support import write, write_jsonl


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["shardfmt", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        output = capsys.readouterr()
        assert bool(ended.value.code) == fails, output.err
        return output.err if fails else output.out

    return run


def chats(folder, *pairs, tokenizer="bytes", **options):
    turns = (
        [{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in pairs
    )
    source = write_jsonl(folder / "chats.jsonl", [{"messages": each} for each in turns])
    options = {"chat_field": "messages", "chat_template": "chatml", "workers": 1} | options
    return shardfmt.convert(source, folder / "out", tokenizer=tokenizer, **options)


def test_decoding_marks_the_trained_tokens_and_keeps_users_text_as_text(tmp_path, run):
    data = chats(tmp_path, ("\x1b[2J \u27e6{}\u27e7", "Caf\u00e9"))
    assert run("cat", tmp_path / "out", "--decode") == (
        f"--- Sample 0, id {data[0]['__id__']}: 79 tokens, 15 trained\n"
        "<|im_start|>user\n\\u001b[2J \\u27e6{}\\u27e7<|im_end|>\n"
        "<|im_start|>assistant\n\u27e6Caf\u00e9<|im_end|>\u27e7\n\n"
    )


def test_decoding_checks_the_tokeniser_and_keeps_spaces(tmp_path, run, monkeypatch):
    for kind in ("prefixed", "byte-level"):
        small_tokenizer(kind).save(str(tmp_path / f"{kind}.json"))
    right = tmp_path / "prefixed.json"
    chats(tmp_path, ("Hi", " the end"), tokenizer=right, eos_token="<|im_end|>")
    marked = "assistant\n\u27e6 the end<|im_end|>\u27e7"
    assert marked in run("cat", tmp_path / "out", "--tokenizer", right)
    wrong = run("cat", tmp_path / "out", "--tokenizer", tmp_path / "byte-level.json", fails=True)
    assert "has another vocabulary than the prefixed.json" in wrong
    monkeypatch.chdir(tmp_path)
    assert marked in run("cat", "out", "--decode")
    monkeypatch.setitem(sys.modules, "transformers", None)
    os.remove(right)
    assert "Pass --tokenizer" in run("cat", "out", "--decode", fails=True)


def test_tokens_from_elsewhere_are_decoded_with_their_labels(tmp_path, run):
    write(tmp_path, [{"input_ids": [97, 98, 256], "labels": [-100, 98, 256]}, {"input_ids": [300]}])
    assert "names no tokeniser" in run("cat", tmp_path, "--decode", fails=True)
    assert run("cat", tmp_path, "--tokenizer=bytes", "-n1").endswith("\na\u27e6b<eos>\u27e7\n")
    assert "no token 300" in run("cat", tmp_path, "--tokenizer=bytes", "--index=1", fails=True)


def picture(kind):
    file, noise = io.BytesIO(), np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8)
    Image.fromarray(noise).save(file, kind)
    return file.getvalue()


def clip():
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(1956))
    return file.getvalue()


def test_large_bytes_are_abbreviated_on_a_terminal_and_whole_in_a_pipe(tmp_path, run, monkeypatch):
    record = {"short": b"abc", "clips": [{"bytes": clip()}], "other": bytes(133_000)}
    write(tmp_path, [record])
    piped = json.loads(run("cat", tmp_path))
    assert base64.b64decode(piped["clips"][0]["bytes"]) == clip()
    assert base64.b64decode(piped["other"]) == record["other"]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert json.loads(run("cat", tmp_path)) == {
        "short": "YWJj",
        "clips": [{"bytes": "<wav, 2.0 kB>"}],
        "other": "<binary, 133.0 kB>",
    }


def test_bytes_are_saved_under_names_that_hold_no_text_of_the_sample(tmp_path, run):
    values = [picture("JPEG"), picture("PNG"), clip(), b"MZ" + bytes(200), b"<html>", b""]
    files = [{"bytes": each, "path": "../../mine.exe"} for each in values]
    write(tmp_path / "data", [{"../up": None}, {"../up": files}])
    folder = tmp_path / "new/files"
    shown = run("cat", tmp_path / "data", "--save", folder)
    assert run("cat", tmp_path / "data", "--save", folder) == shown
    paths = [Path(each["bytes"]) for each in json.loads(shown.splitlines()[1])["../up"]]
    assert [path.read_bytes() for path in paths] == values
    assert [path.suffix for path in paths] == [".jpg", ".png", ".wav", ".bin", ".bin", ".bin"]
    assert {path.name[:2] for path in paths} == {"1-"}
    assert set((tmp_path / "new").rglob("*")) == {folder, *paths}
    assert {path.name for path in tmp_path.iterdir()} == {"data", "new"}
    assert str(paths[0]) in run("cat", tmp_path / "data", "--save", paths[0], fails=True)


def test_a_decoded_chat_is_followed_by_its_images(tmp_path, run, monkeypatch):
    image = {"type": "image", "base64": base64.b64encode(picture("PNG")).decode()}
    template = TEMPLATES / "qwen2_5_vl.jinja"
    chats(tmp_path, ([image, {"type": "text", "text": "What?"}], "Noise"), chat_template=template)
    assert "images" not in run("cat", tmp_path / "out", "--decode")
    shown = run("cat", tmp_path / "out", "--decode", "--save", tmp_path / "files")
    [path] = (tmp_path / "files").iterdir()
    assert path.read_bytes() == picture("PNG")
    assert shown.endswith(f'\n-- "images": [{{"bytes": "{path}", "path": null}}]\n')
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert '-- "images": [{"bytes": "<png, 1.3 kB>"' in run("cat", tmp_path / "out", "--decode")


def test_samples_are_chosen_by_position_and_by_id(tmp_path, run):
    data = write(tmp_path, [{"n": n} for n in range(5)])
    shown = run("cat", tmp_path, "--index=3", "--index=-1", "--id", data[1]["__id__"])
    assert shown == '{"n": 3}\n{"n": 4}\n{"n": 1}\n'
    for option, message in [
        ("--index=5", "There is no sample 5"),
        ("--id=" + "0" * 32, "No sample has the id"),
        ("--id=3", "An id is 32 hex digits"),
        ("--decode", "has no tokens"),
    ]:
        assert message in run("cat", tmp_path, option, fails=True)


def test_inspect_counts_duplicates_on_request(tmp_path, run):
    write(tmp_path / "some", [{"n": n} for n in (1, 2, 1, 3, 1, 2)])
    assert "duplicates" not in json.loads(run("inspect", tmp_path / "some", "--json"))
    facts = json.loads(run("inspect", tmp_path / "some", "--json", "--duplicates"))
    assert facts["duplicates"] == {"samples": 3, "ids": 2}
    assert "3 samples, repeating 2 ids" in run("inspect", tmp_path / "some", "--duplicates")
    write(tmp_path / "empty", [])
    assert "Duplicates   none" in run("inspect", tmp_path / "empty", "--duplicates")


@pytest.mark.parametrize(("count", "exact"), [(3, True), (40, False)])
def test_inspect_shows_the_share_of_trained_tokens(tmp_path, run, count, exact):
    data = chats(tmp_path, *[(f"{n:0100}", "x" * 900) for n in range(count)], shard_size=4096)
    share = np.concatenate([sample["__loss_mask__"] for sample in data]).mean()
    facts = json.loads(run("inspect", tmp_path / "out", "--json"))
    assert facts["trained"] == {"share": pytest.approx(share), "exact": exact}
    assert list(facts["lengths"]) == ["input_ids"]
    assert f"{'' if exact else 'about '}{share:.1%}" in run("inspect", tmp_path / "out")
