"""The one matcher of columns, as tables in memory and the headers of files use it."""

import pytest

from shapquad.data.columns import ColumnMatcher


def test_only_a_lenient_matcher_ignores_case_and_padding():
    names, wanted = ["id", " JOB ", "Age"], ["Age", "Job"]
    assert ColumnMatcher(names, str, is_lenient=True).inputs(2, wanted) == [2, 1]
    with pytest.raises(ValueError, match=r"missing columns.*'Job'"):
        ColumnMatcher(names, str).inputs(2, wanted)


def test_inputs_that_differ_in_case_do_not_share_a_column():
    with pytest.raises(ValueError, match=r"fitted on: 'AGE'\."):
        ColumnMatcher(["age", "id"], str, is_lenient=True).inputs(2, ["age", "AGE"])


def test_columns_that_are_set_aside_count_only_if_they_are_needed():
    matcher = ColumnMatcher(["", "id", "a", "b"], str, is_lenient=True)
    assert matcher.inputs(2, None, set_aside=[1]) == [2, 3]
    assert matcher.inputs(3, None, set_aside=[1]) == [1, 2, 3]
    with pytest.raises(ValueError, match=r"has 3 columns.*by position"):
        matcher.inputs(2, None)
