import pytest

from normlab.service.integrity import Damaged, whole_folder
from normlab.service.store.tables import Model
from tests.store.test_damage import zero_the_end
from tests.support.models import upload


def test_a_damaged_model_is_found_and_the_same_upload_repairs_it(api):
    def folder():
        with api.service.database.reading() as session:
            row = session.get_one(Model, "backbone")
        return whole_folder(api.service, row)

    upload(api, "backbone").raise_for_status()
    zero_the_end(folder() / "model.safetensors")

    with pytest.raises(Damaged, match=r"model 'backbone' is damaged: .*Upload the same file again"):
        folder()

    assert api.get("/models/backbone").json()["damaged"]
    assert not upload(api, "backbone").raise_for_status().json()["damaged"]
    assert folder().exists()
