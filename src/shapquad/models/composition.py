"""The form of a model that is a function of sums, such as a calibrated or a stacked one."""

from __future__ import annotations

from shapquad.models.form import Form, Head


class Composition(Form):
    """head(parts(row)), where `parts` is an additive form with an output for each part."""

    def __init__(self, parts: Form, head: Head, n_outputs: int, has_output_axis: bool) -> None:
        self.parts, self.head, self.n_outputs = parts, head, n_outputs
        self.n_features, self.reads_sparse = parts.n_features, parts.reads_sparse
        self.has_output_axis = has_output_axis

    @property
    def additive(self) -> Form:
        return self.parts
