"""Names for checkpoints."""

from normlab.client.base import BaseClient, segment
from normlab.schema.answers import Page
from normlab.schema.listings import Listing
from normlab.schema.publishing import Publication


class Publishing(BaseClient):
    def publish(self, run_id: int, name: str, *, ref: str | int = "recommended") -> Publication:
        """Make a run's checkpoint the next version of `name`, which `predict` and `download` then take."""
        body = {"name": name, "run_id": run_id, "ref": str(ref)}
        return self._connection.ask(Publication, "POST", "/published", json=body)

    def publication(self, name: str) -> Publication:
        """What a name such as "churn" or "churn@2" means now."""
        return self._get(Publication, f"/published/{segment(name)}")

    def publications(self, name: str | None = None) -> Listing[Publication]:
        """Every version of every name, or of one."""
        return Listing(self._get(Page[Publication], "/published", name=name).items)

    def roll_back(self, name: str) -> Publication:
        """Make the version before the current one current, or else the one that is named."""
        return self._connection.ask(Publication, "POST", f"/published/{segment(name)}/rollback")

    def unpublish(self, name: str) -> None:
        """Withdraw one version, or by the bare name all of them."""
        self._connection.send("DELETE", f"/published/{segment(name)}")
