"""What the tests of GGUF files share."""

import pytest


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"
