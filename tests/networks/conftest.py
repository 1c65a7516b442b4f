import pytest


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny model with its tokenizer, as `save_pretrained` leaves them."""
    from tests.networks.tiny import tiny_model, tiny_tokenizer

    path = tmp_path_factory.mktemp("model")
    tiny_model("llama").float().save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)
    return path
