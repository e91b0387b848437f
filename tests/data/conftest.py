import pytest

from tests.data.writers import put_images


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three images, for a module's tables to name."""
    folder = tmp_path_factory.mktemp("tables")
    put_images(folder, range(3))
    return folder
