"""Seeded chains of pandas' operations, each run on a SharedFrame and on the DataFrame of the same rows."""

from __future__ import annotations

import random
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fastai_memsafe import SharedFrame

ROUTES = ("DataFrame", "CSV", "CSV with NA", "Parquet", "Arrow")

# {n} and {m} are columns of numbers, {t} one of text, {c} and {d} any. {new} is a new label and {k} a small number.
MASKS = """
    r[{n}] != {k}
    r[{n}] == {k}
    r[{n}] > {k}
    ~(r[{n}] <= {k})
    r[{n}] != r[{m}]
    ~r[{n}].between(1, {k})
    ~r[{n}].isin([0, {k}])
    (r[{n}] < {k}) | ~(r[{m}] >= 2)
    r[{n}] + r[{m}] != {k}
    r[{c}].notna()
    r[{c}].isna()
    r[{c}] != True
    ~r[{c}].duplicated()
    r[{t}] != 'cat'
    ~r[{t}].isin(['cat', ''])
    r[{t}].str.contains('a', na=False)
    r[{t}].str.len() != 3
    np.arange(len(r)) % 3 != 1
"""
STEPS = """
    r[{mask}]
    r[{mask}]
    r[{mask}]
    r.loc[{mask}]
    r.loc[{mask}, [{c}, {d}]]
    r.loc[{k}:{k} + 25]
    r.loc[list(r.index[::-2])]
    r.loc[:, {c}:]
    r.iloc[::-1]
    r.iloc[{k}::2]
    r.iloc[[-1, 0, 0]]
    r.iloc[:, 1:]
    r[{k}:-1]
    r.head(-{k})
    r[[{c}, {d}]]
    r.drop(columns={c})
    r.rename(columns={{{c}: {new}}})
    r.rename(columns={{{c}: {d}, {d}: {c}}})
    r.rename(str.upper, axis=1)
    r.dropna()
    r.dropna(subset={c})
    r.dropna(subset=[{c}, {d}], how='all', ignore_index=True)
    r.dropna(thresh={k} + 4)
    r.dropna(axis=1, thresh=len(r) - {k})
    r.sort_values({c})
    r.sort_values({c}, ascending=False, kind='stable', ignore_index=True)
    r.sort_values([{c}, {d}], ascending=[False, True], na_position='first')
    r.sort_values({n}, key=abs)
    r.assign(**{{{new}: {k}}})
    r.assign(**{{{new}: {mask}}})
    r.assign(**{{{n}: r[{n}].fillna(0.5)}})
    r.assign(**{{{new}: r[{c}].iloc[::2]}})
    r.assign(**{{{new}: np.where(r[{n}] > {k}, 'high', 'low')}})
    r.assign(**{{{new}: lambda df: df[{n}] - df[{n}].mean()}})
    r.assign(**{{{new}: lambda df: df[{n}] // df[{m}]}})
    r.assign(**{{{new}: lambda df: df[{n}].astype(str)}})
    r.assign(**{{{new}: lambda df: df[{n}].rank() + df[{m}].shift().cumsum()}})
    r.assign(**{{{new}: lambda df: df.groupby({c})[{n}].transform('size')}})
    r.assign(**{{{new}: lambda df: df.groupby([{c}, {d}], dropna=False).cumcount()}})
    r.assign(**{{{new}: lambda df: df[[{n}, {m}]].sum(axis=1)}})
    r.assign(**{{{new}: lambda df: df[df[{n}] > {k}][{m}]}})
    r.assign(**{{{new}: lambda df: df.isna().sum(axis=1)}})
    r.assign(**{{{new}: lambda df: df.apply(lambda row: str(row[{t}]), axis=1)}})
    r.assign(**{{{t}: lambda df: df[{t}].fillna('none').str.upper()}})
    by_block(r, **{{{new}: lambda df: df[{n}] * 2 + df[{m}]}})
    by_block(r, **{{{new}: lambda df: df[{t}].str.len()}})
    concat([r, r[{mask}]])
    concat([r.drop(columns={c}), r.head({k})], ignore_index=True)
    concat([r[[{n}]], r[[{m}]].rename(columns={{{m}: {n}}})])
    through_parquet(r)
    through_parquet(r, index=False)
"""
ANSWERS = """
    r
    r
    r
    r[{c}]
    r[{c}].value_counts(dropna=False).to_dict()
    (r[{n}].sum(), r[{n}].mean(), r[{n}].nunique())
    r[{n}].to_numpy()
    r[[{n}, {m}]].to_numpy()
    r.to_numpy()
    np.array(r[[{c}, {d}]])
    (r.shape, list(r), list(r.index), {c} in r)
    list(r.iloc[{k}])
    r.iloc[{k}][{n}] != 1
    r.loc[r.index[{k}], {c}]
    r.loc[{mask}, {c}]
    r.iloc[{k}, -1]
    [tuple(row) for row in r.itertuples()]
    [(row.Index, row[1]) for row in r.itertuples()]
    [tuple(row) for row in r.itertuples(index=False)]
    [dtype.kind for dtype in r[[{n}, {m}]].dtypes]
    r[[{n}]] == {k}
    r.groupby({c})[{n}].sum()
    r.size
"""


def _table(chance: np.random.Generator, has_every_type: bool) -> pd.DataFrame:
    n = int(chance.integers(20, 50))

    def with_gaps(values: Any, dtype: Any = None) -> pd.Series:
        return pd.Series(values, dtype=dtype).mask(chance.random(n) < chance.choice([0, 0.2, 0.6]))

    columns = {
        "key": chance.integers(0, 6, n),
        "flag": with_gaps(chance.integers(0, 3, n), "Int64"),
        "size": with_gaps(chance.integers(-3, 9, n), "Int64"),
        "price": with_gaps(chance.normal(2, 3, n).round(1)),
        "word": with_gaps(chance.choice(["cat", "map", "eye", 'a "b", c', "\u0141\u00f3d\u017a"], n)),
        "is_ok": with_gaps(chance.random(n) < 0.5, "boolean"),
    }
    if has_every_type:
        columns["kind"] = with_gaps(chance.choice(["b", "a"], n), pd.CategoricalDtype(["b", "unused", "a"]))
        columns["when"] = with_gaps(pd.to_datetime(chance.integers(0, 9, n), unit="D"))
    return pd.DataFrame(columns)


def _both(route: str, chance: np.random.Generator, folder: Path) -> tuple[SharedFrame, pd.DataFrame]:
    df = _table(chance, has_every_type=route == "DataFrame")
    if route == "DataFrame":
        df = df.iloc[chance.permutation(len(df))] if chance.random() < 0.5 else df
        return SharedFrame(df), df
    if route.startswith("CSV"):
        if route == "CSV with NA":  # As R writes it. Among text, NA is one of the deliberate differences.
            df = df.astype(object).fillna({label: "NA" for label in df if label != "word"})
        df.to_csv(folder / "rows.csv", index=False)
        return SharedFrame.from_files(folder / "rows.csv"), pd.read_csv(folder / "rows.csv")
    table = pa.Table.from_pandas(df)
    if chance.random() < 0.5:  # Without pandas' note, as other programs write it
        table = table.replace_schema_metadata()
    if route == "Arrow":
        return SharedFrame(table), table.to_pandas()
    pq.write_table(table, folder / "rows.parquet")
    return SharedFrame.from_files(folder / "rows.parquet"), pd.read_parquet(folder / "rows.parquet")


def _line(lines: str, df: pd.DataFrame, chance: random.Random, step: int) -> str:
    def two(labels: list[str]) -> list[str]:
        return [repr(label) for label in chance.sample(labels * (1 if len(labels) > 1 else 2) or ["absent"] * 2, 2)]

    numbers = [label for label in df if df[label].dtype.kind in "if"]
    texts = [label for label in df if pd.api.types.infer_dtype(df[label]) == "string"]
    (n, m), (c, d), (t, _) = two(numbers), two(list(df)), two(texts)
    words = {"n": n, "m": m, "c": c, "d": d, "t": t, "new": repr(f"new{step}"), "k": chance.randrange(1, 4)}
    mask, line = (chance.choice(each.strip().splitlines()).strip() for each in (MASKS, lines))
    return line.format(mask=mask.format(**words), **words)


def _evaluate(line: str, rows: Any, folder: Path) -> Any:
    is_ours = isinstance(rows, SharedFrame)

    def through_parquet(rows: Any, **options: Any) -> Any:
        rows.to_parquet(folder / "step.parquet", **options)
        df = pd.read_parquet(folder / "step.parquet")
        return SharedFrame(df) if is_ours else df

    names = {
        "concat": SharedFrame.concat if is_ours else pd.concat,
        "by_block": SharedFrame.assign_by_block if is_ours else pd.DataFrame.assign,
    }
    return eval(line, {"r": rows, "np": np, "through_parquet": through_parquet, **names})


def _plain(answer: Any) -> Any:
    """Labels and values in lists. Every kind of missing value is None."""
    if isinstance(answer, SharedFrame):
        answer = answer.to_pandas()
    if isinstance(answer, pd.DataFrame):
        return [_plain(answer.index), [[label, _plain(column.array)] for label, column in answer.items()]]
    if isinstance(answer, pd.Series):
        return [answer.name, _plain(answer.index), _plain(answer.array)]
    if isinstance(answer, dict):
        return {_plain(key): _plain(value) for key, value in answer.items()}
    if pd.api.types.is_list_like(answer):
        return [_plain(part) for part in answer]
    return None if pd.isna(answer) else answer


class Outcome(NamedTuple):
    verdict: str  # "same", "refused" or "different"
    steps: int  # How many gave pandas' answer
    story: str  # The lines, to repeat them


def run_chain(seed: int, folder: Path, route: str | None = None) -> Outcome:
    """One to six steps and a question. A line that pandas itself refuses is passed over."""
    chance, route = random.Random(seed), route or ROUTES[seed % len(ROUTES)]
    story, done = [f"seed {seed}, from {route}"], 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        frame, df = _both(route, np.random.default_rng(seed), folder)
        for step, lines in enumerate([STEPS] * chance.randrange(1, 7) + [ANSWERS]):
            line = _line(lines, df, chance, step)
            try:
                theirs = _evaluate(line, df, folder)
            except Exception:
                continue
            story.append(line)
            try:
                ours = _evaluate(line, frame, folder)
            except Exception as error:
                return Outcome("refused", done, "\n".join([*story, repr(error)]))
            if _plain(ours) != _plain(theirs):
                return Outcome("different", done, "\n".join([*story, f"ours: {ours}", f"pandas: {theirs}"]))
            frame, df, done = ours, theirs, done + 1
    return Outcome("same", done, "\n".join(story))
