"""How product and linear forms read their inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from shapquad.arrays import Matrix
from shapquad.data import SparseTable, Table
from shapquad.models.products import ProductForm, ProductModel
from shapquad.models.reading import Reading


@dataclass(frozen=True)
class NumberEncoder:
    """Reads every input as float64, keeps sparse rows sparse, and refuses NaN and infinity."""

    refuses_negative: bool = False

    def __call__(self, table: Table) -> Matrix:
        if isinstance(table, SparseTable):
            rows = table.native.astype(np.float64, copy=False)
            entries = rows.data
        else:
            rows = entries = table.numbers(np.arange(table.n_columns), np.float64)
        is_fine = np.isfinite(entries)
        if self.refuses_negative:
            is_fine &= entries >= 0
        if not is_fine.all():
            first = np.unravel_index(is_fine.argmin(), is_fine.shape)
            column = first[1] if rows is entries else rows.indices[first]
            fault = (
                "a negative number, which the chi2 kernel does not take"
                if np.isfinite(entries[first])
                else "NaN or infinity, which this model does not take. Impute or drop such values"
            )
            raise ValueError(f"The {table.describe_column(int(column))} holds {fault}.")
        return rows


def product_reading(form: ProductForm, refuses_negative: bool = False, **facts: Any) -> Reading:
    """The reading of a form whose columns are its inputs. `facts` are further fields."""
    if isinstance(form, ProductModel):
        refuses_negative |= any(term.kernel == "chi2" for term in form.terms)
        facts.setdefault("input_names", form.feature_names)
    return Reading(
        form=form,
        encode=NumberEncoder(refuses_negative),
        sources=np.arange(form.n_features),
        n_inputs=form.n_features,
        **facts,
    )
