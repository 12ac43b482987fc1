import pytest

from dplib.errors import plain_errors


def test_an_unforeseen_error_shows_where_it_arose_and_not_what_it_quotes(capsys, monkeypatch):
    reading = "0.7318kWh"
    with pytest.raises(SystemExit) as end, plain_errors():
        float(reading)
    printed = f"{capsys.readouterr().err}{end.value.code}"
    assert "float(reading)" in printed
    assert "ValueError" in printed
    assert reading not in printed

    monkeypatch.setenv("DPLIB_DEBUG", "1")
    with pytest.raises(ValueError, match=reading), plain_errors():
        float(reading)
