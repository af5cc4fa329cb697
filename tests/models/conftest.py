import functools

import pytest


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved(kind)` gives the reference model of that kind, and the folder that holds it."""
    from tests.support.transformers_models import reference

    @functools.cache
    def save(kind):
        folder = tmp_path_factory.mktemp(kind)
        reference(kind).save_pretrained(folder)
        return reference(kind), folder

    return save
