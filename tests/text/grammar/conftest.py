import pytest

from tests.text.grammar.walks import Model
from tests.tiny_tokenizers import write_byte_level_tokenizer


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    """For tests of a grammar's language, which is the same under every tokenizer."""
    folder = tmp_path_factory.mktemp("tokenizer")
    write_byte_level_tokenizer(folder)
    return Model(folder)
