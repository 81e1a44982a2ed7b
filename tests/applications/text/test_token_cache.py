"""Tokens that are kept with a frame's cache: used again when they are sure to be the same, and never otherwise."""

import os
import re
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
from doodles import epoch_of
from fastai.text import all as text
from places import FORMATS
from texts import SPACES, queries

from fastai_memsafe import SharedFrame, safe_dataloaders
from fastai_memsafe.applications.text import token_store, tokens
from fastai_memsafe.applications.text.token_key import key_of
from fastai_memsafe.core.storage.store import Store


@pytest.fixture(autouse=True)
def written(monkeypatch):
    """The path of each store of tokens that is written. That of a temporary one is None."""
    paths = []

    def write_tokens(chunks, path, note):
        paths.append(path)
        return token_store.write_tokens(chunks, path, note)

    monkeypatch.setattr(tokens, "write_tokens", write_tokens)
    queries(40).to_csv("queries.csv", index=False)
    return paths


def cached_rows():
    return SharedFrame.from_files("queries.csv", cache="cache")


def token_files():
    return sorted(Path("cache").glob("tokens-*.frame"))


def start(rows=None, columns="text", is_lm=False, **options):
    """All that a run sees of its texts."""
    texts = text.TextBlock.from_df(columns, is_lm=is_lm, **{"tok": SPACES, "n_workers": 0, **options})
    getters = [text.ColReader("text")] if is_lm else [text.ColReader("text"), text.ColReader("category")]
    block = text.DataBlock(texts if is_lm else (texts, text.CategoryBlock), getters=getters)
    rows = cached_rows() if rows is None else rows
    dls = safe_dataloaders(block, rows, splitter=text.RandomSplitter(seed=0), bs=2, num_workers=0)
    return list(dls.numericalize.vocab), list(dls.train_ds.items["text"]), epoch_of(dls.valid)


def assert_as_without_a_cache(pick=lambda rows: rows, **options):
    assert start(pick(cached_rows()), **options) == start(pick(SharedFrame.from_files("queries.csv")), **options)


def test_a_second_start_tokenises_nothing_whatever_its_vocabulary(written):
    assert start() == start() and [path.name for path in written] == [path.name for path in token_files()]
    for options in ({"min_freq": 1}, {"vocab": ["xxunk", "xxpad", "w3"]}, {"is_lm": True}, {"backwards": True}):
        assert_as_without_a_cache(**options)
    assert written[1:] == [None] * 4


class Replaces:
    def __init__(self, old):
        self.old = old

    def __call__(self, one):
        return one.replace(self.old, "new")

    def identity(self):
        return {"old": self.old}


@pytest.mark.parametrize(
    "change",
    [
        {"tok": text.BaseTokenizer("1")},
        {"rules": []},
        {"rules": [*text.defaults.text_proc_rules[:-1], partial(text.lowercase, add_eos=True)]},
        {"rules": [Replaces("w12")]},
        {"mark_fields": True},
        {"columns": ["title", "text"]},
        {"pick": lambda rows: rows[::-1]},
        {"pick": lambda rows: rows[rows["id"] != 3]},
        {"pick": lambda rows: rows.assign(text=rows["text"].where(rows["id"] != 3, "w1"))},
        {"pick": lambda rows: rows.rename(columns={"text": "title", "title": "text"})},
    ],
)
def test_a_change_gives_its_own_tokens_which_are_kept_too(change, written):
    start()
    assert_as_without_a_cache(**change)
    assert_as_without_a_cache(**change)
    assert [path is None for path in written] == [False, False, True, True]


def test_a_changed_text_replaces_the_tokens():
    before, rows = start(), queries(40)
    rows.loc[3, "text"] += " w1"
    rows.to_csv("queries.csv", index=False)
    assert_as_without_a_cache()
    assert start() != before and len(token_files()) == 1


def test_a_rule_that_may_read_anything_runs_again(written):
    def censor(one):
        return one.replace(Path("word.txt").read_text(), "secret")

    for word in ("w12", "w11"):
        Path("word.txt").write_text(word)
        assert word not in start(rules=[censor], min_freq=1)[0]
    assert written == [None, None] and not token_files()


def test_an_identity_that_leaves_out_a_plain_change_is_not_believed(monkeypatch):
    monkeypatch.setattr(Replaces, "identity", lambda self: {"version": 1})
    start(rules=[Replaces("w1")])
    assert_as_without_a_cache(rules=[Replaces("w2")])


def test_the_key_follows_what_fastais_rules_go_by(monkeypatch):
    rules, keys = text.defaults.text_proc_rules, set()
    for name, value in (("BOS", "xxbos"), ("BOS", "start"), ("TK_REP", "again"), ("_re_spec", re.compile("(/)"))):
        monkeypatch.setattr(f"fastai.text.core.{name}", value)
        keys.add(key_of(SPACES, rules))
    assert len(keys - {None}) == 4 and key_of(SPACES, rules[::-1]) not in keys
    monkeypatch.setattr(text.BaseTokenizer, "__call__", lambda self, texts: map(list, texts))
    assert key_of(SPACES, rules) is None


@pytest.mark.slow
def test_the_key_follows_spacys_settings():
    pytest.importorskip("spacy")
    tok = text.WordTokenizer()
    nlp, keys = tok.pipe.__self__, [key_of(tok)]
    assert keys == [key_of(text.WordTokenizer())] != [None]
    nlp.tokenizer.add_special_case("topup", [{"ORTH": "top"}, {"ORTH": "up"}])
    keys.append(key_of(tok))
    for flags in (0, re.IGNORECASE):
        nlp.tokenizer.infix_finditer = re.compile("x", flags).finditer
        keys.append(key_of(tok))
    assert len(set(keys) - {None}) == 4
    nlp.add_pipe("sentencizer")
    assert key_of(tok) is None


def test_a_kill_while_the_tokens_are_written_is_harmless(monkeypatch):
    if (child := os.fork()) == 0:
        try:
            monkeypatch.setattr(token_store, "table_meta", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            start()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert list(Path("cache").glob(".tokens-*.partial"))
    assert_as_without_a_cache()
    assert not list(Path("cache").glob(".*.partial"))


def test_damaged_tokens_and_those_of_another_version_are_made_again(written, monkeypatch):
    expected, (file,) = start(), token_files()
    content = bytearray(file.read_bytes())
    content[Store.open(file).layout(token_store.Part.CODES)["buffers"][1][0]] ^= 1
    file.write_bytes(content)
    assert start() == expected and len(written) == 2
    monkeypatch.setattr("fastai_memsafe.applications.text.token_cache.TOKENS_VERSION", 2)
    assert start() == expected and len(written) == 3


def test_a_cache_too_large_to_check_at_once_is_checked_as_it_is_read(monkeypatch):
    monkeypatch.setattr("fastai_memsafe.core.reading.cache._VERIFIED_AT_ONCE", 0)
    assert start() == start()


def test_a_read_only_cache_serves_with_or_without_tokens(written, monkeypatch):
    def refuse(folder):
        raise PermissionError(13, "Permission denied")

    expected = start()
    monkeypatch.setattr("fastai_memsafe.core.reading.cache.scratch_file", refuse)
    assert start() == expected and len(written) == 1
    assert_as_without_a_cache(rules=[])
    assert written[1:] == [None, None]


def test_tokens_are_private_few_and_no_source_of_rows():
    Path("queries.csv").chmod(0o600)
    for count in range(34, 40):
        start(SharedFrame.from_files(".", cache="cache")[:count])
    assert [file.stat().st_mode & 0o077 for file in token_files()] == [0] * 4
    assert list(SharedFrame.from_archives(".")["name"]) == ["queries.csv"]


def test_tokens_of_version_1_are_read(written):
    Path("queries.csv").write_text("text,category\n" + "my card,a\nlost my pin,a\n" * 5)
    expected, (file,) = start(rules=[]), token_files()
    note = Store.open(file).meta["note"]
    shutil.copy(FORMATS / "tokens-v1.frame", file)
    sample = Store.open(file)
    sample.meta["note"] = note  # Its own names the versions of Python and fastai that wrote it.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "open", lambda path, real=Store.open: sample if path.name == file.name else real(path))
        assert start(rules=[]) == expected and len(written) == 1
