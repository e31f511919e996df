import numpy as np
import pytest

import shapquad as sq
from tests.results.examples import applicants, curve, explanation, pairs, with_classes


def test_one_row_reads_like_a_receipt():
    row = applicants(scale="log-odds", output_names=["bad"], is_classifier=True)[0]
    assert repr(row).splitlines() == [
        "Explanation of 1 row, 3 features",
        "Shapley, path-dependent game: log-odds, class bad",
        "  Row 40           value",
        "  Base value       10.00",
        "  Job = freelance  -2.00",
        "  Age = 30         +1.00",
        "  Income = 129     +0.50",
        "  Output            9.50",
    ]


@pytest.mark.parametrize(
    "result",
    [
        applicants(),
        applicants()[:0],
        applicants()[:, []],
        with_classes("abc")[0],
        explanation(np.zeros((500, 500))),
        pairs((2,)),
        pairs()[:0],
        pairs().strongest(),
        curve(),
    ],
    ids=lambda result: type(result).__name__,
)
def test_reprs_are_short_and_named(result):
    assert repr(result).startswith(type(result).__name__)
    assert len(repr(result).splitlines()) <= 16
    assert type(result).__name__ in result._repr_html_()


def test_reprs_say_what_is_not_exact_or_not_the_output():
    row = applicants(index=sq.Banzhaf(0.3), inexact_reason="it is sampled")[0]
    for text in (repr(row), row._repr_html_()):
        assert "Not exact: it is sampled" in text
        assert "Banzhaf(0.3)" in text
        assert "Output" not in text
    assert "class yes" in repr(with_classes(["no", "yes"]))


def test_names_stay_text():
    result = with_classes(["a", "<i>"], feature_names=["<b>x</b>", "\x1b[2J\n", "$a$"])
    assert "&lt;b&gt;x&lt;/b&gt;" in result._repr_html_()
    assert "<i>" not in result._repr_html_()
    assert "$a$" not in result._repr_html_()
    assert "\\x1b[2J\\n" in repr(result)
