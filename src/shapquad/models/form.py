"""What all forms share. A form is a model as plain arrays, whichever library it came from."""


class Form:
    """A function from rows of `n_features` numbers to `n_outputs` numbers.

    Attributes:
        has_output_axis: Whether results keep an axis for the outputs, even if there is only one.
        reads_sparse: Whether its games take sparse rows as they are.
    """

    n_features: int
    n_outputs: int
    has_output_axis: bool
    reads_sparse = False
