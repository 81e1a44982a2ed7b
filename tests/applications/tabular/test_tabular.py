"""Tabular and collaborative filtering loaders, against fastai's own."""

import io
import pickle
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai import collab
from fastai.tabular import all as fa
from tabular_data import (
    adult_loaders,
    adults,
    assert_same_as_stock,
    assert_same_batches,
    quietly,
    ratings,
    settings,
    whole,
)

from fastai_memsafe import SafeCollabDataLoaders, SafeTabularDataLoaders, SharedFrame
from fastai_memsafe.applications.tabular import columns, csv_files, statistics

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning", "error::RuntimeWarning")
VALID = list(range(190, 150, -1))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(columns, "_MOST_BLOCK_ROWS", 37)
    monkeypatch.setattr(statistics, "_BLOCK", 29)
    monkeypatch.setattr(statistics, "_MOST_COUNTED", 16)


def stock_loaders(df, **changes):
    with quietly():
        return fa.TabularDataLoaders.from_df(df, **settings(**changes))


def random_table(chance, n):
    def pick(*values):  # The later values are rare, so some fall in the validation rows alone.
        return pd.Series([values[place] for place in np.minimum(chance.geometric(0.6, n), len(values)) - 1])

    def holed(values):
        return pd.Series(values).mask((chance.random(n) < 0.15) | (np.arange(n) == 0))

    words = ["b", "a", "", "é", "Z", "10", "9", "rare"]
    categorical = {
        "text": pick(*words),
        "objects with holes": holed(pick(*words).astype(object)),
        "mixed": pick("b", 1, "a", 2.5, 7).astype(object),
        "categorical": holed(pick(*words)).astype(pd.CategoricalDtype(["unused", *words])),
        "ordered numbers": pick(5, 3, 9).astype(pd.CategoricalDtype([9, 5, 4, 3], ordered=True)),
        "small": pick(3, -1, 0, 100, 7, 8, 9),
        "ids": pd.Series(chance.integers(0, 2**40, n)),
        "unsigned": pick(3, 1, 0, 200, 7).astype(np.uint8),
        "floats with holes": holed(pick(0.1, 2.0, -3.3, 1e10, 5.0, 6.0)),
        "flags": pick(True, False),
        "dates": holed(pd.to_datetime(pick("2020-01-02", "2019-05-06", "2021-01-01", "1999-01-01"))),
    }
    continuous = {
        "float64": holed(chance.normal(5, 30, n)),
        "float32": holed(chance.exponential(2, n).astype(np.float32)),
        "repeats": holed(np.where(np.arange(n) % 2, -0.5, chance.integers(-9, 9, n))),
        "full": pd.Series(chance.normal(0, 1e6, n)),
        "int8": pd.Series(chance.integers(-100, 100, n)),
        "int64": pd.Series(chance.integers(0, 2**40, n)),
        "bool": pd.Series(chance.random(n) < 0.5),
        "constant": pd.Series([2.0] * n),
    }
    cycle = np.arange(n) % 3
    targets = {"word": np.array(["no", "yes", "maybe"])[cycle], "level": cycle * 200, "yes": cycle == 0}
    targets.update({"no": cycle != 0, "price": chance.random(n), "stars": cycle})
    df = pd.DataFrame({**categorical, **continuous, **targets})
    return df.set_axis(chance.permutation(n) * 2), list(categorical), list(continuous)


TARGETS = [
    lambda: {"y_names": "word"},
    lambda: {"y_names": "price"},
    lambda: {"y_names": "level", "y_block": fa.CategoryBlock},
    lambda: {"y_names": ["price", "level"]},
    lambda: {"y_names": "yes"},
    lambda: {"y_names": ["stars"]},
    lambda: {"y_names": ["yes", "no"], "y_block": fa.MultiCategoryBlock(encoded=True, vocab=["yes", "no"])},
    lambda: {"y_names": "stars", "y_block": fa.CategoryBlock(vocab=[2, 0, 1, 5])},
    lambda: {"y_names": None},
]


def mean_of(column, fill):
    return column.astype(float).mean().round(2)


@pytest.mark.parametrize("seed", range(18))
def test_any_table_gives_what_fastai_gives(seed, small_blocks):
    chance = np.random.default_rng(seed)
    n = int(chance.integers(40, 120))
    df, cats, conts = random_table(chance, n)
    cats = chance.permutation(cats)[: 0 if seed == 1 else 5].tolist()
    # fastai cannot make a tensor of columns that stand in reverse order.
    conts = [conts[place] for place in np.sort(chance.permutation(len(conts))[: 0 if seed == 2 else 4])]
    valid_idx = (chance.permutation(n - 3)[: n // 4] + 3).tolist()
    strategy = chance.choice([fa.FillStrategy.median] * 2 + [fa.FillStrategy.constant, mean_of, fa.FillStrategy.mode])
    if strategy is fa.FillStrategy.mode:  # Among equally common values, pandas 2 picks by an unstable sort.
        conts = [label for label in conts if not label.startswith(("float", "repeats"))]
        conts.insert(0, "repeats")

    def arguments():
        procs = [fa.Categorify, fa.FillMissing(strategy, add_col=seed % 5 > 0), fa.Normalize][: 2 if seed == 3 else 3]
        names = {"cat_names": list(cats), "cont_names": list(conts), **TARGETS[seed % len(TARGETS)]()}
        return {"procs": procs, **names, "valid_idx": valid_idx, "bs": 8}

    if "bool" in conts and seed == 3:  # fastai makes no tensor of booleans beside floats.
        conts.remove("bool")
    before, given = df.copy(), arguments()
    ours = SafeTabularDataLoaders.from_df(SharedFrame(df) if seed % 2 else df, **given)
    assert df.equals(before) and given["cat_names"] == cats
    stock = stock_loaders(df, **arguments())
    assert_same_as_stock(ours, stock)
    test_rows = df.iloc[valid_idx]
    expected = whole(stock.valid)
    for our, their in zip(whole(ours.test_dl(test_rows)), expected, strict=True):
        torch.testing.assert_close(our, their.to(our.dtype), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_medians_and_modes_are_exact(dtype, small_blocks):
    chance = np.random.default_rng(0)
    specials = np.array([np.nan, np.nan, -0.0, 0.0, np.inf, -np.inf, 1e-40, -1e-40, 1e30])
    for n in (1, 2, 3, 30, 58, 101):
        for values in (chance.normal(0, 9, n), chance.integers(-20, 20, n), np.append(1, chance.choice(specials, n))):
            column = pd.Series(values.astype(dtype))
            assert statistics.median(column.to_numpy()) == column.median()
            counts = column.map(column.value_counts())
            assert statistics.mode(column.to_numpy()) == column[counts.idxmax()]


def test_medians_and_modes_take_bounded_ram(monkeypatch):
    monkeypatch.setattr(statistics, "_BLOCK", 10_000)
    monkeypatch.setattr(statistics, "_MOST_COUNTED", 20_000)
    values = np.random.default_rng(0).random(1_000_000)
    values[::3] = np.round(values[::3], 5)
    few = values[:200_000]
    tracemalloc.start()
    found = statistics.median(values), statistics.mode(few)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes * 0.75
    assert found[0] == np.median(values) and (few == found[1]).sum() == pd.Series(few).value_counts().max()


def shown(monkeypatch, show):
    """The table that `show` displays."""
    tables = []
    for module in ("core", "learner"):
        monkeypatch.setattr(f"fastai.tabular.{module}.display_df", tables.append)
    with quietly():
        show()
    return tables[0].reset_index(drop=True)


def trained(make_learner, dls):
    fa.set_seed(0)
    learn = make_learner(dls)
    with quietly(), learn.no_bar():
        learn.fit_one_cycle(1, 5e-3)
    return learn


def assert_same_tables(ours, theirs):
    pd.testing.assert_frame_equal(ours, theirs, check_dtype=False, rtol=1e-3, atol=1e-3)


def test_the_tabular_tutorial(monkeypatch):
    adults().to_csv("adult.csv", index=False)
    Path("adult.csv").write_text(Path("adult.csv").read_text().replace(",Private", ", Private"))
    with quietly():
        stock = fa.TabularDataLoaders.from_csv("adult.csv", **settings(valid_idx=VALID, shuffle=False))
    ours = SafeTabularDataLoaders.from_csv("adult.csv", **settings(valid_idx=VALID, shuffle=False))
    assert_same_as_stock(ours, stock)
    assert isinstance(ours, fa.TabularDataLoaders) and fa.get_emb_sz(ours.train_ds) == fa.get_emb_sz(stock.train_ds)
    test_df = adults().drop(columns="salary").assign(workclass=["Private", "Never seen"] * 100)
    assert_same_batches(ours.test_dl(test_df), quietly()(stock.test_dl)(test_df))

    def results(dls):
        learn = trained(lambda dls: fa.tabular_learner(dls, layers=[8], metrics=fa.accuracy), dls)
        with quietly():
            row, label, scores = learn.predict(adults().iloc[0])
            predictions, _ = learn.get_preds(dl=dls.test_dl(test_df))
        shows = [dls.show_batch, lambda: learn.show_results(shuffle=False), row.show, dls.train_ds.show]
        tables = [shown(monkeypatch, show) for show in shows] + [dls.valid_ds.xs, dls.train_ds.ys]
        tables.append(dls.train_ds.decode_row(dls.train_ds.xs.iloc[0]).to_frame().T.infer_objects())
        return tables, (label, scores, predictions, torch.tensor(list(learn.final_record)))

    (our_tables, our_tensors), (their_tables, their_tensors) = results(ours), results(stock)
    torch.testing.assert_close(our_tensors, their_tensors, rtol=1e-3, atol=1e-3)
    for our, their in zip(our_tables, their_tables, strict=True):
        assert_same_tables(our, their)


@pytest.mark.parametrize("use_nn", [False, True])
def test_the_collaborative_filtering_tutorial(use_nn, monkeypatch):
    ratings().to_csv("ratings.csv", index=False)
    arguments = {"item_name": "title", "bs": 16, "seed": 42, "shuffle": False}
    with quietly():
        stock = collab.CollabDataLoaders.from_df(ratings(), **arguments)
    make = SafeCollabDataLoaders.from_csv if use_nn else SafeCollabDataLoaders.from_df
    ours = make("ratings.csv" if use_nn else ratings(), **arguments)
    assert_same_as_stock(ours, stock)

    def results(dls):
        learn = trained(lambda dls: collab.collab_learner(dls, 4, use_nn, y_range=(0, 5.5)), dls)
        with quietly():
            tensors = [learn.get_preds(dl=dls.test_dl(ratings()[["user", "title"]]))[0]]
        if not use_nn:
            tensors += [learn.model.bias(["Film 1", "Film 2"]), learn.model.weight(["Film 1"])]
        return shown(monkeypatch, lambda: learn.show_results(shuffle=False)), tensors

    (our_table, our_tensors), (their_table, their_tensors) = results(ours), results(stock)
    torch.testing.assert_close(our_tensors, their_tensors, rtol=0, atol=0)
    assert_same_tables(our_table, their_table)


def test_a_split_without_a_seed_is_the_same_in_every_run_and_has_stocks_classes():
    draws = []
    for seed in (0, 1, 0):
        torch.manual_seed(2**40 + seed)  # As large as the seed of a run that sets none
        draws.append(adult_loaders())
    first, second, first_again = (list(dls.valid.items.index) for dls in draws)
    assert first == second == first_again and len(first) == 40 and first != sorted(first)
    assert sorted([*second, *draws[1].train.items.index]) == list(range(200))
    assert list(draws[0].classes["zone"]) == list(draws[1].classes["zone"])
    stock = stock_loaders(adults(), valid_idx=second)
    assert list(draws[1].classes["zone"]) == list(stock.classes["zone"]) and draws[1].na_dict == stock.na_dict
    assert set(adults()["zone"]) - set(stock.classes["zone"])  # Rare values are held out like any other.
    assert_same_batches(draws[1].valid, stock.valid)


def test_labels_go_by_the_vocabulary_and_test_rows_by_the_classes():
    # fastai takes a text column's own codes, which stand for other values here.
    df = adults()
    dls = adult_loaders(df, y_block=fa.CategoryBlock(vocab=[">=50k", "<50k"], sort=False), valid_idx=VALID)
    assert [dls.vocab[code] for code in dls.train_ds.y] == list(dls.train.items["salary"])
    rows = df[df["workclass"] == "State-gov"].astype({"workclass": "category"})
    assert set(dls.test_dl(rows).dataset.cats["workclass"]) == {dls.classes["workclass"].o2i["State-gov"]}


def test_folds_that_are_given_the_same_procs_keep_their_own_figures():
    procs = [fa.Categorify(), fa.FillMissing(), fa.Normalize()]
    folds = [adult_loaders(procs=procs, seed=seed) for seed in (0, 1)]
    assert procs[2].means == folds[0].means != folds[1].means
    assert_same_batches(folds[0].test_dl(folds[0].valid.items), adult_loaders(seed=0).valid)


def test_nullable_columns_and_files():
    df = adults().assign(children=np.where(np.arange(200) % 7, np.arange(200) % 4, np.nan))
    names = {"cat_names": ["workclass", "zone"], "cont_names": ["age", "children"], "valid_idx": VALID}
    stock = stock_loaders(df, **{**names, "cat_names": ["workclass", "zone"]})
    df.convert_dtypes().to_parquet("adults.parquet")
    for rows in (
        df.convert_dtypes(),
        df.convert_dtypes(dtype_backend="pyarrow"),
        SharedFrame.from_files("adults.parquet"),
    ):
        assert_same_as_stock(adult_loaders(rows, **names), stock)


def test_from_csv_reads_what_pandas_reads():
    late = {"text": "x", "float": "0.5", "hole": "NA", "flag": "", "big": str(2**63), "empty": "7", "words": "n/a"}
    early = {"text": "007", "float": "1", "hole": "2", "flag": "True", "big": "3", "empty": "", "words": '"a,\nb"'}
    lines = [early, *[early.values()] * 60_000, late.values()]
    text = "\ufeff" + "\r\n".join(", ".join(line) for line in lines)
    expected = pd.read_csv(io.BytesIO(text.encode()), skipinitialspace=True, low_memory=False)
    found = csv_files.read_csv(io.BytesIO(text.encode()), skipinitialspace=True).to_pandas()
    for label, values in expected.items():
        assert found[label].dropna().tolist() == values.dropna().tolist()
        assert found[label].isna().tolist() == values.isna().tolist()


def test_from_csv_points_to_from_files():
    Path("rows.csv").write_bytes(b"a;b\n1;2\n")
    with pytest.raises(ValueError, match=r"rows\.csv is not .* SharedFrame\.from_files"):
        SafeTabularDataLoaders.from_csv("rows.csv", y_names="b")
    assert list(SharedFrame.from_files("rows.csv")) == ["a", "b"]


class AddLog(fa.TabularProc):
    order = -1

    def encodes(self, to):
        to["log"] = np.log(to["fnlwgt"].astype(float)) + to["education-num"]
        if "log" not in to.cont_names:
            to.cont_names.append("log")


class Clip(fa.TabularProc):
    order = 100

    def encodes(self, to):
        to.conts = to.conts.clip(-1, 1)


def test_procs_of_the_users_own(small_blocks):
    procs = [fa.Categorify, fa.FillMissing, fa.Normalize, AddLog, Clip]
    ours, stock = adult_loaders(procs=procs, valid_idx=VALID), stock_loaders(adults(), procs=procs, valid_idx=VALID)
    assert "log_na" in ours.cat_names
    assert_same_as_stock(ours, stock)
    exported = pickle.loads(pickle.dumps(ours.new_empty()))
    assert_same_batches(exported.test_dl(adults()), quietly()(stock.test_dl)(adults()))


class Learns(fa.TabularProc):
    def setups(self, to):
        self.top = to.conts.max()


class Centres(fa.TabularProc):
    def encodes(self, to):
        to.conts = to.conts - to.conts.mean()


class MakesCategories(fa.TabularProc):
    def encodes(self, to):
        to["zone"] = to["zone"].astype("category")


class Drops(fa.TabularProc):
    def encodes(self, to):
        to.items = to.items.dropna()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"procs": [Learns]}, "Learns is not supported: it learns from the whole table"),
        ({"procs": [Centres]}, "Centres is not supported: .* depends on the other rows"),
        ({"procs": [MakesCategories]}, "MakesCategories is not supported: it takes the categories of 'zone'"),
        ({"procs": [Drops]}, "Drops is not supported: it adds, drops"),
        ({"procs": [mean_of]}, "mean_of is not supported"),
        ({"y_block": fa.MultiCategoryBlock}, "MultiCategorize is not supported"),
        ({"procs": []}, "'workclass' is in cat_names .* Add Categorify"),
        ({"cat_names": ["zone"], "cont_names": None}, "'workclass' must hold numbers"),
        ({"cat_names": ["zome"]}, "no column 'zome'"),
        ({"cont_names": ["agee"], "procs": [fa.Categorify]}, "no column 'agee'"),
        ({"cat_names": ["age"]}, "'age' is in cat_names, and in cont_names"),
        ({"y_names": "salry"}, "'salry'"),
        ({"cat_names": [], "cont_names": []}, "no column to learn from"),
        ({"valid_idx": range(200)}, "none to train on"),
        ({"valid_idx": [200]}, "out of bounds"),
        ({"valid_idx": adults()["education-num"].isna()}, "'education-num' has a missing value outside the training"),
        ({"valid_idx": adults()["education-num"].notna()}, "'education-num' has no value in the training rows"),
        ({"dl_type": fa.TabWeightedDL}, "TabWeightedDL is not supported"),
        ({"valid_pct": 0.3}, "no argument valid_pct"),
    ],
)
def test_what_cannot_work_is_refused_by_name(changes, message):
    with pytest.raises((TypeError, ValueError, KeyError, IndexError), match=message):
        adult_loaders(**changes)


def test_test_rows_that_do_not_fit_are_named():
    dls, df = adult_loaders(seed=0), adults()
    with pytest.raises(KeyError, match="no column 'age'"):
        dls.test_dl(df.drop(columns="age"))
    with pytest.raises(ValueError, match="'age' has a missing value"):
        dls.test_dl(df.assign(age=np.nan))
    with pytest.raises(KeyError, match="with_labels=True needs"):
        dls.test_dl(df.drop(columns="salary"), with_labels=True)
    for column, value in (("zone", "north"), ("workclass", 3)):
        with pytest.raises(TypeError, match=f"'{column}' holds values such as {value!r}.*none of them can match"):
            dls.test_dl(df.assign(**{column: value}))
    for unknown in ("999", "NA", None):
        assert not dls.test_dl(df.assign(zone=unknown)).dataset.cats["zone"].any()
    df = df.assign(salary=df["salary"].mask(df.index == 7, "rich"))
    with pytest.raises(ValueError, match="'salary' holds rich in row 7, which is not among its classes"):
        dls.test_dl(df)
    assert len(dls.test_dl(df, with_labels=False).one_batch()) == 2
    assert_same_batches(dls.test_dl(pd.concat([dls.valid_ds.xs, dls.valid_ds.ys], axis=1), process=False), dls.valid)


def test_an_odd_code_in_a_late_block_is_unknown(small_blocks):
    rows = adults(38).assign(zone=["1"] * 37 + ["A7"])
    assert adult_loaders(seed=0).test_dl(rows).dataset.cats["zone"].tolist() == [1] * 37 + [0]


def test_a_label_that_training_lacks_is_refused_unless_its_row_is_in_no_split():
    df = adults().assign(salary=lambda df: df["salary"].mask(df.index == 160, "rich"))
    with pytest.raises(ValueError, match=r"'salary' holds rich in row 160.*CategoryBlock\(vocab="):
        adult_loaders(df, valid_idx=VALID)
    assert adult_loaders(df, valid_idx=VALID, y_block=fa.CategoryBlock(vocab=df["salary"].unique())).c == 3
    assert adult_loaders(df, splitter=lambda rows: (list(range(120)), list(range(120, 150)))).c == 2


def test_workers_epoch_size_and_item_hooks_give_the_same_batches():
    def epochs(**changes):
        dls = adult_loaders(seed=0, epoch_size=80, **changes)
        assert (len(dls.train), len(dls.valid)) == (5, 3)
        return [torch.cat(parts) for parts in zip(*dls.train, *dls.train, strict=True)]

    seen = []
    plain = epochs()
    assert len(plain[1].unique(dim=0)) == 160
    torch.testing.assert_close(epochs(num_workers=2), plain, rtol=0, atol=0)
    torch.testing.assert_close(epochs(before_batch=lambda rows: seen.append(1) or rows), plain, rtol=0, atol=0)
    assert len(seen) >= 10


def test_set_up_keeps_nothing_for_each_row():
    def kept(n):
        rows = SharedFrame(adults(1000).sample(n, replace=True, random_state=0).reset_index(drop=True))
        tracemalloc.start()
        dls = adult_loaders(rows)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size if len(dls.train) else None

    assert kept(300_000) - kept(100_000) < 200_000


def held_out(dls):
    return list(dls.valid.items.index)


@pytest.mark.parametrize("seed", [1, 2])
def test_set_seed_gives_the_split_that_fastai_draws(seed):
    def drawn(build):
        fa.set_seed(seed)
        with quietly():
            return build()

    assert_same_as_stock(drawn(adult_loaders), drawn(lambda: stock_loaders(adults())))
    ours, stock = (
        drawn(partial(kind.from_df, ratings())) for kind in (SafeCollabDataLoaders, collab.CollabDataLoaders)
    )
    assert held_out(ours) == held_out(stock)


def test_draws_after_one_seed_are_independent_even_where_every_user_is_rare():
    fa.set_seed(1)
    first, second = (set(held_out(SafeCollabDataLoaders.from_df(ratings()))) for _ in range(2))
    assert len(first) == len(second) == 60 and len(first & second) < 24


@pytest.mark.parametrize(
    "splitter",
    [fa.ColSplitter(), fa.RandomSplitter(0.3, seed=1), lambda rows: (list(range(120)), list(range(150, 200)))],
)
def test_a_splitter_chooses_the_rows(splitter):
    df = adults().assign(is_valid=lambda df: df["age"] > 70)
    given = settings()
    with quietly():
        table = fa.TabularPandas(df, splits=splitter(df), **{name: given[name] for name in given if name != "bs"})
        stock = table.dataloaders(bs=16)
    assert_same_as_stock(adult_loaders(SharedFrame(df), splitter=splitter), stock)
    collaborative = SafeCollabDataLoaders.from_df(df, user_name="zone", rating_name="fnlwgt", splitter=splitter)
    assert held_out(collaborative) == held_out(stock)
    with pytest.raises(TypeError, match="Pass one of them"):
        adult_loaders(splitter=splitter, valid_idx=[0])


@pytest.mark.parametrize(
    ("training", "test", "expected"),
    [
        (["02134", "10001", "A7"], ["10001", "", "99"], ["10001", "#na#", "#na#"]),
        (["007", "7", "08"], ["7", "8"], ["7", "08"]),
        (["1.50", "2", "x"], ["1.50", "2"], ["1.50", "2"]),
        (["true", "false", "maybe"], ["false", "true"], ["false", "true"]),
        (["10001", "7", "9"], ["A7", "10001", "07"], ["#na#", 10001, 7]),
        (["0.1", "2", "3"], ["0.1", "x", "2"], [np.float32(0.1), "#na#", 2]),
        (["True", "False"], ["1", "0", "2"], [True, False, "#na#"]),
        (["1", "0", "2"], ["True", "", "False"], [1, "#na#", 0]),
    ],
)
def test_the_codes_of_a_test_file_take_the_type_of_the_training_file(training, test, expected):
    def read(name, codes):
        Path(name).write_text("code,x,y\n" + "".join(f"{code},1,2\n" for code in codes))
        return SharedFrame.from_files(name)

    with quietly():  # The reader tells of a lone word among numbers.
        rows, test_rows = read("train.csv", training * 5), read("test.csv", test)
    dls = SafeTabularDataLoaders.from_df(
        rows, procs=[fa.Categorify], cat_names="code", y_names="y", valid_idx=[0], bs=4
    )
    assert [dls.classes["code"][code] for code in dls.test_dl(test_rows).dataset.cats["code"]] == expected


def test_a_test_column_of_nothing_but_na_is_filled():
    Path("train.csv").write_text("x,y\n" + "1,2\nNA,3\n5,4\n" * 4)
    Path("test.csv").write_text("id,x\n1,NA\n2,nan\n")
    options = {"procs": [fa.Categorify, fa.FillMissing, fa.Normalize], "y_names": "y", "valid_idx": [0], "bs": 4}
    dls = SafeTabularDataLoaders.from_df(SharedFrame.from_files("train.csv"), **options)
    ours, expected = (whole(dls.test_dl(read("test.csv"))) for read in (SharedFrame.from_files, pd.read_csv))
    assert all(map(torch.equal, ours, expected)) and ours[0].tolist() == [[2], [2]]


@pytest.mark.parametrize("procs", [[fa.Categorify, fa.FillMissing, fa.Normalize], [fa.Categorify, fa.FillMissing]])
@pytest.mark.parametrize(("row", "value"), [(3, np.inf), (150, -np.inf), (150, 1e300)])
def test_an_infinite_cell_is_named_with_a_fix_that_works(procs, row, value, small_blocks):
    df, options = adults().set_index("id"), {"procs": procs, "valid_idx": range(40)}
    df.loc[1000 + row, "education-num"] = value
    with pytest.raises(ValueError, match=f"'education-num' holds .* in row {1000 + row}") as refusal:
        adult_loaders(df, **options)
    dls = adult_loaders(eval(str(refusal.value).partition("to fill: ")[2], {"rows": SharedFrame(df)}), **options)
    assert np.isfinite(dls.train_ds.conts).all(axis=None) and np.isfinite(dls.valid_ds.conts).all(axis=None)
    with pytest.raises(ValueError, match="'education-num' holds"):
        dls.test_dl(df)
    with pytest.raises(ValueError, match="'salary' holds inf"):
        adult_loaders(adults().assign(salary=np.inf))
