def test_predict_refuses_a_release_of_another_kind(release, tmp_path, dplib):
    (tmp_path / "new.csv").write_text("facts\noven\n")
    refusal = dplib("predict", release, "new.csv", "-o", "o.csv", cwd=tmp_path, fails=True)
    assert "does not predict labels" in refusal
