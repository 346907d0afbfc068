"""A tracked run as a program in another language would report it."""

import uuid

SUCCEEDED = {"kind": "end", "status": "succeeded"}
LAYER = {
    "layer": "bn",
    "type": "batch_norm",
    "channels": 2,
    "series": {"running_mean": [0, 1], "running_var": [1, 2]},
}
FINDING = {
    "code": "updated_twice",
    "severity": "warning",
    "layer": "bn",
    "message": "Twice.",
    "evidence": {"step": 1},
    "fix": None,
}


def progress(points):
    """`points` has each series' values by step."""
    series = {name: {"steps": list(each), "values": list(each.values())} for name, each in points.items()}
    return {"kind": "progress", "step": max(map(max, points.values())), "series": series}


class Reporter:
    def __init__(self, api, name="unet", **fields):
        self.api, self.path = api, f"/tracking/{uuid.uuid4()}"
        self.id = api.put(self.path, json={"name": name, **fields}).raise_for_status().json()["run_id"]

    def send(self, *events):
        answer = self.api.post(f"{self.path}/events", json={"events": events})
        assert answer.is_success, answer.text
        return self

    def run(self):
        return self.api.get(f"/runs/{self.id}").raise_for_status().json()

    def get(self, part):
        return self.api.get(f"/runs/{self.id}/{part}").raise_for_status().json()
