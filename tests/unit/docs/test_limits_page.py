from tests.integration.limits.page import PAGE, render_page


def test_the_page_of_limits_is_current():
    assert PAGE.read_text() == render_page(), "Run `make docs`."
