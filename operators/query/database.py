"""A DuckDB whose two tables are read from a corpus as a query asks for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self, TypeAlias

import duckdb
import pyarrow as pa
import pyarrow.dataset

from ..corpus.reading.selection import Selection
from ..corpus.reading.where import Where, connect
from ..errors import UsageError, describe
from ..model.columns import Array
from ..storage import ScratchFolder
from .tables import ColumnGetter, EpisodesTable, StepsTable

_RESULT_ROWS = 8192
_TableScan: TypeAlias = Callable[[list[str]], Iterator[ColumnGetter]]


class Database:
    """Runs SQL over the `episodes` and `steps` of a selection, inside a `with` block."""

    def __init__(self, selection: Selection) -> None:
        self._scratch = ScratchFolder()  # Where large sorts and joins spill.
        self._connection = connect(temp_directory=str(self._scratch.path), preserve_insertion_order=True)
        self._connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET lock_configuration = true")
        self._failures: list[BaseException] = []
        for name, table in (("episodes", EpisodesTable(selection)), ("steps", StepsTable(selection))):
            self._connection.register(name, _LazyDataset(table.schema, table.blocks, self._failures))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        self._scratch.remove()

    def run(self, sql: str, *, as_text: bool = False) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        """A query's columns, and its rows as they are worked out. With `as_text`, each value as SQL spells it."""
        with self._explained():
            result = None
            if sql.strip():
                result = self._connection.sql(sql)
            if result is None:
                raise UsageError("Expected a query that gives rows, such as: SELECT * FROM episodes")
            names = _unique(result.columns)
            if as_text:
                result = result.project("CAST(COLUMNS(*) AS VARCHAR)")
            reader = result.to_arrow_reader(_RESULT_ROWS)

        def batches() -> Iterator[pa.RecordBatch]:
            with self._explained():
                for batch in reader:
                    yield batch.rename_columns(names)

        return pa.schema(zip(names, reader.schema.types, strict=True)), batches()

    def meets(self, condition: str, episodes: pa.Table) -> Array:
        """Whether each row of the index columns meets a condition, which may ask about the steps."""
        try:
            return Where(condition, self._connection).test(episodes)
        except UsageError:
            if self._failures:
                raise self._failures.pop() from None
            raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            if self._failures:  # DuckDB keeps only the text of what reading raised.
                raise self._failures.pop() from None
            raise UsageError(
                f"Cannot run the query: {str(error).strip() or describe(error)}\n"
                "The tables are episodes and steps, and `DESCRIBE steps` lists the columns. Names with a slash go in "
                "double quotes, text in single quotes. Queries cannot read or write files."
            ) from error


def _unique(names: list[str]) -> list[str]:
    """The names with a number added to repeats, which a join may give and JSON objects cannot keep apart."""
    taken: list[str] = []
    for name in names:
        candidates = (name, *(f"{name}_{number}" for number in range(1, len(names) + 1)))
        taken.append(next(candidate for candidate in candidates if candidate not in taken))
    return taken


class _LazyDataset(pyarrow.dataset.Dataset):  # type: ignore[misc]
    """A table that reads only the columns and rows that DuckDB asks for. A plain stream would have to read them all."""

    def __init__(self, schema: pa.Schema, scan: _TableScan, failures: list[BaseException]) -> None:
        self._schema, self._scan, self._failures = schema, scan, failures

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def scanner(self, columns: list[str] | None = None, filter: pa.compute.Expression | None = None) -> _Scanner:
        schema = pa.schema(map(self._schema.field, columns or self._schema.names))
        return _Scanner(pa.RecordBatchReader.from_batches(schema, self._batches(schema.names, filter)))

    def _batches(self, names: list[str], condition: pa.compute.Expression | None) -> Iterator[pa.RecordBatch]:
        tested = []
        if condition is not None:
            tested = [name for name in self._schema.names if self._needs(condition, name)]
        try:
            for read in self._scan([*names, *tested]):
                arrays = {name: read(name) for name in tested}
                if tested and not len(pa.table(arrays).filter(condition)):
                    continue  # So a condition on the episode leaves the other episodes' files unread.
                rows = pa.table(arrays | {name: read(name) for name in names if name not in arrays})
                if condition is not None:
                    rows = rows.filter(condition)
                yield from rows.select(names).to_batches()
        except (Exception, KeyboardInterrupt) as error:
            self._failures.append(error)
            raise

    def _needs(self, condition: pa.compute.Expression, name: str) -> bool:
        """Whether a condition uses a column. An expression does not list its columns, but it fails without one."""
        try:
            self._schema.empty_table().drop_columns(name).filter(condition)
        except pa.ArrowInvalid:
            return True
        return False


class _Scanner:
    """The one method of Arrow's scanner that DuckDB calls."""

    def __init__(self, reader: pa.RecordBatchReader) -> None:
        self._reader = reader

    def to_reader(self) -> pa.RecordBatchReader:
        return self._reader
