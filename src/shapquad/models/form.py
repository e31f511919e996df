"""The base class of all forms. A form is a model as plain arrays, whichever library fitted it."""


class Form:
    """A function from rows of `n_features` numbers to `n_outputs` numbers.

    `read_model` takes any subclass as a model of plain numbers. An entry in `core.registry` gives
    it a game.

    Attributes:
        has_output_axis: Whether results keep an axis for the outputs, even if there is only one.
        feature_names: The names of its columns, if it knows them.
        reads_sparse: Whether its games take sparse rows as they are.
        takes_nan_and_infinity, takes_negative: Whether it is defined for such numbers.
    """

    n_features: int
    n_outputs: int
    has_output_axis: bool
    feature_names: tuple[str, ...] | None = None
    reads_sparse = False
    takes_nan_and_infinity = False
    takes_negative = True
