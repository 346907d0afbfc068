"""A service's REST API from Python, in a file for each subject."""

from normlab.client.experiments import Experiments
from normlab.client.inputs import Inputs
from normlab.client.predicting import Predicting
from normlab.client.publishing import Publishing
from normlab.client.results import Results
from normlab.client.scripts import Scripts
from normlab.client.team import Team

__all__ = ["Client"]


class Client(Experiments, Results, Predicting, Publishing, Inputs, Scripts, Team):
    """A normlab service. `url` and `token` default to NORMLAB_URL and NORMLAB_TOKEN.

    Every failure is a `normlab.errors.NormlabError`: `Invalid` with its `faults`, `NotFound`, `Conflict`,
    `TooLarge`, `Unauthorized`, or `Unavailable` for a service that cannot be reached.
    """
