"""The source's column medians, which fill empty cells, and the offsets that float32 could not hold."""

import warnings
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from pdavi_fast.data.domain import Domain
from pdavi_fast.data.rows import Rows, ShiftedRows, SparseRows
from pdavi_fast.data.text import counted
from pdavi_fast.errors import InputError, some

SAMPLE_VALUES = 1 << 16
LEAST_ROWS = 32
FAR = 10_000  # spreads from zero, where float32 rounds to a thousandth of one. Nearer, zero keeps its meaning


@dataclass(frozen=True)
class ColumnCenters:
    medians: np.ndarray | None = None  # (width,) float64; a model in format 1 has none
    offset: np.ndarray | None = None  # (width,) float64: the medians of the columns that are far from zero, else 0

    @classmethod
    def of(cls, source: Domain) -> Self:
        """From a fixed sample of a large source's rows."""
        rows, width = source.rows.shape
        if isinstance(source.rows, SparseRows):
            return cls(np.zeros(width))
        drawn = np.random.default_rng(0).choice(rows, min(rows, max(LEAST_ROWS, SAMPLE_VALUES // width)), replace=False)
        sample = np.asarray(source.rows[np.sort(drawn)], np.float64)
        medians = np.median(sample, 0)
        if (gapped := np.isnan(medians)).any():
            with warnings.catch_warnings(action="ignore"):  # of a column with no values, which `filled` reports
                medians[gapped] = np.nanmedian(source.rows[:][:, gapped], 0)
        distances = np.nan_to_num(np.abs(sample - medians))
        spreads = np.median(distances, 0)
        spreads = np.where(spreads > 0, spreads, distances.mean(0))
        far = (np.abs(medians) > FAR * spreads) & (spreads > 0)
        return cls(medians, np.where(far, medians, 0) if far.any() else None)

    def filled(self, table: Domain) -> Domain:
        """With the source's median in each empty cell, and a note of how many there were."""
        if not table.is_table or not (empty := np.isnan(rows := table.rows[:])).any():
            return table
        medians = np.full(rows.shape[1], np.nan) if self.medians is None else self.medians
        columns = np.flatnonzero(empty.any(0))
        for column in columns[np.isnan(medians[columns])]:
            place = f"row {empty[:, column].argmax() + 1}, {table.column_name(column)}"
            cause = "a model from 0.1.0 cannot fill it" if self.medians is None else "the source has no value there"
            raise InputError(f"{table.name}: {place} is empty, and {cause}")
        names = some(table.columns[column] if table.columns else column + 1 for column in columns)
        note = f"filled {counted(int(empty.sum()), 'empty cell')} with the source's median, in the columns {names}"
        return replace(table, rows=np.where(empty, medians.astype(rows.dtype), rows)).noted(note)

    def state_dict(self, prefix: str) -> dict[str, torch.Tensor]:
        return {prefix + name: torch.tensor(values) for name, values in vars(self).items() if values is not None}

    @classmethod
    def from_state_dict(cls, state: dict[str, torch.Tensor]) -> Self:
        return cls(**{name: values.numpy() for name, values in state.items()})

    def shifted(self, rows: Rows) -> Rows:
        return rows if self.offset is None else ShiftedRows(rows, self.offset)
