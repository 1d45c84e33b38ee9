"""A user's text stays one cell of plain text, as a real Markdown parser reads the table."""

import html
import re

import pytest
from markdown_it import MarkdownIt

from stepforge.utils.tables import table

TEXTS = ["a|b <script>.json", "*a* _b_ `c` ~~d~~", "[a](b) ![c](d)", "C:\\a\\_b\\|c\\", "&amp; &#60;", "__init__"]


@pytest.mark.parametrize("text", TEXTS)
def test_text_is_shown_as_it_is(text):
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(table([{text: text, "b": 1}]))
    cells = re.findall(r"<t[dh]>(.*?)</t[dh]>", page)
    assert [*map(html.unescape, cells)] == [text, "b", text, "1"] and "<" not in "".join(cells)


def test_plain_names_gain_no_marks_and_a_row_stays_on_its_line():
    assert table([{"name": "C:\\runs\\ADAMW_8BIT+lr=1e-4\n"}]).splitlines()[2] == "| C:\\runs\\ADAMW_8BIT+lr=1e-4\\n |"
