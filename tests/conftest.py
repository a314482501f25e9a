import pytest

# Shared assertions get pytest's detailed failure reports too.
pytest.register_assert_rewrite("tests.support.assertions")
