import pytest
import torch

from dplib.errors import plain_errors
from tasks import signals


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


def test_a_gpu_out_of_memory_is_a_refusal_that_names_the_key(tmp_path, monkeypatch):
    monkeypatch.setenv(signals.FOLDER, str(tmp_path))
    with pytest.raises(SystemExit) as end, plain_errors(), signals.passing_on_refusals():
        raise torch.OutOfMemoryError("tried to allocate 0.7318 GiB")
    assert "lower `runtime.microbatch_size`" in end.value.code
    assert "0.7318" not in end.value.code
    assert signals.refusal_in(tmp_path).kind == signals.REFUSED  # which the flow does not retry
