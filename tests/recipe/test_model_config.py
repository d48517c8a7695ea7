from huggingface_hub import constants

from tuner.recipe.model_config import hidden_size, read_config


def test_a_config_comes_from_a_folder_the_cache_or_the_shipped_shapes(write, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    write("local/config.json", '{"n_embd": 3}')
    write("hub/models--org--cached/refs/v2", "abc")
    write("hub/models--org--cached/snapshots/abc/config.json", '{"text_config": {"hidden_size": 5}}')
    assert hidden_size(read_config("local")) == 3
    assert hidden_size(read_config("org/cached", "v2")) == 5
    assert hidden_size(read_config("meta-llama/Llama-2-70b-hf")) == 8192
    assert read_config("org/cached") is read_config("no/such/folder") is None


def test_a_broken_config_is_refused(write, refusal):
    write("local/config.json", "{")
    assert "config.json: cannot be read as JSON" in refusal(read_config, "local")
