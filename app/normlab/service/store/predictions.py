"""Finding predictions, and their stored files.

Each has a folder `predictions/<random>`, with `input` in it and a folder for each attempt's result.
"""

import uuid

from sqlalchemy import delete, exists, select
from sqlalchemy.orm import Session

from normlab.errors import NotFound
from normlab.records import FINISHED
from normlab.service.store import discards
from normlab.service.store.columns import now
from normlab.service.store.database import Database
from normlab.service.store.files import Storage
from normlab.service.store.paging import ANY_ORIGIN, Origin, PageRequest, SortKey, read_page
from normlab.service.store.tables import Prediction

PREDICTIONS_FOLDER = "predictions"
INPUT_FILE = "data"


def new_folder() -> str:
    return f"{PREDICTIONS_FOLDER}/{uuid.uuid4().hex}"


def input_folder(prediction: Prediction) -> str:
    return f"{prediction.folder}/input"


def result_folder(prediction: Prediction) -> str:
    """Named for the attempt, so that one which has lost its lease overwrites nothing."""
    return f"{prediction.folder}/{prediction.attempt}"


def find_prediction(session: Session, prediction_id: int, *, lock: bool = False) -> Prediction:
    prediction = session.get(Prediction, prediction_id, with_for_update=lock or None)
    if prediction is None:
        raise NotFound(f"There is no prediction {prediction_id}. It may have expired.")
    return prediction


def list_predictions(
    session: Session, run_id: int, page: PageRequest, origin: Origin = ANY_ORIGIN
) -> tuple[list[Prediction], str | None]:
    query = origin.narrow(select(Prediction).filter_by(run_id=run_id), Prediction)
    rows, next_token = read_page(session, query, {"id": SortKey(Prediction.id, int)}, page)
    return [row.Prediction for row in rows], next_token


def remove_all_but_result(storage: Storage, prediction: Prediction) -> None:
    """Once it has finished, nothing needs its input."""
    if prediction.status in FINISHED:
        kept = result_folder(prediction) if prediction.result else None
        for name in storage.names(prediction.folder):
            if (folder := f"{prediction.folder}/{name}") != kept:
                storage.remove(folder)


def discard_expired(database: Database) -> None:
    has_expired = Prediction.finished_at < now(-Prediction.keep_seconds)
    with database.reading() as session:
        if not session.scalar(select(exists().where(has_expired))):
            return
    expire = delete(Prediction).where(has_expired).returning(Prediction.folder)
    database.write_even_if_full(lambda session: discards.add(session, session.scalars(expire).all()))
