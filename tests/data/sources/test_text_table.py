"""Tables of text as people save them."""

import pytest

from distamp import DistampError
from distamp.data.sources.text_table import load_labelled_text, load_prompts, read_table

ROWS = [['né, "so"\nwhat', "yes"], ["007", "1"]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'text,label\n"né, ""so""\nwhat",yes\n007,1'),
        ("a.csv", '\ufeffMy table;;\r\n\r\nid; Label ;TEXT\r\n1;yes;"né, ""so""\r\nwhat"\r\n;;\r\n2;1;007;\r\n'),
        ("a.tsv", 'text\tlabel\n"né, ""so""\nwhat"\tyes\ntext\tlabel\n007\t1\n'),
        ("a.jsonl", '{"text": "né, \\"so\\"\\nwhat", "label": "yes"}\r\n\n{"label": 1, "text": "007"}'),
    ],
)
def test_each_form_gives_the_same_rows(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_table(str(tmp_path / name), ["text", "label"]).tolist() == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"sentence,label\na,b\n", "no header with text and label, but starts with 'sentence,label'"),
        (b"text,label\na,b\nc, d,e\n", "line 3: has more cells"),
        (b"text,label\na,b\nc\n", "line 3: label should be text, not ''"),
        (b'text,label\n"a,b\nc,d\n', "unexpected end of data"),
        (b"text,label\na,Yes\nb,yes \n", "both 'Yes' and 'yes'"),
        (b"text,label\n,a\n,b\n", "no rows with a text"),
        (b"text,label\na,b\nc,b\n", "one label only"),
        (b"text,label\n\xe9,b\n", "not UTF-8"),
    ],
)
def test_a_fault_is_named(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(DistampError, match=message):
        load_labelled_text(str(tmp_path / "a.csv"))


def test_each_row_is_in_one_split(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,answer\n" + "".join(f"{n}, {n}\n" for n in range(20)))
    data = load_prompts(str(tmp_path / "a.csv"), test_share=0.25)
    assert len(data.test) == 5 and sorted(map(int, [*data.train.inputs, *data.test.inputs])) == list(range(20))
    assert [f" {prompt}" for prompt in data.test.inputs] == list(data.test.targets)
