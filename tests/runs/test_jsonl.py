import pytest

from tuner.errors import InputError
from tuner.runs.jsonl import read_rows


def test_a_missing_file_has_no_rows(tmp_path):
    assert read_rows(tmp_path / "metrics.jsonl") == []


def test_a_last_line_cut_at_any_byte_is_left_out(tmp_path):
    path = tmp_path / "samples.jsonl"
    last = '{"response": "é\u2028語"}'.encode()
    for length in range(len(last)):
        path.write_bytes(b'{"step": 1}\n' + last[:length])
        assert read_rows(path) == [{"step": 1}]
    path.write_bytes(b'{"step": 1}\n\n' + last)
    assert read_rows(path) == [{"step": 1}, {"response": "é\u2028語"}]


@pytest.mark.parametrize("rest", ['{"st\n{"step": 3}\n', '{"st\n', "[2]\n"])
def test_any_other_damage_is_refused_by_line(tmp_path, rest):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"step": 1}\n' + rest)
    with pytest.raises(InputError, match=r"metrics\.jsonl:2: "):
        read_rows(path)
