"""SQL conditions over the index columns."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import UsageError
from ...model.columns import Array
from ..index.schemas import DESCRIPTION, EPISODES

if TYPE_CHECKING:
    import duckdb

INDEX_COLUMNS = ("id", "dataset", *DESCRIPTION.names)
_NUMBER_TYPE = re.compile(r".*int|u?integer|float|double|decimal")


def index_columns(rows: pa.Table, names: Mapping[int, str] | str) -> pa.Table:
    """Ledger rows as users see them. `names` is their one dataset's name, or each name by id."""
    if isinstance(names, str):
        datasets = pa.repeat(names, len(rows))
    else:
        places = pc.index_in(rows["dataset"], pa.array(list(names), pa.int32()))
        datasets = pa.array(list(names.values()), pa.string()).take(places)
    described = {name: rows[name] for name in DESCRIPTION.names} | {"metadata": rows["metadata"].fill_null("{}")}
    return pa.table({"id": pc.binary_join_element_wise(datasets, rows["key"], "/"), "dataset": datasets, **described})


def connect(**settings: str | int | bool) -> duckdb.DuckDBPyConnection:
    """A DuckDB that sees only the tables registered with it: no files, network, extensions or Python variables."""
    import duckdb

    return duckdb.connect(
        config={
            "enable_external_access": False,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "threads": 1,
            **settings,
        }
    )


class Where:
    """A condition such as `success AND num_steps > 50`, checked when it is made.

    It may use the other tables of `connection`.
    """

    def __init__(self, sql: str, connection: duckdb.DuckDBPyConnection | None = None) -> None:
        if not isinstance(sql, str):
            raise UsageError(f"Expected a SQL condition as text, such as 'num_steps > 50'; found {sql!r:.80}.")
        self.sql = sql
        self._connection = connection or connect()
        self.test(index_columns(EPISODES.rows([]), ""))
        self._refuse_numbers()

    def _refuse_numbers(self) -> None:
        """DuckDB takes any number but zero as true, so `delete --where 5` would delete everything."""
        import duckdb

        type = self._connection.table("episodes").select(duckdb.SQLExpression(self.sql)).types[0]
        if _NUMBER_TYPE.fullmatch(type.id):
            raise UsageError(
                f"Cannot use the condition {self.sql!r}: it is a number. Expected a comparison, such as "
                f"num_steps > 50, over {', '.join(INDEX_COLUMNS)}."
            )

    def test(self, episodes: pa.Table) -> Array:
        """Whether each row of the index columns meets the condition. NULL does not."""
        import duckdb

        try:
            self._connection.register("episodes", episodes.append_column("_row", pa.array(np.arange(len(episodes)))))
            chosen = self._connection.table("episodes").filter(duckdb.SQLExpression(self.sql)).select("_row")
            if not len(episodes):  # It has been checked, and running it might read all steps.
                return np.zeros(0, bool)
            rows = chosen.fetchnumpy()["_row"]
        except duckdb.Error as error:
            raise UsageError(
                f"Cannot use the condition {self.sql!r}: {str(error).splitlines()[0]}\n"
                f"Expected one SQL condition over {', '.join(INDEX_COLUMNS)}. Text goes in single quotes. "
                "On a corpus, it may use the steps: id IN (SELECT episode FROM steps WHERE reward > 0)."
            ) from error
        meets = np.zeros(len(episodes), bool)
        meets[rows] = True
        return meets
