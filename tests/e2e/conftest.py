import pytest

from tests.support.cluster import running_cluster
from tests.support.s3 import s3_bucket


@pytest.fixture(scope="module", params=["embedded", "cluster"])
def deployed(request, tmp_path_factory):
    """The service on SQLite and a folder, and on PostgreSQL, Redis and S3."""
    if request.param == "embedded":
        yield request.getfixturevalue("service")
        return
    with s3_bucket() as (url, environment), pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        with running_cluster(tmp_path_factory.mktemp("cluster"), 1, storage_url=url) as cluster:
            yield cluster.service
