import pytest

from django_distlock.locks.arguments import fill

VALUES = {"n": 7, "width": 4, "text": "é{n}", "row": {"id": 3}, "n.real": 0}


@pytest.mark.parametrize(
    "template",
    ["{{n}}{n}}}", "{n:03d}", "{n:0{width}x}", "{text!a:>12}", "{row[id]}", "{n.real}"],
)
def test_a_template_is_filled_as_str_format_fills_it(template):
    assert fill(template, VALUES) == template.format_map(VALUES)


@pytest.mark.parametrize("template", ["{}", "{0}", "{missing}", "{n", "{n!x}"])
def test_a_faulty_template_is_refused(template):
    with pytest.raises(ValueError, match=r"Cannot fill|expected '}'|conversion"):
        fill(template, VALUES)
